//! Results at a place of the caller's choice.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, panic, thread};

use serde_json::Value;
use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, Location, cache_folder};

use crate::checksums::Checksums;
use crate::files::{is_content, resolved, walk};
use crate::inspect::{Found, is_taken, look};
use crate::record::Record;
use crate::{Build, Cache, Claim, Entry, Key, Options, work};

/// The folder `output`, which `build` fills aside unless it is the finished result for the key.
///
/// Anything else at `output` is refused without `overwrite`. Where there is nothing, the key is
/// needed only at the end, so it is worked out on another thread while `build` runs.
pub fn build_folder(
    output: &Location,
    key: impl FnOnce(&dyn Progress) -> Result<Key> + Send,
    options: &Options,
    progress: &dyn Progress,
    build: impl FnOnce(&Location) -> Result<Value>,
) -> Result<Entry> {
    build_file(output, key, options, progress, |aside| {
        aside.create_folder()?;
        build(aside)
    })
}

/// [`build_folder`], where `build` gets a free name at which to write one file.
pub fn build_file(
    output: &Location,
    key: impl FnOnce(&dyn Progress) -> Result<Key> + Send,
    options: &Options,
    progress: &dyn Progress,
    build: impl FnOnce(&Location) -> Result<Value>,
) -> Result<Entry> {
    let is_certain = || is_taken(output).map(|is_taken| options.overwrite || !is_taken);
    if is_certain()? {
        let turn = begin(output, options, progress)?;
        if is_certain()? {
            let turn = turn.start(progress)?;
            let background = Background(AtomicBool::new(false), progress);
            return thread::scope(|scope| {
                let key = scope.spawn(|| key(&background));
                let report = build(&turn.aside());
                background.0.store(report.is_err(), Ordering::Relaxed);
                let key = key.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
                report.and_then(|report| turn.finish(&key?, report, progress))
            });
        }
    }
    let key = key(progress)?;
    match claim_output(output, &key, options, progress)? {
        Claim::Done(entry) => Ok(entry),
        Claim::Build(turn) => build(&turn.aside()).and_then(|it| turn.finish(&key, it, progress)),
    }
}

/// The first half of [`build_file`], for a caller that cannot put its work in a closure.
pub fn claim_output(
    output: &Location,
    key: &Key,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Claim> {
    let memory = Cache::standard().ok();
    let checksums = &Checksums::new(memory.as_ref(), progress);
    if options.overwrite {
        return begin(output, options, progress)?.start(progress).map(|it| Claim::Build(it.into()));
    } else if let Found::Whole(report) = look(output, key, checksums)? {
        if let Some(path) = output.local_path() {
            work::sweep_without_lock(&resolved(path)?);
        }
        return Ok(Claim::Done(Entry::hit(output, report)));
    }
    let turn = begin(output, options, progress)?;
    match look(output, key, checksums)? {
        Found::Nothing => turn.start(progress).map(|it| Claim::Build(it.into())),
        Found::Whole(report) => Ok(Claim::Done(Entry::hit(output, report))),
        Found::Trained(refusal) => Err(refusal),
        Found::Incomplete(how) | Found::Other(how) => Err(not_of_this_job(output, &how)),
    }
}

pub(crate) fn not_of_this_job(output: &Location, how: &str) -> Error {
    Error::exists(output, format!("is not the result of this job: {how}"))
}

fn begin(output: &Location, options: &Options, progress: &dyn Progress) -> Result<Build> {
    refuse_to_replace(output, options)?;
    Build::begin(output, place_of(output)?, options, Cache::standard().ok(), progress)
}

/// Shows nothing, and stops when the job beside it does.
struct Background<'a>(AtomicBool, &'a dyn Progress);

impl Progress for Background<'_> {
    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed) || self.1.is_cancelled()
    }
}

/// The local name that is locked for `output`, and that its work folder belongs to.
pub(crate) fn place_of(output: &Location) -> Result<PathBuf> {
    if let Some(path) = output.local_path() {
        return resolved(path);
    }
    let folder = format!("{}/", output.to_string().trim_end_matches('/'));
    let name = format!("upload-{}-{}", Fingerprint::of(folder.as_bytes()), output.file_name());
    Ok(Cache::standard()?.entries()?.join(name))
}

/// Fails if the output holds something that no option allows a job to replace.
fn refuse_to_replace(output: &Location, options: &Options) -> Result<()> {
    let refuse = |what: String| {
        Err(Error::usage(format!("cannot write `{output}`: that would replace {what}"))
            .with_hint("name a new folder as the output"))
    };
    let Some(path) = output.local_path() else {
        if output.file_name().is_empty() {
            return refuse("a whole bucket".into());
        }
        let folder = format!("{}/", output.to_string().trim_end_matches('/'));
        let is_inside = |source: &&Location| format!("{source}/").starts_with(&folder);
        if let Some(source) = options.sources.iter().find(is_inside) {
            return refuse(format!("the source `{source}`"));
        }
        return Ok(());
    };
    output.refuse_link_into_hub()?;
    let place = resolved(path)?;
    if !output.exists() {
        return Ok(());
    } else if output.is_stream() {
        return refuse("a pipe or a device".into());
    }
    let is_inside = |path: &Path| resolved(path).is_ok_and(|it| it.starts_with(&place));
    let holds = |it: &Location| it.local_path().is_some_and(is_inside);
    for source in &options.sources {
        if holds(source) {
            return refuse(format!("the source `{source}`"));
        } else if source.is_local() && source.is_folder() {
            // An earlier result inside the source's folder is no part of the source.
            let is_result = |it: &Location| it.is_same_file(output) && Record::read(it).is_ok();
            let files = walk(source, &|it| is_content(it) && !is_result(it))?;
            if let Some((_, file)) = files.iter().find(|(_, file)| holds(file)) {
                return refuse(format!("`{file}`, which is part of the source"));
            }
        }
    }
    if env::current_dir().is_ok_and(|it| is_inside(&it)) {
        return refuse("the working folder".into());
    } else if cache_folder().is_ok_and(|it| it.exists() && holds(&it)) {
        return refuse("trainio's cache".into());
    }
    Ok(())
}
