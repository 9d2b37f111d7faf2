//! `--ray`. Ray is a Python library, so the Python package lends the command its way to a cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use trainio_core::{Error, ErrorKind, Result, interrupt};
use trainio_prepare::cluster::Cluster;

/// A way to join Ray clusters.
pub trait Ray {
    /// Joins the cluster at `address`, runs `job` once, and leaves.
    fn with_cluster(
        &self,
        address: &str,
        job: &mut (dyn FnMut(&mut dyn Cluster) + Send),
    ) -> Result<()>;
}

/// What the plain program has.
pub struct NoRay;

impl Ray for NoRay {
    fn with_cluster(&self, _: &str, _: &mut (dyn FnMut(&mut dyn Cluster) + Send)) -> Result<()> {
        Err(Error::unsupported("`--ray` needs Python, and this `trainio` is the plain program")
            .with_hint("run `pip install 'trainio[ray]'`, and use the `trainio` that it installs"))
    }
}

static IS_ON_CLUSTER: AtomicBool = AtomicBool::new(false);
static IS_STOPPING: AtomicBool = AtomicBool::new(false);

/// Runs `job` on the cluster at `address`.
pub fn run_on<T: Send>(
    ray: &dyn Ray,
    address: &str,
    job: impl Fn(&mut dyn Cluster) -> Result<T> + Sync,
) -> Result<T> {
    let mut result = Err(Error::new(ErrorKind::Cluster, "the job was not started"));
    ray.with_cluster(address, &mut |cluster| {
        IS_ON_CLUSTER.store(true, Ordering::Relaxed);
        interrupt::watch(Some(Arc::new(is_stopping)));
        result = job(cluster);
        IS_ON_CLUSTER.store(false, Ordering::Relaxed);
    })?;
    result
}

/// On the first Ctrl-C, asks a job on a cluster to stop its tasks, which then clean up after
/// themselves. False if the process should end at once instead.
pub fn stop_gently() -> bool {
    IS_ON_CLUSTER.load(Ordering::Relaxed) && !IS_STOPPING.swap(true, Ordering::Relaxed)
}

pub fn is_stopping() -> bool {
    IS_STOPPING.load(Ordering::Relaxed)
}
