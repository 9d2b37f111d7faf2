//! Whole folders of a model's weights, as Megatron and Hugging Face lay them out.

use std::collections::HashMap;

use serde_json::json;
use trainio_cache::finish_file;
use trainio_core::{Progress, Result, Silent, parallel};
use trainio_store::{Location, Staged};

use crate::folder::Folder;
use crate::formats::dcp::{self, Flat, Index, Share};
use crate::formats::{hugging_face, torch};
use crate::one_save::retry_if_replaced;
use crate::open::with_common_state;
use crate::output::{NewFiles, Output};
use crate::{Checkpoint, Node, Tensor};

/// Data files are written in parallel. Their number depends only on the size of the data, never on
/// the number of cores.
const MAX_DATA_FILES: u64 = 64;
const MIN_DATA_FILE_BYTES: u64 = 128 << 20;
/// A few writers that only copy keep a disk busy. Writers that compute their tensors need more cores.
const MAX_WRITERS: usize = 4;
const MAX_COMPUTING_WRITERS: usize = 16;

/// The content of a `torch_dist` folder that is to be written.
pub struct TorchDist {
    /// The chunks, each as its tensor's key, its position in the full tensor, and its elements.
    pub chunks: Vec<(String, Share, Tensor)>,
    /// Sharded objects by key.
    pub objects: Vec<(String, Node)>,
    /// The content of `common.pt`. An `argparse.Namespace` record in it keeps its class.
    pub common: Node,
}

impl TorchDist {
    /// Writes a new folder, whose `metadata.json` comes last.
    pub fn save(&self, folder: &Location, progress: &dyn Progress) -> Result<()> {
        let total: u64 = self.chunks.iter().map(|(.., tensor)| tensor.num_bytes()).sum();
        let max_bytes = total.div_ceil(MAX_DATA_FILES).max(MIN_DATA_FILE_BYTES);
        let (mut groups, mut filled) = (vec![Vec::new()], 0);
        for chunk in &self.chunks {
            if filled >= max_bytes {
                groups.push(Vec::new());
                filled = 0;
            }
            filled += chunk.2.num_bytes();
            groups.last_mut().into_iter().for_each(|group| group.push(chunk));
        }

        let write_file = |(): &mut (), (rank, chunks): (usize, Vec<&(String, Share, Tensor)>)| {
            let name = dcp::data_name(rank);
            let mut file = Staged::create_with_progress(&folder.join(&name), progress)?;
            let mut write = |leaves, shares| {
                let flat = Flat { leaves, index: Index::default() };
                dcp::write(flat, &shares, (&name, &mut file), &mut Vec::new(), progress)
            };
            let mut indexes = Vec::new();
            if rank == 0 {
                let objects = self.objects.iter().map(|(key, object)| (key.clone(), object));
                indexes.push(write(objects.collect(), HashMap::new())?);
            }
            let nodes: Vec<_> = chunks.iter().map(|it| Node::Tensor(it.2.clone())).collect();
            for ((key, share, _), node) in chunks.into_iter().zip(&nodes) {
                let shares = HashMap::from([(key.clone(), share.clone())]);
                indexes.push(write(vec![(key.clone(), node)], shares)?);
            }
            finish_file(file).map(|()| indexes)
        };
        let (mut output, mut indexes) = (NewFiles::new(progress), Vec::new());
        let computed = self.chunks.iter().filter(|(.., tensor)| tensor.is_computed());
        let is_computed = computed.map(|(.., tensor)| tensor.num_bytes()).sum::<u64>() > total / 2;
        let max_writers = if is_computed { MAX_COMPUTING_WRITERS } else { MAX_WRITERS };
        let num_workers = parallel::num_workers(None)?.min(max_writers).min(groups.len());
        let groups = groups.into_iter().enumerate().map(Ok);
        let keep = |more: Vec<Index>| {
            indexes.extend(more);
            Ok(())
        };
        parallel::for_each_ordered(num_workers, groups, || (), write_file, keep)?;

        output.create(&folder.join(dcp::INDEX))?.append(&Index::merge(indexes)?.to_bytes()?)?;
        let common = output.create(&folder.join("common.pt"))?;
        torch::write_with_namespaces(&self.common, common, &Silent)?;
        // Megatron's loader fails on any further field.
        let backends = json!({
            "sharded_backend": "torch_dist", "sharded_backend_version": 1,
            "common_backend": "torch", "common_backend_version": 1,
        });
        output.create(&folder.join("metadata.json"))?.append(backends.to_string().as_bytes())?;
        output.close_file()
    }
}

/// Opens a `torch_dist` folder with its common state, and only the entries whose keys `is_wanted`
/// accepts. The other entries are not examined at all.
pub fn open_torch_dist(
    location: &Location,
    is_wanted: &mut dyn FnMut(&str) -> bool,
) -> Result<Checkpoint> {
    let folder = Folder::Disk(location.clone());
    let open = || {
        with_common_state(&folder, dcp::read_some(&folder, &dcp::index_names(&folder)?, is_wanted)?)
    };
    Ok(retry_if_replaced(open)?.0)
}

/// Writes `STEM.safetensors`, or shards of at most `max_shard_bytes` with their index, into a new
/// folder.
pub fn save_safetensors_folder(
    tensors: &[(String, Tensor)],
    (folder, stem): (&Location, &str),
    max_shard_bytes: u64,
    progress: &dyn Progress,
) -> Result<()> {
    let (mut output, metadata) = (NewFiles::new(progress), Default::default());
    hugging_face::write(
        tensors,
        &metadata,
        (folder, stem),
        max_shard_bytes,
        &mut output,
        progress,
    )?;
    output.close_file()
}
