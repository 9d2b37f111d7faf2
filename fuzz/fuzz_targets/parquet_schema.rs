//! A Parquet footer. It is put after sound pages, and read as that of rows and that of packs.

#![no_main]

use std::sync::OnceLock;

use libfuzzer_sys::fuzz_target;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::schema::types::Type;
use trainio_core::{Result, catch_panic};
use trainio_fuzz::{attempt, put, samples, start};
use trainio_parquet::check_depth;
use trainio_rows::{Input, ReadOptions};
use trainio_token_files::packed::{Layout, PackedFile};

const MAX_DEPTH: usize = 128;

/// What comes before the footer in the samples of Hugging Face's layout and of Bridge's.
static PAGES: OnceLock<[Vec<u8>; 2]> = OnceLock::new();

fuzz_target!(init: start("parquet_schema", seeds), |bytes: &[u8]| attempt(|_| read(bytes)));

fn seeds() -> Result<Vec<Vec<u8>>> {
    let ((hf_pages, hf), (bridge_pages, bridge)) = (sample(Layout::Hf)?, sample(Layout::Bridge)?);
    PAGES.get_or_init(|| [hf_pages, bridge_pages]);
    let mut seeds = vec![foreign(&hf), foreign(&bridge), hf, bridge];
    for seed in &seeds {
        read(seed)?;
        assert_eq!(PackedFile::open(&file_with(seed))?.num_packs(), 3);
    }
    assert_eq!(decoded_depth(&nested(MAX_DEPTH)), Some(MAX_DEPTH));
    assert!(
        check_depth(&nested(MAX_DEPTH)).is_ok() && check_depth(&nested(MAX_DEPTH + 1)).is_err()
    );
    seeds.push(nested(MAX_DEPTH));
    Ok(seeds)
}

/// The pages and the footer of a file of ours.
fn sample(layout: Layout) -> Result<(Vec<u8>, Vec<u8>)> {
    let file = samples::packs(&format!("{layout}.parquet"), layout)?.read()?;
    let (rest, end) = file.split_at(file.len() - 8);
    let length = u32::from_le_bytes(*end.first_chunk().unwrap()) as usize;
    let (pages, footer) = rest.split_at(rest.len() - length);
    Ok((pages.into(), footer.into()))
}

/// The footer with another writer's name, so that no checksum refuses a change to it.
fn foreign(footer: &[u8]) -> Vec<u8> {
    let mut footer = footer.to_vec();
    let name = footer.windows(8).rposition(|it| it == b"\x07trainio").unwrap();
    footer[name + 1] = b'T';
    footer
}

/// A footer with no rows, whose one column lies `depth` levels below the root. Our writer makes
/// none so deep, so this spells out Thrift's compact protocol.
fn nested(depth: usize) -> Vec<u8> {
    let num_nodes = [(depth + 1) as u8 | 0x80, ((depth + 1) >> 7) as u8];
    let (version, schema, no_rows) = (b"\x15\x02", b"\x19\xfc", b"\x16\0\x19\x0c\0");
    let (root, leaf) = (b"\x48\x01r\x15\x02\0", b"\x15\x02\x25\0\x18\x01x\0");
    let groups = b"\x35\0\x18\x01g\x15\x02\0".repeat(depth - 1);
    [&version[..], schema, &num_nodes, root, &groups, leaf, no_rows].concat()
}

fn file_with(footer: &[u8]) -> String {
    let is_bridge = footer.windows(9).any(|it| it == b"loss_mask");
    let pages = &PAGES.get().unwrap()[usize::from(is_bridge)];
    let file = [pages, footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat();
    put("input.parquet", &file).to_string()
}

/// The depth of the schema as the parquet crate reads it.
fn decoded_depth(footer: &[u8]) -> Option<usize> {
    fn depth(node: &Type) -> usize {
        let children = if node.is_group() { node.get_fields() } else { &[] };
        children.iter().map(|child| 1 + depth(child)).max().unwrap_or(0)
    }
    Some(depth(catch_panic(|| ParquetMetaDataReader::decode_schema(footer))?.ok()?.root_schema()))
}

fn read(footer: &[u8]) -> Result<()> {
    // An input is too short to overflow the stack, so the two depths are compared instead.
    if check_depth(footer).is_ok() {
        assert!(decoded_depth(footer) <= Some(MAX_DEPTH), "the check missed a deep schema");
    }
    let path = file_with(footer);
    let packs = PackedFile::open(&path).and_then(|file| file.pack(0).map(drop));
    read_rows(&path).and(packs)
}

fn read_rows(path: &str) -> Result<()> {
    let input = Input::open(&[path.to_owned()], &ReadOptions::default())?;
    input.parts(1)?;
    let Some(batch) = input.batches().next().transpose()? else { return Ok(()) };
    batch.rows().take(8).try_for_each(|row| row.parse().map(drop))
}
