//! Builds results at an output path of the caller's choice, rather than in the cache.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, panic, thread};

use serde_json::Value;
use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, Location, Once, cache_folder, find_or_claim};

use crate::checksums::Checksums;
use crate::files::{is_source_content, resolved, walk};
use crate::inspect::is_taken;
use crate::lookup::{Found, look, not_of_this_job};
use crate::record::Record;
use crate::{Build, BuildOptions, Cache, CacheClaim, Entry, Key, work};

/// Builds the folder `output`, unless it is already the finished result for the key. `build` fills
/// a temporary folder, which is then published as `output`.
///
/// Anything else at `output` is refused without `overwrite`. If `output` is empty or is
/// overwritten, the key is needed only at the end, so it is computed on another thread while
/// `build` runs.
pub fn build_folder(
    output: &Location,
    key: impl FnOnce(&dyn Progress) -> Result<Key> + Send,
    options: &BuildOptions,
    progress: &dyn Progress,
    build: impl FnOnce(&Location) -> Result<Value>,
) -> Result<Entry> {
    build_file(output, key, options, progress, |aside| {
        aside.create_folder()?;
        build(aside)
    })
}

/// Like [`build_folder`], but `build` gets an unused path at which to write one file.
pub fn build_file(
    output: &Location,
    key: impl FnOnce(&dyn Progress) -> Result<Key> + Send,
    options: &BuildOptions,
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
        CacheClaim::Done(entry) => Ok(entry),
        CacheClaim::Build(turn) => {
            build(&turn.aside()).and_then(|it| turn.finish(&key, it, progress))
        }
    }
}

/// The first half of [`build_file`], for a caller that cannot put its work in a closure.
pub fn claim_output(
    output: &Location,
    key: &Key,
    options: &BuildOptions,
    progress: &dyn Progress,
) -> Result<CacheClaim> {
    let memory = Cache::standard().ok();
    let checksums = &Checksums::new(memory.as_ref(), progress);
    let find = |lock: Option<&mut Build>| match lock {
        _ if options.overwrite => Ok(None),
        _ => match look(output, key, checksums)? {
            Found::Whole(report) => Ok(Some(report)),
            Found::Trained(refusal) if lock.is_some() => Err(refusal),
            Found::Incomplete(how) | Found::Other(how) if lock.is_some() => {
                Err(not_of_this_job(output, &how))
            }
            _ => Ok(None),
        },
    };
    match find_or_claim(|| begin(output, options, progress), find)? {
        Once::Found(report, lock) => {
            if let Some(path) = output.local_path().filter(|_| lock.is_none()) {
                work::sweep_without_lock(&resolved(path)?);
            }
            Ok(CacheClaim::Done(Entry::hit(output, report)))
        }
        Once::Claimed(build) => build.start(progress).map(|it| CacheClaim::Build(it.into())),
    }
}

fn begin(output: &Location, options: &BuildOptions, progress: &dyn Progress) -> Result<Build> {
    refuse_to_replace(output, options)?;
    Build::begin(output, local_path_for(output)?, options, Cache::standard().ok(), progress)
}

/// The progress of the thread that computes the key. It displays nothing, and reports cancellation
/// once the build has failed or been cancelled.
struct Background<'a>(AtomicBool, &'a dyn Progress);

impl Progress for Background<'_> {
    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed) || self.1.is_cancelled()
    }
}

/// The local path that the lock and the work folder of `output` are named after.
pub(crate) fn local_path_for(output: &Location) -> Result<PathBuf> {
    if let Some(path) = output.local_path() {
        return resolved(path);
    }
    let folder = format!("{}/", output.to_string().trim_end_matches('/'));
    let name = format!("upload-{}-{}", Fingerprint::of(folder.as_bytes()), output.file_name());
    Ok(Cache::standard()?.entries()?.join(name))
}

/// Fails if the output holds something that no option allows a job to replace.
fn refuse_to_replace(output: &Location, options: &BuildOptions) -> Result<()> {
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
            let files = walk(source, &|it| is_source_content(it) && !is_result(it))?;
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
