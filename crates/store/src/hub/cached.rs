//! Finds a commit and its files in the Hub's cache, without asking the Hub.
//!
//! A snapshot holds only the files that someone downloaded, so a file that it lacks may still be
//! part of the model. The commit's stored list of files answers that. Without a list, `.no_exist`
//! names the files that a client requested and that do not exist.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use trainio_core::{Error, Result};

use super::{ADAPTER_WEIGHTS, Repository, Revision, WEIGHTS, is_file_path, is_plain_name};
use crate::{Location, Staged, publish};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

impl Repository {
    /// The revision as the cache has it, if it does.
    pub(super) fn cached(&self) -> Result<Option<Revision>> {
        let folder = self.cache_folder();
        let reference = read(&folder.join("refs").join(&self.revision))?;
        let commit = reference.as_deref().unwrap_or(&self.revision).trim().to_owned();
        if !is_plain_name(&commit) {
            return Ok(None);
        }
        let snapshot = folder.join("snapshots").join(&commit);
        let Some(mut files) = files_in(&snapshot)? else { return Ok(None) };
        let listed = listed_files(&folder, &commit)?;
        let is_listed = listed.is_some();
        if let Some(listed) = listed {
            files.extend(listed);
        } else if !self.is_dataset {
            let absent = files_in(&folder.join(".no_exist").join(&commit))?.unwrap_or_default();
            let presumed = presumed_files(&snapshot, &files)?;
            files.extend(presumed.into_iter().map(String::from).filter(|it| !absent.contains(it)));
        }
        let files = files.into_iter().filter(|name| is_file_path(name)).collect();
        let is_stale = !self.is_pinned();
        Ok(Some(Revision { repository: self.clone(), commit, files, is_listed, is_stale }))
    }
}

impl Revision {
    /// Stores the commit and its list of files for use offline. Failures, as in a read-only cache,
    /// are ignored.
    pub(super) fn store_in_cache(&self) {
        let store = |path: PathBuf, text: &str| {
            let file = Location::from(path);
            if !file.read_text().is_ok_and(|it| it == text) {
                let _ = Staged::create(&file).and_then(|mut staged| {
                    staged.append(text.as_bytes()).and_then(|()| publish([staged]))
                });
            }
        };
        let folder = self.repository.cache_folder();
        if self.is_listed && !self.is_stale {
            store(own_list(&folder, &self.commit), &Value::from(self.files.clone()).to_string());
        }
        if self.repository.revision != self.commit && !self.is_stale {
            store(folder.join("refs").join(&self.repository.revision), &self.commit);
        }
    }
}

/// The path of trainio's list of a commit's files. It differs from that of `huggingface_hub`, which
/// expects sizes and hashes in its own list.
fn own_list(folder: &Path, commit: &str) -> PathBuf {
    folder.join("trees").join(format!("{commit}.trainio.json"))
}

/// All files of the commit, if we or `snapshot_download` stored their names.
fn listed_files(folder: &Path, commit: &str) -> Result<Option<Vec<String>>> {
    #[derive(Deserialize)]
    struct Tree {
        format_version: u32,
        files: BTreeMap<String, IgnoredAny>,
    }
    let ours = read(&own_list(folder, commit))?.and_then(|it| serde_json::from_str(&it).ok());
    if ours.is_some() {
        return Ok(ours);
    }
    let tree = read(&folder.join("trees").join(format!("{commit}.json")))?;
    let tree = tree.and_then(|it| serde_json::from_str::<Tree>(&it).ok());
    Ok(tree.filter(|it| it.format_version == 1).map(|it| it.files.into_keys().collect()))
}

/// The files that would change the model or its tokenizer if the commit had them. They count as
/// part of it, so a job that reads one downloads it or fails, and never goes on without it.
fn presumed_files(snapshot: &Path, present: &BTreeSet<String>) -> Result<Vec<&'static str>> {
    let has = |name: &str| present.contains(name);
    let has_vocabulary = [TOKENIZER, "vocab.json", "vocab.txt", "tekken.json"].into_iter().any(has)
        || present.iter().any(|name| name.ends_with(".model"));
    if !has_vocabulary && ![CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG].into_iter().any(has) {
        return Ok(Vec::new());
    }
    let mut presumed = Vec::new();
    let mut presume = |name, is_needed: bool| presumed.extend(is_needed.then_some(name));
    let has_tokenizer = has_vocabulary || has(TOKENIZER_CONFIG);
    // Only a download of the whole repository fetches `.gitattributes`. Such a download may have
    // been interrupted before the tokenizer files, which come last, so those are still checked.
    let is_partial = !has(".gitattributes");
    presume(TOKENIZER_CONFIG, is_partial || has_tokenizer || !has(ADAPTER_CONFIG));
    presume(TOKENIZER, has_tokenizer && (is_partial || !has_vocabulary));
    presume(ADAPTER_WEIGHTS[0], has(ADAPTER_CONFIG) && !ADAPTER_WEIGHTS.into_iter().any(has));
    presume(WEIGHTS[0], !has(ADAPTER_CONFIG) && !WEIGHTS.into_iter().any(has));
    if !is_partial {
        return Ok(presumed);
    }

    // Some configs hold `Infinity`, which is not JSON, so this looks only for the names.
    let text = |name| read(&snapshot.join(name)).map(Option::unwrap_or_default);
    let (config, settings) = (text(CONFIG)?, text(TOKENIZER_CONFIG)?);
    let sets = |key: &str| settings.contains(&format!("\"{key}\""));
    // transformers saved these two files before version 5, which writes the key `backend`. It reads
    // them only if `tokenizer_config.json` lists no added tokens.
    let has_old_files = has_tokenizer && !sets("added_tokens_decoder") && !sets("backend");
    presume("special_tokens_map.json", has_old_files);
    presume("added_tokens.json", has_old_files);
    // This file takes precedence over a template in `tokenizer_config.json`.
    presume("chat_template.jinja", has_tokenizer);
    presume(CONFIG, !has(ADAPTER_CONFIG) && !sets("tokenizer_class"));
    let generates = ["CausalLM", "LMHeadModel", "ConditionalGeneration"];
    presume("generation_config.json", generates.iter().any(|it| config.contains(it)));
    Ok(presumed)
}

fn read(path: &Path) -> Result<Option<String>> {
    found(fs::read_to_string(path), path)
}

fn found<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>> {
    use io::ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match result {
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory | IsADirectory) => Ok(None),
        other => other.map(Some).map_err(|cause| Error::io("read", path.display(), cause)),
    }
}

/// The files below a folder by relative name, including links whose blob was deleted.
fn files_in(folder: &Path) -> Result<Option<BTreeSet<String>>> {
    let failed = |cause| Error::io("list", folder.display(), cause);
    let Some(entries) = found(fs::read_dir(folder), folder)? else { return Ok(None) };
    let mut names = BTreeSet::new();
    for entry in entries {
        let entry = entry.map_err(failed)?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().map_err(failed)?.is_dir() {
            let inner = files_in(&entry.path())?.unwrap_or_default();
            names.extend(inner.iter().map(|inner| format!("{name}/{inner}")));
        } else {
            names.insert(name);
        }
    }
    Ok(Some(names))
}
