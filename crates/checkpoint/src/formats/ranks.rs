//! What the formats with a file for each rank have in common.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;

use trainio_core::{Error, Result, parallel};

use crate::blob::Blob;
use crate::folder::Folder;
use crate::{BLOCK_BYTES, Tensor};

/// A number in a file's name, such as a rank.
pub(crate) fn number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Parses files on all cores, and gives each result to `sink` in order, with its index.
pub(crate) fn parse_each<T: Send>(
    folder: &Folder,
    names: &[String],
    parse: impl Fn(&Blob) -> Result<T> + Sync,
    mut sink: impl FnMut(usize, T) -> Result<()> + Send,
) -> Result<()> {
    // This thread opens them all, because it is the one that checks that none was replaced.
    let files = names.iter().map(|name| folder.file(name)).collect::<Result<Vec<_>>>()?;
    let num_workers = parallel::num_workers(None)?.min(files.len()).max(1);
    let work = |(): &mut (), (index, file)| Ok((index, parse(file)?));
    let files = files.iter().enumerate().map(Ok);
    parallel::for_each_ordered(num_workers, files, || (), work, |(index, it)| sink(index, it))
}

/// [`parse_each`], for results that are small enough to keep.
pub(crate) fn parse_all<T: Send>(
    folder: &Folder,
    names: &[String],
    parse: impl Fn(&Blob) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let mut all = Vec::new();
    parse_each(folder, names, parse, |_, parsed| {
        all.push(parsed);
        Ok(())
    })?;
    Ok(all)
}

pub(crate) fn missing_rank(folder: &Folder, name: &str) -> Error {
    Error::bad_input(format!("`{}` is missing, so the weights are not whole", folder.name_of(name)))
        .with_hint("copy the files of all nodes into this folder, or use an earlier step")
}

pub(crate) fn other_save(file: &str, other: &str, cause: impl Display) -> Error {
    Error::bad_input(format!("`{file}` and `{other}` are not from one save: {cause}"))
        .with_hint("copy the files of one save into an empty folder, or use another step")
}

/// Fails unless all files have the same value. The error starts with a file of the minority.
pub(crate) fn check_same<'a, T: Eq + Hash + Display>(
    what: &str,
    values: impl Iterator<Item = (&'a str, T)>,
) -> Result<()> {
    let (values, mut counts) = (values.collect::<Vec<_>>(), HashMap::new());
    values.iter().for_each(|(_, value)| *counts.entry(value).or_insert(0) += 1);
    let Some((other, usual)) = values.iter().rev().max_by_key(|it| counts[&it.1]) else {
        return Ok(());
    };
    match values.iter().find(|(_, value)| value != usual) {
        Some((file, odd)) => Err(other_save(file, other, format!("{what} is {odd} and {usual}"))),
        None => Ok(()),
    }
}

/// Reads the padding that follows a shard in its storage. A storage's checksum is verified only
/// once all of it has been read, and nothing else would read these bytes.
pub(crate) fn read_padding(shard: &Tensor) -> Result<()> {
    let [storage] = &shard.blobs()?[..] else { return Ok(()) };
    let num_bytes = storage.len.saturating_sub(shard.num_bytes());
    if storage.has_checksum() && (1..BLOCK_BYTES).contains(&num_bytes) {
        storage.read_into(shard.num_bytes(), &mut vec![0; num_bytes as usize])?;
    }
    Ok(())
}
