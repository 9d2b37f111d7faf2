//! Finds the files that a conversion replaces, and refuses to overwrite a source if data would be
//! lost.

use std::collections::HashSet;
use std::path::Path;

use trainio_cache::FolderWriter;
use trainio_core::display::{counted, names};
use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

use super::{ConvertReport, Job};
use crate::blob::Blob;
use crate::folder::Folder;
use crate::formats::{dcp, hugging_face};
use crate::{Format, open};

impl Job<'_> {
    /// The checkpoint files that exist at the output now. Entry files, such as an index, come after
    /// the files that they name.
    pub(super) fn replaced_files(&self) -> Result<Vec<Location>> {
        if !self.is_folder || !self.output.exists() {
            return Ok(Vec::from_iter(Some(self.output.clone()).filter(Location::exists)));
        }
        let folder = Folder::Disk(self.output.clone());
        let mut files = Vec::new();
        for entry in self.own_entries(&folder) {
            files.extend(
                hugging_face::read(&folder, entry)
                    .map_or(vec![self.output.join(entry)], |it| it.files),
            );
        }
        let indexes = dcp::index_names(&folder)?;
        if !indexes.is_empty() {
            let listed = indexes.iter().map(|name| self.output.join(name)).collect();
            files.extend(open(self.output).map_or(listed, |it| it.files));
            files
                .splice(..0, Some(self.output.join(crate::run::MANIFEST)).filter(Location::exists));
        }
        Ok(files)
    }

    pub(super) fn reads_any(&self, files: &[Location]) -> bool {
        files.iter().any(self.is_source_file())
    }

    /// Refuses an output that is a symlink to a source file. To convert a file in place, the source
    /// and the output must give the same name.
    pub(super) fn refuse_link_to_source(&self) -> Result<()> {
        let output = self.output;
        let is_named = |it: &Location| {
            it.file_name() == output.file_name() && it.parent().is_same_file(&output.parent())
        };
        let is_link = output.local_path().is_some_and(Path::is_symlink);
        if !is_link || !self.is_source_file()(output) || self.source.files.iter().any(is_named) {
            return Ok(());
        }
        Err(Error::usage(format!(
            "cannot write `{output}`: it is a link, so that would replace a part of the source"
        ))
        .with_hint("delete the link, or choose another output"))
    }

    /// Returns a test for whether a path is one of the source's files, after resolving symlinks.
    fn is_source_file(&self) -> impl Fn(&Location) -> bool {
        let real = |file: &Location| match file.local_path().map(Path::canonicalize) {
            Some(Ok(path)) => Location::from(path).identity(),
            _ => file.identity(),
        };
        let sources: HashSet<_> = self.source.files.iter().map(real).collect();
        move |file| sources.contains(&real(file))
    }

    /// The file that a loader would open first in the output folder, unless it is in `written`.
    pub(super) fn loaded_instead(&self, written: &[Location]) -> Result<Option<Location>> {
        let folder = Folder::Disk(self.output.clone());
        let indexes = dcp::index_names(&folder)?;
        let first =
            indexes.first().map(String::as_str).or_else(|| self.own_entries(&folder).next());
        Ok(first.map(|name| self.output.join(name)).filter(|it| !written.contains(it)))
    }

    /// The entry files in `folder` that are of the source's kind, in the order that a loader tries
    /// them. The kind matters because an adapter and a model can share a folder.
    fn own_entries(&self, folder: &Folder) -> impl Iterator<Item = &'static str> {
        let stems = [false, true].map(|is_torch| self.stem(is_torch));
        let is_own = move |entry: &&str| stems.iter().any(|it| entry.split('.').next() == Some(it));
        hugging_face::entries(folder).filter(is_own)
    }

    /// Skips copying a README or licence if the output has one that trainio did not write, or that
    /// was edited afterwards.
    pub(super) fn keep_user_documents(
        &mut self,
        writer: &FolderWriter,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut spared = Vec::new();
        for (name, _) in self.companions.iter().filter(|(name, _)| is_document(name)) {
            if writer.has_foreign(name, progress)? {
                spared.push(name.clone());
            }
        }
        if !spared.is_empty() {
            self.companions.retain(|(name, _)| !spared.contains(name));
            self.notes.push(format!("not copied over the output's own: {}", names(&spared)));
        }
        Ok(())
    }

    pub(super) fn would_replace_companions(&self) -> bool {
        let is_other = |(name, new): &(String, Blob)| {
            let old = self.output.join(name);
            old.exists() && old.read().ok() != new.read_all().ok()
        };
        self.companions.iter().any(is_other)
    }

    /// Refuses to replace the source if the output lacks any of its content, which would be lost.
    pub(super) fn refuse_loss(&self, report: &ConvertReport, replaced: &[Location]) -> Result<()> {
        let is_source_file = self.is_source_file();
        let is_part_of_more = self.source.run_step.is_some()
            || matches!(
                self.source.format,
                Format::Nemo
                    | Format::TorchDist
                    | Format::MegatronLegacy
                    | Format::DeepSpeed
                    | Format::Fsdp
            );
        let num_unselected =
            self.source.root.leaves().len().saturating_sub(self.root.leaves().len());
        let lost = if !report.left_out.is_empty() {
            names(&report.left_out)
        } else if !report.simplified.is_empty() {
            format!("the classes of {}", names(report.simplified.iter().map(|(name, _)| name)))
        } else if num_unselected > 0 {
            format!("{} outside the selection", counted(num_unselected as u64, "value"))
        } else if report.num_overflows > 0 {
            format!("{} that the cast makes infinite", counted(report.num_overflows, "value"))
        } else if is_part_of_more || !self.source.notes.is_empty() {
            "what it holds beside these tensors".into()
        } else if let Some(other) = replaced.iter().find(|it| !is_source_file(it)) {
            format!("`{other}`")
        } else if self.is_flattened {
            "its nesting".into()
        } else if self.source.num_arrays > 0 {
            "the types of its NumPy arrays".into()
        } else {
            return Ok(());
        };
        Err(Error::bad_input(format!("converting `{}` onto itself would lose {lost}", self.output))
            .with_hint("write to another name"))
    }
}

/// Whether the file is documentation, such as a README or a licence, which no loader reads.
fn is_document(name: &str) -> bool {
    let name = name.to_lowercase();
    let starts = ["readme", "license", "licence", "notice", "copying"];
    name.ends_with(".md") || starts.iter().any(|it| name.starts_with(it))
}
