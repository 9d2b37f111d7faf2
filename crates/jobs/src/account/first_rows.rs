//! The hashes of the rows seen so far, in 24 to 48 bytes a row.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use trainio_store::Fingerprint;

/// A table doubles as it grows. Many small ones never hold an old and a new copy of all rows.
const NUM_TABLES: usize = 256;

/// Maps 104 bits of a row's hash to a number. Arrays of `u32` need no padding.
pub(crate) struct FirstRows(Vec<HashMap<[u32; 3], [u32; 2], foldhash::fast::RandomState>>);

impl Default for FirstRows {
    fn default() -> Self {
        Self(vec![HashMap::default(); NUM_TABLES])
    }
}

impl FirstRows {
    /// The number that is stored for `hash`. If there is none, `number` is stored.
    pub(crate) fn first(&mut self, hash: Fingerprint, number: u64) -> Option<u64> {
        match self.entry(hash) {
            Entry::Occupied(first) => Some(bytemuck::cast(*first.get())),
            Entry::Vacant(vacant) => {
                vacant.insert(bytemuck::cast(number));
                None
            }
        }
    }

    /// Stores `number` for `hash`, whatever was there.
    pub(crate) fn replace(&mut self, hash: Fingerprint, number: u64) {
        self.entry(hash).insert_entry(bytemuck::cast(number));
    }

    fn entry(&mut self, hash: Fingerprint) -> Entry<'_, [u32; 3], [u32; 2]> {
        let key = [0, 32, 64].map(|shift| (hash.0 >> shift) as u32);
        self.0[(hash.0 >> 96) as usize % NUM_TABLES].entry(key)
    }
}
