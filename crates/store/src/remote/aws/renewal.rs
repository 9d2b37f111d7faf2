//! Keys that are fetched when first needed, and again before they expire.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tokio::runtime::Runtime;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::fetch::fetch;
use super::{CredentialChain, Keys};
use crate::remote::failure::{Attempt, Failure};
use crate::remote::task::Task;

/// Keys are renewed this long before they expire, or half way through a shorter life.
const MARGIN: Duration = Duration::from_secs(300);
/// While the old keys still work, a failed renewal is repeated no more often than this.
const PAUSE: Duration = Duration::from_secs(10);

/// The current keys of one credential chain. All buckets of a process share them, and a forked
/// child fetches its own.
pub(in crate::remote) struct RenewingKeys {
    runtime: &'static Runtime,
    chain: CredentialChain,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    keys: Option<Keys>,
    /// When to renew, as the time since 1970.
    due: Duration,
    /// A fetch outlives the request that began it, so that a slow command runs only once.
    pending: Option<Task<Attempt<Keys>>>,
}

impl RenewingKeys {
    pub(crate) fn new(runtime: &'static Runtime, chain: &CredentialChain) -> Self {
        let mut state = State::default();
        chain.lent.iter().flat_map(|it| it.clone().checked()).for_each(|it| state.hold(it));
        Self { runtime, chain: chain.clone(), state: state.into() }
    }

    pub(crate) async fn keys(&self) -> Attempt<Keys> {
        let mut state = self.state.lock().await;
        if let Some(keys) = state.keys.as_ref().filter(|_| now() < state.due) {
            return Ok(keys.clone());
        }
        let start = || Task::spawn(self.runtime, fetch(self.chain.clone()));
        // This timeout is shorter than the request's, so that the error blames the source of the
        // keys and not the store.
        let fetched =
            timeout(self.chain.timeout.mul_f64(0.8), state.pending.get_or_insert_with(start)).await;
        state.pending.take_if(|_| fetched.is_ok());
        match fetched.unwrap_or(Err(Failure::Stalled)) {
            Ok(keys) => {
                state.hold(keys.clone());
                Ok(keys)
            }
            Err(failure) => {
                let old = state.keys.clone().filter(|keys| now() < expiry(keys));
                let old = old.ok_or_else(|| Failure::NoCredentials(failure.into()))?;
                state.due = expiry(&old).min(now() + PAUSE);
                Ok(old)
            }
        }
    }
}

impl State {
    fn hold(&mut self, keys: Keys) {
        let life = expiry(&keys).saturating_sub(now());
        self.due = expiry(&keys) - MARGIN.min(life / 2);
        self.keys = Some(keys);
    }
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn expiry(keys: &Keys) -> Duration {
    keys.expiry.map_or(Duration::MAX, Duration::from_secs)
}

#[async_trait]
impl CredentialProvider for RenewingKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let Keys { id, secret, token, .. } = self.keys().await?;
        Ok(Arc::new(AwsCredential { key_id: id, secret_key: secret, token }))
    }
}

impl fmt::Debug for RenewingKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Renewing").finish_non_exhaustive()
    }
}
