//! Builds an [`Input`] from the files, folders and globs that the user names.

use std::io;
use std::path::Path;
use std::sync::Arc;

use trainio_core::display::shell_quoted;
use trainio_core::{Error, Progress, Result, Silent};
use trainio_store::Location;

use crate::decode::Decoded;
use crate::folder::{self, Found};
use crate::input::Kept;
use crate::limits::Sizes;
use crate::place::LineCounts;
use crate::{Format, Input, InputFile, ReadOptions, short_list};

/// The name that stands for standard input.
const STDIN: &str = "-";

impl Input {
    /// [`Input::open_for`] without progress, for patterns that name no rows in memory.
    pub fn open(patterns: &[String], options: &ReadOptions) -> Result<Self> {
        Self::open_for(patterns, options, &Location::default(), &Silent)
    }

    /// Finds the files, globs, folders and Hub data sets in `patterns`, where `-` is standard input.
    /// Rows from memory are kept on the disk of `output`.
    ///
    /// It reads the start of each file, so that one that cannot be read fails before any work.
    /// A folder or glob is refused if it mixes splits or subsets, lacks a shard or repeats a file.
    pub fn open_for(
        patterns: &[String],
        options: &ReadOptions,
        output: &Location,
        progress: &dyn Progress,
    ) -> Result<Self> {
        if patterns.is_empty() {
            return Err(Error::usage("no input is given"));
        }
        if patterns.iter().filter(|pattern| *pattern == STDIN).count() > 1 {
            return Err(Error::usage("standard input (`-`) can be given only once"));
        }
        options.encoding()?;
        let mut input = Self {
            files: Vec::new(),
            passed_over: Vec::new(),
            folder_notes: Vec::new(),
            options: vec![options.clone()],
            sizes: Sizes::default(),
            line_counts: LineCounts::default(),
            kept: Kept::default(),
            last_object: Arc::default(),
        };
        let (mut has_folder, mut has_subset, mut named) = (false, false, Vec::new());
        let mut overlaps = folder::Overlaps::default();
        for (source, pattern) in patterns.iter().enumerate() {
            let first = input.files.len();
            if let Some(scratch) = options.given.store(pattern, output, progress)? {
                input.files.push(InputFile::of_scratch(pattern, scratch));
            } else if pattern == STDIN {
                input.add_pipe(Location::parse("<stdin>")?, io::stdin())?;
            } else {
                let found = folder::find(pattern, options, progress)?;
                overlaps.add(pattern, &found)?;
                has_folder |= found.is_folder;
                has_subset |= found.has_subset;
                if !found.is_folder || options.split.is_none() {
                    named.push(Path::new(pattern).into());
                }
                input.add_found(found)?;
            }
            input.files[first..].iter_mut().for_each(|file| file.source = source);
        }
        let is_required = |flag| !options.optional_selections.contains(&flag);
        if let Some(name) = options.sheet.as_ref().filter(|_| is_required("sheet"))
            && input.files.iter().all(|file| file.format != Format::Xlsx)
        {
            let message = format!("`--sheet {}` selects nothing", shell_quoted(name));
            return Err(Error::usage(message + ": no input is an Excel workbook"));
        }
        input.folder_notes.extend(folder::mixed_splits_note(&named));
        let flags =
            [("split", &options.split, has_folder), ("subset", &options.subset, has_subset)];
        for (flag, value, is_used) in flags {
            if let Some(name) = value.as_ref().filter(|_| !is_used && is_required(flag)) {
                let message = format!("`--{flag} {name}` selects nothing: no input has {flag}s");
                return Err(Error::usage(message).with_hint(format!(
                    "give the data set's folder or a glob in quotes, or leave out `--{flag}`"
                )));
            }
        }
        match &input.files[..] {
            files if files.iter().any(|file| !file.is_empty) => Ok(input),
            [file] => {
                Err(Error::bad_input("the input is empty: it has no rows").at(&file.location))
            }
            files => Err(Error::bad_input(format!(
                "the input is empty: there are no rows in {}",
                short_list(&files.iter().map(|file| &file.location).collect::<Vec<_>>())
            ))),
        }
    }

    /// The files of several inputs in order. Each is one source, and keeps its own options.
    ///
    /// # Panics
    /// If there is no input.
    pub fn joined(inputs: Vec<Self>) -> Self {
        let mut inputs = inputs.into_iter();
        let mut all = inputs.next().expect("a mix has a source");
        all.files.iter_mut().for_each(|file| file.source = 0);
        for (input, source) in inputs.zip(1..) {
            let pipes = std::mem::take(&mut input.kept.lock().pipes);
            all.kept
                .lock()
                .pipes
                .extend(pipes.into_iter().map(|it| (all.files.len() + it.0, it.1)));
            all.files.extend(input.files.into_iter().map(|file| InputFile { source, ..file }));
            all.passed_over.extend(input.passed_over);
            all.folder_notes.extend(input.folder_notes);
            all.options.extend(input.options);
        }
        all
    }

    fn add_found(&mut self, found: Found) -> Result<()> {
        let first = self.files.len();
        self.passed_over.extend(found.passed_over);
        self.folder_notes.extend(found.notes);
        for (location, file) in found.files {
            match file {
                Some(file) => self.files.push(file),
                None => {
                    let stream = location.open_stream()?;
                    self.add_pipe(location, stream)?;
                }
            }
        }
        // A question may be in several subsets of a test set.
        if self.options[0].is_test_data {
            return Ok(());
        }
        folder::check_repeats(self, first..self.files.len())
    }

    fn add_pipe(
        &mut self,
        location: Location,
        stream: impl io::Read + Send + 'static,
    ) -> Result<()> {
        let decoded = Decoded::open(&location, stream, self.options[0].encoding()?)?;
        let file = InputFile::of(&location, None, &decoded, &self.options[0])?;
        self.kept.lock().pipes.insert(self.files.len(), decoded);
        self.files.push(file);
        Ok(())
    }
}
