//! Locks a conversion's output and writes it. Without `overwrite`, an existing output is accepted
//! if it is identical and refused otherwise.

use trainio_cache::{BuildOptions, FolderWriter, Superseded};
use trainio_core::{Error, ErrorKind, Progress, Result, Unit};
use trainio_store::{Location, Staged, publish};

use super::{ConvertOptions, ConvertReport, Job};
use crate::output::{Comparison, FolderFiles};

pub(super) fn run(
    mut job: Job,
    options: &ConvertOptions,
    progress: &dyn Progress,
) -> Result<ConvertReport> {
    if options.dequantize && job.reads_any(&job.replaced_files()?) {
        return Err(Error::usage(format!("cannot dequantise `{}` onto itself", job.output))
            .with_hint("write to another name, since the quantised weights cannot be made again"));
    }
    match job.is_folder {
        true => to_folder(&mut job, options.overwrite, progress),
        false => to_file(&job, options.overwrite, progress),
    }
}

fn to_file(job: &Job, overwrite: bool, progress: &dyn Progress) -> Result<ConvertReport> {
    let mut file = Staged::create_with_progress(job.output, progress)?;
    let replaced = job.replaced_files()?;
    if !overwrite && !replaced.is_empty() {
        return compare(job, progress);
    }
    job.refuse_link_to_source()?;
    progress.begin("converting", Some(num_bytes(job)), Unit::Bytes);
    let simplified = job.write(&mut file, progress)?;
    let report = job.report(vec![(job.output.clone(), file.num_bytes())], simplified);
    if job.reads_any(&replaced) {
        job.refuse_loss(&report, &replaced)?;
    }
    if overwrite {
        file.overwrite();
    }
    publish([file]).map(|()| report)
}

fn to_folder(job: &mut Job, overwrite: bool, progress: &dyn Progress) -> Result<ConvertReport> {
    let folder = job.output;
    let is_in_place = job.source.files.iter().any(|it| it.parent().is_same_file(folder));
    // The writer is told the source files, so that a symlink in the output folder cannot make it
    // replace a source that is stored elsewhere.
    let source_folder = job.source.model_entry.as_ref().map(Location::parent);
    let sources = job.source.files.iter().cloned().chain(source_folder).filter(|_| !is_in_place);
    let options = BuildOptions { overwrite, sources: sources.collect(), ..BuildOptions::default() };
    let writer = FolderWriter::begin(folder, &options, progress)?;
    job.keep_user_documents(&writer, progress)?;
    let replaced = job.replaced_files()?;
    if !overwrite && (!replaced.is_empty() || job.would_replace_companions()) {
        let report = compare(job, progress)?;
        // Identical shards are not enough if a loader would pick another checkpoint in the folder.
        return match job.loaded_instead(&report.files)? {
            Some(other) => Err(Error::exists(folder, format!("has other content in `{other}`"))),
            None => Ok(report),
        };
    }

    progress.begin("converting", Some(num_bytes(job)), Unit::Bytes);
    let mut output = FolderFiles { folder, writer, files: Vec::new(), progress };
    let simplified = job.write(&mut output, progress)?;
    let FolderFiles { writer, files, .. } = output;
    let size = |file: &Location| writer.num_bytes(&file.path_below(folder)).unwrap_or_default();
    let report = job.report(files.iter().map(|it| (it.clone(), size(it))).collect(), simplified);
    let replaces_source = job.reads_any(&replaced);
    if replaces_source {
        job.refuse_loss(&report, &replaced)?;
    }
    let superseded = Superseded {
        files: replaced.iter().map(|file| file.path_below(folder)).collect(),
        is_source: replaces_source && is_in_place,
        has_companions: !is_in_place && job.companions.iter().any(|it| it.0 == "config.json"),
    };
    writer.finish(&superseded, progress).map(|()| report)
}

/// Checks that the existing output equals, byte for byte, what the job would write.
fn compare(job: &Job, progress: &dyn Progress) -> Result<ConvertReport> {
    progress.begin("comparing", Some(num_bytes(job)), Unit::Bytes);
    let mut old = Comparison::default();
    match job.write(&mut old, progress).and_then(|it| old.end_file().map(|()| it)) {
        Ok(simplified) => Ok(ConvertReport { cached: true, ..job.report(old.files, simplified) }),
        Err(error) if error.kind() == ErrorKind::Exists => {
            Err(Error::exists(job.output, format!("has other content: {}", error.message())))
        }
        Err(error) => Err(error),
    }
}

fn num_bytes(job: &Job) -> u64 {
    job.tensors.iter().map(|(_, tensor)| tensor.num_bytes()).sum()
}
