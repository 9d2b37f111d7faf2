//! Shards: consecutive shares of one input, which separate processes encode.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, names};
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Location};

/// One of several consecutive shares of the input, written `I/N` and counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    /// Shard `index` of `count`.
    pub fn new(index: u32, count: u32) -> Result<Self> {
        if index >= count {
            return Err(Error::usage(format!("there is no shard {index} of {count}"))
                .with_hint("shards count from 0, so the last of N is N-1"));
        }
        Ok(Self { index, count })
    }

    /// Which one it is.
    pub fn index(self) -> u32 {
        self.index
    }

    /// How many there are.
    pub fn count(self) -> u32 {
        self.count
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('/').map(|(index, count)| (index.parse(), count.parse())) {
            Some((Ok(index), Ok(count))) => Self::new(index, count),
            _ => Err(Error::usage(format!("`{text}` is not a shard such as `0/8`"))),
        }
    }
}

impl From<Shard> for String {
    fn from(shard: Shard) -> Self {
        shard.to_string()
    }
}

impl TryFrom<String> for Shard {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// What makes a file one of a set of shards.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardRecord {
    /// Its position in the set.
    pub place: Shard,
    /// The hash of the sizes and of a sample of the whole input, the same in all of the set.
    pub whole_input: Fingerprint,
}

/// The error for two files that do not belong in one result.
pub(crate) fn cannot_merge(first: &Location, second: &Location, cause: &str) -> Error {
    Error::bad_input(format!("cannot merge `{first}` with `{second}`: {cause}"))
}

/// Checks that `shards`, sorted by their numbers, are all the shards of one input, each once.
pub(crate) fn check_whole_set(shards: &[(&Location, ShardRecord)], command: &str) -> Result<()> {
    let Some(&(last, set)) = shards.last() else { return Ok(()) };
    let count = set.place.count();
    for (at, &(name, shard)) in shards.iter().enumerate() {
        let mismatch = |cause: &str| {
            Err(cannot_merge(name, last, cause).with_hint("merge the shards of one job at a time"))
        };
        if shard.place.count() != count {
            return mismatch(&format!("they are shards {} and {}", shard.place, set.place));
        } else if shard.whole_input != set.whole_input {
            return mismatch("they are shards of different inputs");
        } else if at > 0 && shards[at - 1].1 == shard {
            return Err(cannot_merge(
                shards[at - 1].0,
                name,
                &format!("both are shard {}", shard.place),
            ));
        }
    }
    let num_missing = u64::from(count) - shards.len() as u64;
    if num_missing == 0 {
        return Ok(());
    }
    let is_missing =
        |index: &u32| shards.binary_search_by_key(index, |it| it.1.place.index()).is_err();
    let missing = names((0..count).filter(is_missing).take(10).map(|it| format!("{it}/{count}")));
    let more = if num_missing > 10 { " and more" } else { "" };
    Err(Error::bad_input(format!("missing {}: {missing}{more}", counted(num_missing, "shard")))
        .with_hint(format!(
            "give every shard; run `trainio {command} --shard` for those that do not exist"
        )))
}
