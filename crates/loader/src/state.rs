//! The saved state of a loader: a sample count, and the identity of the stream that it counts in.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};
use trainio_datasets::Identity;
use trainio_store::{Fingerprint, Versioned};

/// The position of a run. It is the same on every rank and says nothing about ranks or batch sizes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The samples in the global batches that were fully consumed.
    pub consumed_samples: u64,
    /// The hash of `dataset` and `sampler`. Runs with the same fingerprint read the same stream.
    pub fingerprint: Fingerprint,
    /// What decides the samples, with the version of their order.
    pub dataset: Identity,
    /// What decides the order in which the loader takes them.
    pub sampler: Identity,
}

impl Versioned for State {
    const FORMAT: &'static str = "trainio.loader";
    const VERSION: u32 = 1;
}

/// A state as it comes back from a checkpoint.
pub(crate) enum Saved {
    Ours(State),
    /// NeMo's `{"consumed_samples": n}`.
    Count(u64),
}

impl State {
    pub(crate) fn new(consumed_samples: u64, dataset: Identity, sampler: Identity) -> Self {
        let fingerprint = fingerprint(&dataset, &sampler);
        Self { consumed_samples, fingerprint, dataset, sampler }
    }

    /// The state as plain values, with its format and version.
    pub fn to_value(&self) -> Result<Value> {
        serde_json::from_str(&self.to_json()?).map_err(|cause| Error::bad_input(cause.to_string()))
    }

    pub(crate) fn check_intact(&self) -> Result<()> {
        let (saved, found) = (self.fingerprint, fingerprint(&self.dataset, &self.sampler));
        if saved == found {
            return Ok(());
        }
        Err(Error::bad_input(format!(
            "cannot resume: the state's `fingerprint` is {saved}, but its content gives {found}"
        ))
        .with_hint("it was edited or damaged; load an earlier checkpoint"))
    }
}

impl Saved {
    pub(crate) fn read(value: &Value) -> Result<Self> {
        let is_ours =
            ["format", "fingerprint", "dataset"].iter().any(|key| value.get(key).is_some());
        if is_ours {
            let state = State::from_json(value.to_string().as_bytes());
            return state.map(Self::Ours).map_err(|error| error.at("cannot resume"));
        }
        let count = value.get("consumed_samples").and_then(Value::as_u64);
        count.map(Self::Count).ok_or_else(|| {
            let found = excerpt(&value.to_string());
            Error::bad_input(format!("cannot resume: {found} has no count of `consumed_samples`"))
                .with_hint("give what `state_dict` returned")
        })
    }
}

/// Checkpoint formats may sort keys, so their order does not count.
fn fingerprint(dataset: &Identity, sampler: &Identity) -> Fingerprint {
    let mut both = serde_json::json!([dataset, sampler]);
    both.sort_all_objects();
    Fingerprint::of_json(&both)
}
