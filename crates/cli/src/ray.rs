//! `--ray`. Ray is a Python library, so the Python package supplies the connection to a cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use trainio_core::{Error, ErrorKind, Result, interrupt};
use trainio_jobs::cluster::Cluster;

#[derive(clap::Args)]
pub(crate) struct RayFlag {
    /// Run on Ray: HOST:PORT for a cluster, `auto` for the one on this node, or `local` to start one.
    /// Each task then uses --workers threads, by default 1
    #[arg(long, value_name = "ADDRESS", help_heading = "Running")]
    pub ray: Option<String>,
}

/// A way to join Ray clusters.
pub trait Ray {
    /// Joins the cluster at `address`, runs `job` once, and leaves.
    fn with_cluster(
        &self,
        address: &str,
        job: &mut (dyn FnMut(&mut dyn Cluster) + Send),
    ) -> Result<()>;
}

/// The [`Ray`] of the standalone binary, which has no Python and so refuses `--ray`.
pub(crate) struct NoRay;

impl Ray for NoRay {
    fn with_cluster(&self, _: &str, _: &mut (dyn FnMut(&mut dyn Cluster) + Send)) -> Result<()> {
        Err(Error::unsupported("`--ray` needs Python, and this `trainio` is the plain program")
            .with_hint("run `pip install 'trainio[ray]'`, and use the `trainio` that it installs"))
    }
}

static IS_ON_CLUSTER: AtomicBool = AtomicBool::new(false);
static IS_STOPPING: AtomicBool = AtomicBool::new(false);

/// Runs `job` on the cluster at `address`.
pub(crate) fn run_on<T: Send>(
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
/// themselves. Returns false if the process should exit at once instead.
pub(crate) fn stop_gently() -> bool {
    IS_ON_CLUSTER.load(Ordering::Relaxed) && !IS_STOPPING.swap(true, Ordering::Relaxed)
}

pub(crate) fn is_stopping() -> bool {
    IS_STOPPING.load(Ordering::Relaxed)
}
