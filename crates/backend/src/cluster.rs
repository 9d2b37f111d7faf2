//! How many workers and trials fit on a set of nodes.
//!
//! A worker cannot span nodes, so everything is counted node by node: two nodes with three CPUs
//! each hold two workers of two CPUs, not three.

use std::fmt;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, parallel};

/// The fraction of all CPUs that trials leave free for the tasks that load their data.
const DATA_SHARE: f64 = 0.2;

/// The CPUs that this process may use: the least of its affinity mask and the quotas of its
/// cgroups, version 1 or 2. It is also the number of threads that a job starts.
pub fn usable_cpus() -> usize {
    parallel::num_workers(None).unwrap_or(1)
}

/// What a node has, or what a worker takes. Fractions are allowed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    /// Logical CPUs.
    pub cpus: f64,
    /// GPUs, where 1.0 is one whole device.
    pub gpus: f64,
}

impl Resources {
    fn checked(self) -> Result<Self> {
        if self.cpus >= 0.0 && self.gpus >= 0.0 && self.cpus + self.gpus > 0.0 {
            return Ok(self);
        }
        Err(Error::usage(format!("a worker cannot take {self}"))
            .with_hint("give it some of one, and no negative amount"))
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} CPUs and {} GPUs", self.cpus, self.gpus)
    }
}

/// The user's settings for training workers. Those left unset are derived from the cluster.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkerRequest {
    /// The number of workers. By default there is one for each GPU, or one for each node if the
    /// workers use no GPUs.
    pub num_workers: Option<u64>,
    /// The CPUs for each worker. The default is 1, or 0 for a worker with a GPU.
    pub cpus_per_worker: Option<f64>,
    /// The GPUs for each worker. The default is 1 if the cluster has GPUs, and 0 otherwise.
    pub gpus_per_worker: Option<f64>,
}

/// The workers of one training run or trial.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workers {
    /// How many there are.
    pub count: u64,
    /// The resources that each worker reserves.
    #[serde(flatten)]
    pub each: Resources,
}

/// The resources of each live node.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Cluster(pub Vec<Resources>);

impl Cluster {
    /// Fills in what `request` leaves open. The workers need not fit, as a cluster may grow.
    pub fn workers(&self, request: WorkerRequest) -> Result<Workers> {
        let has_gpus = self.total().gpus > 0.0;
        let gpus = request.gpus_per_worker.unwrap_or(if has_gpus { 1.0 } else { 0.0 });
        let cpus = request.cpus_per_worker.unwrap_or(if gpus > 0.0 { 0.0 } else { 1.0 });
        let each = Resources { cpus, gpus }.checked()?;
        let count = match request.num_workers {
            Some(0) => return Err(Error::usage("`num_workers` must be at least 1")),
            Some(count) => count,
            None if gpus > 0.0 => self.num_fitting(each),
            None => self.0.iter().map(|&node| num_fitting_on(node, each).min(1)).sum(),
        };
        Ok(Workers { count: count.max(1), each })
    }

    /// How many such groups of workers fit at once. It is an error if not even one does, since a
    /// scheduler would wait for it for ever.
    pub fn num_groups(&self, group: Workers) -> Result<u64> {
        let places = self.num_fitting(group.each.checked()?);
        match places.checked_div(group.count) {
            Some(count @ 1..) => Ok(count),
            _ => Err(Error::usage(format!(
                "{} workers of {} each do not fit: the {} live nodes have {}, which hold {places}",
                group.count,
                group.each,
                self.0.len(),
                self.total(),
            ))
            .with_hint("ask for less, or add nodes")),
        }
    }

    /// As [`Self::num_groups`], but a fifth of the CPUs, and at least one, stay free for data
    /// tasks. One group is always allowed.
    pub fn num_groups_beside_data(&self, group: Workers) -> Result<u64> {
        let cpus = self.total().cpus;
        let spare = cpus - (cpus * DATA_SHARE).floor().max(1.0);
        let by_cpus = floor_div(spare.max(0.0), group.each.cpus * group.count as f64);
        Ok(self.num_groups(group)?.min(by_cpus).max(1))
    }

    fn total(&self) -> Resources {
        let sum = |part: fn(&Resources) -> f64| self.0.iter().map(part).fold(0.0, |a, b| a + b);
        Resources { cpus: sum(|node| node.cpus), gpus: sum(|node| node.gpus) }
    }

    fn num_fitting(&self, each: Resources) -> u64 {
        self.0.iter().map(|&node| num_fitting_on(node, each)).fold(0, u64::saturating_add)
    }
}

fn num_fitting_on(node: Resources, each: Resources) -> u64 {
    let by_gpus = if each.gpus > 0.0 && each.gpus < 1.0 {
        // A fractional GPU must come from one device: two GPUs hold four workers of 0.4, not five.
        floor_div(1.0, each.gpus).saturating_mul(node.gpus as u64)
    } else {
        floor_div(node.gpus, each.gpus)
    };
    floor_div(node.cpus, each.cpus).min(by_gpus)
}

/// `have / need` rounded down, with a tolerance for fractions such as 0.1 that floats cannot
/// represent exactly. A `need` of 0 sets no limit.
fn floor_div(have: f64, need: f64) -> u64 {
    if need > 0.0 { (have / need + 1e-9) as u64 } else { u64::MAX }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(nodes: &[(f64, f64)]) -> Cluster {
        Cluster(nodes.iter().map(|&(cpus, gpus)| Resources { cpus, gpus }).collect())
    }

    fn group(count: u64, cpus: f64, gpus: f64) -> Workers {
        Workers { count, each: Resources { cpus, gpus } }
    }

    #[test]
    fn the_default_is_a_worker_for_each_gpu_or_else_for_each_node_with_a_cpu() {
        let workers = |nodes| cluster(nodes).workers(WorkerRequest::default()).unwrap();
        assert_eq!(workers(&[(8.0, 4.0), (8.0, 2.0), (8.0, 0.0)]), group(6, 0.0, 1.0));
        assert_eq!(workers(&[(0.0, 0.0), (8.0, 0.0), (2.0, 0.0)]), group(2, 1.0, 0.0));
    }

    #[test]
    fn groups_are_counted_node_by_node_and_gpu_by_gpu() {
        let nodes = cluster(&[(3.0, 2.0), (3.0, 0.0)]);
        assert_eq!(nodes.num_groups(group(1, 2.0, 0.0)), Ok(2));
        assert_eq!(nodes.num_groups(group(1, 0.1, 0.0)), Ok(60));
        assert_eq!(nodes.num_groups(group(1, 0.0, 0.4)), Ok(4));
        assert_eq!(nodes.num_groups(group(2, 1.0, 1.0)), Ok(1));
        assert!(nodes.num_groups(group(1, 4.0, 0.0)).is_err());
        assert!(nodes.num_groups(group(1, 0.0, 0.0)).is_err());
        assert!(nodes.num_groups(group(1, -1.0, 2.0)).is_err());
    }

    #[test]
    fn data_tasks_keep_a_fifth_of_the_cpus() {
        let trials = |nodes, group| cluster(nodes).num_groups_beside_data(group).unwrap();
        assert_eq!(trials(&[(20.0, 0.0)], group(2, 1.0, 0.0)), 8);
        assert_eq!(trials(&[(4.0, 0.0)], group(1, 1.0, 0.0)), 3);
        assert_eq!(trials(&[(1.0, 0.0)], group(1, 1.0, 0.0)), 1);
        assert_eq!(trials(&[(64.0, 4.0)], group(1, 1.0, 1.0)), 4);
    }
}
