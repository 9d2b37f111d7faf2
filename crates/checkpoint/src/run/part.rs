//! What one rank writes of a step, and how rank 0 collects it.

use std::collections::{BTreeMap, HashMap};
use std::thread;
use std::time::Duration;

use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, Staged, Versioned, publish};

use super::step::FileRecord;
use super::unfinished::Unfinished;
use super::{Share, Step, remote, skeleton};
use crate::blob::Blob;
use crate::formats::dcp::{self, Index};
use crate::{Dict, Node};

/// Writes what one rank holds of `root` into the folder of a [`Save`](super::Save).
///
/// `is_mine` says which of the tree's flat keys to write, and `shares` gives the position of each
/// tensor that is a shard of a larger one. The step holds the union of the ranks' trees.
pub fn write_part(
    (folder, rank): (&Location, usize),
    root: &Node,
    is_mine: &dyn Fn(&str) -> bool,
    shares: &HashMap<String, Share>,
    progress: &dyn Progress,
) -> Result<()> {
    let Node::Dict(root) = root else { return Err(Error::usage("the state must be a dict")) };
    if !folder.try_is_folder()? {
        return Err(Error::usage(format!("rank {rank} cannot see `{folder}`, which rank 0 made"))
            .with_hint("put the run on a file system that all ranks share"));
    }
    let mut flat = dcp::flatten(root)?;
    flat.leaves.retain(|(key, _)| is_mine(key));
    write_files((folder, rank), flat, shares, progress).inspect_err(|_| {
        // The marker makes rank 0 stop waiting for this rank. If it cannot be written either, rank
        // 0 learns of the failure at the next collective call.
        let marker = failure_marker(folder, rank);
        let _ = if marker.is_local() { marker.create_folder() } else { marker.write(b"") };
    })
}

fn failure_marker(folder: &Location, rank: usize) -> Location {
    folder.join(format!("part-{rank}.failed"))
}

fn write_files(
    (folder, rank): (&Location, usize),
    flat: dcp::Flat<'_>,
    shares: &HashMap<String, Share>,
    progress: &dyn Progress,
) -> Result<()> {
    let file = match Unfinished::of(folder).filter(|_| !folder.is_local()) {
        Some(save) => remote::data_file(&save, rank),
        None => folder.join(dcp::data_name(rank)),
    };
    let (name, mut data) = (file.file_name(), Staged::create(&file)?);
    let index = dcp::write(flat, shares, (&name, &mut data), &mut Vec::new(), progress)?;
    let files = BTreeMap::from([(name, FileRecord::of(&data))]);
    let record = Step::new(0, 1, files);
    let [index_file, record_file] = part_files(folder, rank);
    let index = staged(&index_file, &index.to_bytes()?)?;
    let record = staged(&record_file, record.to_json()?.as_bytes())?;
    // The files need not appear atomically: none replaces another, and rank 0 waits for the last.
    [data, index, record].into_iter().try_for_each(|file| publish([file]))
}

/// The paths of a rank's index and of its manifest. The manifest is written last.
fn part_files(folder: &Location, rank: usize) -> [Location; 2] {
    ["index", "json"].map(|extension| folder.join(format!("part-{rank}.{extension}")))
}

fn staged(location: &Location, content: &[u8]) -> Result<Staged> {
    let mut file = Staged::create(location)?;
    file.append(content)?;
    Ok(file)
}

/// Waits for the part of every rank, and gives their joined index and their data files.
pub(super) fn collect(
    folder: &Location,
    world_size: usize,
    progress: &dyn Progress,
) -> Result<(Index, BTreeMap<String, FileRecord>)> {
    let (mut parts, mut files) = (Vec::new(), BTreeMap::new());
    let mut whole = Node::Dict(Dict::default());
    for rank in 0..world_size {
        let [index, record] = part_files(folder, rank);
        while !record.try_exists()? {
            if failure_marker(folder, rank).try_exists()? {
                let message = format!("rank {rank} could not write its files");
                return Err(Error::new(ErrorKind::Io, message));
            }
            progress.advance(0)?;
            thread::sleep(Duration::from_millis(if folder.is_local() { 5 } else { 100 }));
        }
        files.extend(Step::from_json(&record.read()?)?.files);
        let mut part = Index::read(&Blob::open(&index)?)?;
        part.skeletons.drain(..).try_for_each(|it| skeleton::join(&mut whole, it))?;
        parts.push(part);
        [index, record].iter().try_for_each(Location::remove)?;
    }
    Ok((Index { skeletons: vec![whole], ..Index::merge(parts)? }, files))
}
