//! Takes the place of `remote` in a build without that feature.
//!
//! [`Address::parse`] refuses every URL, so no [`Location`] is remote, and the types that describe
//! an object have no values.

use std::convert::Infallible;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use trainio_core::display::redacted;
use trainio_core::{Error, Result};

use crate::entry::Kind;
use crate::{Entry, Location, OpenFile, Staged, Waiting};

fn refusal<T>() -> Result<T> {
    Err(Error::unsupported("this build of trainio reads and writes only local files, not URLs")
        .with_hint("build it with the Cargo feature `remote`, or install it with pip"))
}

/// Defines functions that need a remote location, and so are never reached.
macro_rules! refusing {
    ($(fn $name:ident($($parameter:ty),*) -> $output:ty;)*) => {
        $(pub(crate) fn $name($(_: $parameter),*) -> Result<$output> { refusal() })*
    };
}

refusing! {
    fn begin_upload(&mut Staged, &mut Waiting<'_>) -> ();
    fn delete_all(&[&Location]) -> ();
    fn files_below(&Location) -> Vec<Entry>;
    fn kind(&Location) -> Option<Kind>;
    fn listing(&Location, &str, impl Fn(&str) -> bool) -> (Vec<Entry>, bool);
    fn open(&Location) -> Object;
    fn publish(Vec<Staged>, Vec<Staged>) -> ();
    fn read(&Location) -> Vec<u8>;
    fn spool(&Location) -> Location;
    fn spool_folder() -> Location;
}

/// Defines methods of a type that has no values.
macro_rules! unreachable_methods {
    ($type:ty { $(fn $name:ident($($parameter:ty),*) -> $output:ty;)* }) => {
        impl $type {
            $(pub(crate) fn $name(&self, $(_: $parameter),*) -> $output { match self.never {} })*
        }
    };
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Address {
    never: Infallible,
}

impl Address {
    pub(crate) fn parse(name: &str) -> Result<Option<(Self, PathBuf)>> {
        let is_scheme = |it: &str| it.bytes().all(|byte| byte.is_ascii_alphanumeric());
        match redacted(name).split_once("://") {
            Some((scheme, _)) if is_scheme(scheme) => refusal(),
            _ => Ok(None),
        }
    }
}

unreachable_methods!(Address {
    fn identity() -> String;
    fn is_web() -> bool;
    fn portable() -> Result<Self>;
    fn shown(&Path) -> String;
    fn spelled(&Path) -> String;
});

pub(crate) struct Object {
    never: Infallible,
}

unreachable_methods!(Object {
    fn local_file() -> Result<File>;
    fn num_bytes() -> u64;
    fn read_into(u64, &mut [u8], Option<u64>) -> Result<()>;
    fn version() -> Option<&str>;
    fn whole() -> Option<Bytes>;
});

pub(crate) struct Upload {
    pub(crate) is_streamed: bool,
    never: Infallible,
}

unreachable_methods!(Upload {
    fn confirm() -> Result<()>;
    fn wait_for_parts(usize) -> Result<()>;
});

impl Staged {
    pub(crate) fn append_streamed(&mut self, _: &[u8]) -> Result<()> {
        refusal()
    }

    pub(crate) fn stop_streaming(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) fn copy_in_bucket(_: &Location, _: &Location, _: u64) -> Result<bool> {
    Ok(false)
}

pub(crate) fn prefetch<'a>(_: impl Iterator<Item = (&'a Object, Range<u64>)>) -> Result<()> {
    Ok(())
}

pub(crate) fn release_all() {}

pub(crate) fn with_secrets_inline(text: &str) -> String {
    text.to_owned()
}

/// `text` without the password and the query of each URL in it.
pub fn without_secrets(text: &str) -> String {
    redacted(text).into_owned()
}

/// Fetches nothing, because local files are not fetched ahead.
#[derive(Default)]
pub struct Prefetch(());

/// Has no values, because [`Prefetch::follow`] starts nothing.
pub struct Fetcher(Infallible);

#[expect(missing_docs, reason = "each does nothing")]
impl Prefetch {
    pub fn of<'a>(_: impl IntoIterator<Item = (&'a OpenFile, Range<u64>)>) -> Result<Self> {
        Ok(Self(()))
    }

    pub fn follow<F>(&mut self, _: &OpenFile, _: u64, _: impl FnOnce(Fetcher) -> F) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        Ok(())
    }

    pub fn num_bytes(&self) -> u64 {
        0
    }

    pub fn wait(&self) -> Result<()> {
        Ok(())
    }
}

impl FromIterator<Self> for Prefetch {
    fn from_iter<I: IntoIterator<Item = Self>>(_: I) -> Self {
        Self(())
    }
}

impl Fetcher {
    /// Cannot be called, because no `Fetcher` exists.
    pub async fn fetch(&self, _: Range<u64>) -> Result<Bytes> {
        match self.0 {}
    }
}
