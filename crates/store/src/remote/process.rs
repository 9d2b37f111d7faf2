//! The threads and connections of this process.
//!
//! A forked child inherits sockets that its parent still uses, locks in whatever state they were,
//! and no threads. So all such state is behind one pointer. A child that finds its parent's state
//! there leaves it untouched, and creates its own.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{process, ptr};

use futures::executor::block_on;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use trainio_core::{Error, Result, interrupt, parallel};

use super::aws::{CredentialChain, RenewingKeys};
use super::cache::BlockCache;
use super::client::{Client, Transport};
use super::held_ranges::HeldRanges;
use super::lease::Leases;
use super::read_ahead::Streams;
use super::settings::Settings;
use super::task::{Task, lock, random};
use super::web;

/// The cache of clients is cleared at this size, because a column of URLs may name millions of
/// hosts.
const MAX_CLIENTS: usize = 256;
const MAX_CHAINS: usize = 256;

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

pub(super) struct Process {
    id: u32,
    /// A random number that distinguishes this process from every other, on any machine.
    pub token: u64,
    runtime: Runtime,
    pub clients: Mutex<HashMap<Settings, Arc<Client>>>,
    aws_keys: Mutex<HashMap<CredentialChain, Arc<RenewingKeys>>>,
    web: OnceLock<Result<reqwest::Client>>,
    blocks: OnceLock<Result<BlockCache>>,
    pub held_ranges: HeldRanges,
    pub streams: Mutex<Streams>,
    pub leases: Mutex<Leases>,
}

impl Process {
    /// `None` until this process has used remote storage.
    pub(super) fn started() -> Option<&'static Self> {
        // SAFETY: the pointer is null or comes from a box that is never freed once it is stored.
        unsafe { CURRENT.load(Ordering::Acquire).as_ref() }.filter(|it| it.is_current())
    }

    pub(super) fn current() -> Result<&'static Self> {
        loop {
            let seen = CURRENT.load(Ordering::Acquire);
            if let Some(process) = Self::started() {
                return Ok(process);
            }
            let new = Box::into_raw(Box::new(Self::start()?));
            if CURRENT.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread was first, so this box was never shared.
                unsafe { Box::from_raw(new) }.runtime.shutdown_background();
            }
        }
    }

    fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(parallel::num_workers(None)?.clamp(2, 16))
            .thread_name("trainio-network")
            .enable_all()
            .build()
            .map_err(|cause| Error::io("start", "the network threads", cause))?;
        Ok(Self {
            id: process::id(),
            token: random(),
            runtime,
            clients: Mutex::default(),
            aws_keys: Mutex::default(),
            web: OnceLock::new(),
            blocks: OnceLock::new(),
            held_ranges: HeldRanges::new(),
            streams: Mutex::default(),
            leases: Mutex::default(),
        })
    }

    pub(super) fn is_current(&self) -> bool {
        self.id == process::id()
    }

    /// The cached client for `settings`, which is built on first use.
    pub(super) fn client(&'static self, settings: Settings) -> Result<Arc<Client>> {
        let mut clients = lock(&self.clients);
        if let Some(client) = clients.get(&settings) {
            return Ok(client.clone());
        }
        let transport = match settings.scheme.is_web() {
            true => Transport::Web(self.web.get_or_init(web::client).clone()?),
            false => {
                Transport::store(&settings, settings.chain.as_ref().map(|it| self.aws_keys(it)))?
            }
        };
        if clients.len() == MAX_CLIENTS {
            clients.clear();
        }
        let client = Client { settings: settings.clone(), transport, has_answered: false.into() };
        Ok(clients.entry(settings).or_insert(client.into()).clone())
    }

    /// The keys from `chain`, which all buckets of this process share.
    pub(super) fn aws_keys(&'static self, chain: &CredentialChain) -> Arc<RenewingKeys> {
        let mut all = lock(&self.aws_keys);
        if all.len() == MAX_CHAINS {
            all.clear();
        }
        let new = || Arc::new(RenewingKeys::new(&self.runtime, chain));
        all.entry(chain.clone()).or_insert_with(new).clone()
    }

    pub(super) fn block_cache(&self) -> Result<&BlockCache> {
        self.blocks.get_or_init(BlockCache::open).as_ref().map_err(Error::clone)
    }

    /// Starts `work` in the background.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        Task::spawn(&self.runtime, work)
    }

    /// Runs `work` on this thread for `limit` at most, ignoring interrupts.
    pub(super) fn run_for<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let _inside = self.runtime.enter();
        block_on(timeout(limit, work)).ok()
    }
}

/// Runs `work` on this thread until it ends or the thread is interrupted.
pub(crate) fn wait<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let (process, mut work) = (Process::current()?, pin!(work));
    loop {
        match process.run_for(Duration::from_millis(50), &mut work) {
            Some(result) => return result,
            None => interrupt::check()?,
        }
    }
}
