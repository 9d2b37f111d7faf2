//! The secrets that this process has been given, each set under an id that reveals nothing.
//!
//! A URL that is written as text holds only that id. Equal secrets have equal ids in every
//! process, so a saved path works again wherever the same credentials are given.

use std::collections::BTreeMap;
use std::iter;
use std::num::NonZeroU32;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use aws_lc_rs::pbkdf2;
use xxhash_rust::xxh3::xxh3_64;

use super::values::{CREDENTIALS_ID, HEADER, PROFILE, QUERY, Values};

/// The id is saved in files, so guessing a weak password from it must be slow.
const NUM_ROUNDS: NonZeroU32 = NonZeroU32::new(10_000).unwrap();
const NUM_BUCKETS: usize = 4096;

static SECRETS_BY_ID: Table<Values> = Table::new();
static IDS_BY_SECRETS: Table<String> = Table::new();

/// Whether an option must stay out of text and files.
pub(super) fn is_secret(name: &str, value: &str) -> bool {
    const WORDS: [&str; 7] =
        ["key", "secret", "token", "url_user", "password", "_uri", "proxy_url"];
    const HARMLESS_ENDS: [&str; 3] = ["_file", "_kms_key_id", "_key_enabled"];
    let is_named_so = WORDS.iter().any(|word| name.contains(word))
        && !HARMLESS_ENDS.iter().any(|end| name.ends_with(end));
    // Any other option can hold a secret by mistake, such as a key file's content or a URL with a
    // password.
    let looks_so = name != PROFILE && value.contains(['{', '@', '?']);
    // fsspec's `token` is a session token on S3, and is read as the name of a key file on Google.
    let is_no_key_file =
        matches!(name, "google_application_credentials" | "google_service_account")
            && !value.ends_with(".json");
    is_named_so || is_no_key_file || looks_so || name == QUERY || name.starts_with(HEADER)
}

/// `options` with the id of their secrets in place of the secrets.
pub(super) fn conceal(options: &Values) -> Values {
    let (mut secrets, mut public): (Values, Values) =
        options.clone().into_iter().partition(|(name, value)| is_secret(name, value));
    if !secrets.is_empty() {
        // An id that this process cannot resolve is stored with the secrets, so that it is not
        // lost.
        secrets.extend(public.remove_entry(CREDENTIALS_ID));
        public.insert(CREDENTIALS_ID.to_owned(), keep(secrets));
    }
    public
}

/// Undoes [`conceal`]. An id that this process does not know is left in place.
pub(super) fn reveal(options: &mut Values) {
    while let Some(secrets) = options.get(CREDENTIALS_ID).and_then(|id| SECRETS_BY_ID.get(id)) {
        options.remove(CREDENTIALS_ID);
        for (name, value) in secrets {
            options.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }
}

fn keep(secrets: Values) -> String {
    let text = serde_json::json!(secrets).to_string();
    if let Some(id) = IDS_BY_SECRETS.get(&text) {
        return id.clone();
    }
    // One round is enough for a signed query, which cannot be guessed. A column of URLs may hold
    // millions of them.
    let rounds = if secrets.keys().eq([QUERY]) { NonZeroU32::MIN } else { NUM_ROUNDS };
    let mut hash = [0; 16];
    let salt = b"trainio credentials id";
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, rounds, salt, text.as_bytes(), &mut hash);
    let id = format!("{:032x}", u128::from_be_bytes(hash));
    SECRETS_BY_ID.insert(id.clone(), secrets);
    IDS_BY_SECRETS.insert(text, id.clone());
    id
}

/// The secrets with these ids, or all of them, for [`import`] in a worker.
pub(crate) fn export(ids: Option<&[String]>) -> BTreeMap<String, Values> {
    let Some(ids) = ids else {
        return SECRETS_BY_ID.nodes().map(|it| (it.key.clone(), it.value.clone())).collect();
    };
    ids.iter().filter_map(|id| Some((id.clone(), SECRETS_BY_ID.get(id)?.clone()))).collect()
}

pub(crate) fn import(exported: BTreeMap<String, Values>) {
    for (id, secrets) in exported.into_iter().filter(|(id, _)| SECRETS_BY_ID.get(id).is_none()) {
        let text = serde_json::json!(secrets).to_string();
        SECRETS_BY_ID.insert(id.clone(), secrets);
        IDS_BY_SECRETS.insert(text, id);
    }
}

/// A map that only grows. It has no lock, which a forked child could find held for ever.
struct Table<V: 'static>([AtomicPtr<Node<V>>; NUM_BUCKETS]);

struct Node<V> {
    key: String,
    value: V,
    next: AtomicPtr<Self>,
}

impl<V: Sync> Table<V> {
    const fn new() -> Self {
        Self([const { AtomicPtr::new(ptr::null_mut()) }; NUM_BUCKETS])
    }

    fn bucket(&self, key: &str) -> &AtomicPtr<Node<V>> {
        &self.0[xxh3_64(key.as_bytes()) as usize % NUM_BUCKETS]
    }

    fn get(&self, key: &str) -> Option<&V> {
        Self::chain(self.bucket(key)).find(|node| node.key == key).map(|node| &node.value)
    }

    fn nodes(&self) -> impl Iterator<Item = &Node<V>> {
        self.0.iter().flat_map(Self::chain)
    }

    fn chain(first: &AtomicPtr<Node<V>>) -> impl Iterator<Item = &Node<V>> {
        // SAFETY: a link is null or points to a node that `insert` leaked, which is never freed,
        // and which was whole before it was stored with `Release`.
        let follow = |link: &AtomicPtr<Node<V>>| unsafe { link.load(Ordering::Acquire).as_ref() };
        iter::successors(follow(first), move |node| follow(&node.next))
    }

    fn insert(&self, key: String, value: V) {
        let bucket = self.bucket(&key);
        let node: &Node<V> = Box::leak(Box::new(Node { key, value, next: AtomicPtr::default() }));
        let mut first = bucket.load(Ordering::Acquire);
        loop {
            node.next.store(first, Ordering::Release);
            let new = ptr::from_ref(node).cast_mut();
            match bucket.compare_exchange(first, new, Ordering::AcqRel, Ordering::Acquire) {
                Ok(_) => return,
                Err(now) => first = now,
            }
        }
    }
}
