//! What a file's name says: a hint of its format, and in a folder, whether it is data at all.

use trainio_store::Location;

use crate::Format;

/// The extensions of compressed files. Unsupported ones are listed too, so that such a file is
/// refused rather than skipped.
const COMPRESSIONS: [&str; 7] = ["gz", "gzip", "zst", "zstd", "xz", "bz2", "lz4"];
const DOCUMENTS: [&str; 7] =
    ["readme", "license", "licence", "copying", "notice", "changelog", "citation"];
const METADATA: [&str; 4] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];

/// What a file found in a folder is, by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Data,
    /// It is data only if the folder has no other, since it may well hold notes.
    Workbook,
    /// It describes the data.
    Description,
    /// It has no extension that says what it is, like `part-00000`.
    Unnamed,
    Other,
}

/// The extension in lower case, ignoring those of compression: `jsonl` for `a.JSONL.gz`.
fn extension(location: &Location) -> Option<String> {
    let name = location.file_name().to_lowercase();
    let mut extensions = name.split_once('.')?.1.rsplit('.');
    extensions.find(|extension| !COMPRESSIONS.contains(extension)).map(str::to_owned)
}

/// `name` without its extension and those of compression.
pub(crate) fn stem(name: &str) -> &str {
    match name.rsplit_once('.') {
        Some((rest, last)) if COMPRESSIONS.contains(&last) => stem(rest),
        Some((rest, _)) => rest,
        None => name,
    }
}

/// Whether the name of a file says that it holds rows, and no packs or tensors.
pub fn is_named_as_rows(location: &Location) -> bool {
    format_hint(location).is_some_and(|format| format != Format::Parquet)
}

pub(crate) fn format_hint(location: &Location) -> Option<Format> {
    Some(match extension(location)?.as_str() {
        "jsonl" | "ndjson" | "jsonlines" | "jl" => Format::Jsonl,
        "json" => Format::Json,
        "parquet" | "parq" | "pq" => Format::Parquet,
        "arrow" | "arrows" | "feather" | "ipc" => Format::Arrow,
        "xlsx" | "xlsm" => Format::Xlsx,
        "csv" | "psv" => Format::Csv,
        "tsv" | "tab" => Format::Tsv,
        "txt" | "text" => Format::Text,
        _ => return None,
    })
}

pub(crate) fn role(location: &Location) -> Role {
    let name = location.file_name().to_lowercase();
    let hint = format_hint(location);
    let stem = name.split('.').next().unwrap_or_default();
    let is_document = DOCUMENTS.contains(&stem) && hint.is_none_or(|hint| hint == Format::Text);
    // Spark and Hadoop mark their own files with an underscore.
    let is_marker = name.starts_with('_') && hint.is_none();
    if is_document || is_marker || METADATA.contains(&&*name) || name.ends_with(".trainio.json") {
        return Role::Description;
    }
    match extension(location).as_deref() {
        // Excel keeps a lock file called `~$NAME` beside a workbook that is open.
        _ if hint == Some(Format::Xlsx) && name.starts_with("~$") => Role::Description,
        _ if hint == Some(Format::Xlsx) => Role::Workbook,
        _ if hint.is_some() => Role::Data,
        Some(extension) if !extension.contains(|c: char| c.is_ascii_digit()) => Role::Other,
        _ => Role::Unnamed,
    }
}
