//! Resolves settings and credentials for a worker that lacks this process's environment.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use trainio_core::Result;

use super::client::retrying;
use super::process::{Process, wait};
use super::scheme::Scheme;
use super::settings::Settings;
use super::values::{IS_COMPLETE, Values};
use super::{Address, StorageOptions};
use crate::Location;

impl StorageOptions {
    /// These options with what this process finds in its environment and profiles, as JSON for a
    /// process that has neither. It holds the secrets.
    pub fn to_portable_json(&self) -> Value {
        let resolved = |scheme: Scheme| {
            let address = Address::new(scheme, String::new(), self.of(scheme));
            // If no keys can be fetched now, the worker still gets the endpoint and the profile.
            let values = address.portable().map(|it| it.options);
            let values = values.or_else(|_| address.settings().map(|it| it.values));
            (scheme.name().to_owned(), json!(values.unwrap_or(address.options)))
        };
        Scheme::ALL.into_iter().map(resolved).collect::<Map<_, _>>().into()
    }
}

impl Address {
    /// This address with all that the environment and the profile add to it.
    pub(crate) fn portable(&self) -> Result<Self> {
        let settings = self.settings()?;
        let mut values = settings.values.clone();
        if self.scheme.is_web() {
            values.extend(self.usable_options()?.into_owned());
        } else {
            let bucket = Location::from(PathBuf::from(self.shown(Path::new(""))));
            lend_aws_keys(&settings, &mut values, &bucket)?;
            values.insert(IS_COMPLETE.to_owned(), "true".to_owned());
        }
        Ok(Self::new(self.scheme, self.host.clone(), values))
    }
}

/// Fetches temporary keys now and puts them in `values`, because a worker may have no access to
/// their source, such as an SSO session.
fn lend_aws_keys(settings: &Settings, values: &mut Values, bucket: &Location) -> Result<()> {
    let Some(chain) = settings.chain.as_ref().filter(|chain| chain.lent.is_none()) else {
        return Ok(());
    };
    let renewing = Process::current()?.aws_keys(chain);
    let keys = wait(async {
        let keys = retrying(settings, settings.retries, None, || renewing.keys());
        keys.await.map_err(|failure| failure.explain("reach", bucket, settings))
    })?;
    chain.lend(keys, values);
    Ok(())
}
