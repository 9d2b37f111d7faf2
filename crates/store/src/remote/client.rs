//! The client for one bucket and set of credentials, with its retries and timeouts.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{ClientOptions, CredentialProvider, ObjectStore, RetryConfig};
use trainio_core::{Error, Result};

use super::failure::{Attempt, Failure};
use super::scheme::Scheme;
use super::settings::Settings;
use super::task::random;
use super::values::{INSTANCE_ROLE, TIMEOUT, is_on};
use super::{aws, odd_keys};

/// A server that has never answered gets fewer retries, because its address is more likely wrong
/// than the server is busy.
const RETRIES_BEFORE_FIRST_ANSWER: u32 = 2;
/// An upload reports no progress, so its time limit grows by one timeout for each run of this many
/// bytes.
const BYTES_PER_TIMEOUT: f64 = 2e6;

pub(super) trait Store: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Store for T {}

pub(super) enum Transport {
    Store(Box<dyn Store>),
    Web(reqwest::Client),
}

impl Transport {
    /// Builds the client of an object store. `aws_keys` supplies S3 with keys that expire.
    pub(super) fn store(
        settings: &Settings,
        aws_keys: Option<Arc<aws::RenewingKeys>>,
    ) -> Result<Self> {
        build(settings, aws_keys).map(Self::Store).map_err(|cause| {
            let (scheme, cause) = (settings.scheme.name(), settings.scrubbed(&cause.to_string()));
            Error::usage(format!(
                "the settings for `{scheme}://{}` are wrong: {cause}",
                settings.host
            ))
        })
    }
}

pub(super) struct Client {
    pub settings: Settings,
    pub transport: Transport,
    pub has_answered: AtomicBool,
}

impl Client {
    pub(super) async fn retrying<T, F: Future<Output = Attempt<T>>>(
        &self,
        retries: u32,
        attempt: impl Fn() -> F,
    ) -> Attempt<T> {
        retrying(&self.settings, retries, Some(&self.has_answered), attempt).await
    }

    /// Waits for the answer to one request, with a timeout that grows with the `num_bytes` that it
    /// sends.
    pub(super) async fn with_timeout<T, E: Into<Failure>>(
        &self,
        num_bytes: u64,
        answer: impl Future<Output = Result<T, E>>,
    ) -> Attempt<T> {
        let limit = self.settings.timeout.mul_f64(1.0 + num_bytes as f64 / BYTES_PER_TIMEOUT);
        tokio::time::timeout(limit, answer).await.map_err(|_| Failure::Stalled)?.map_err(Into::into)
    }
}

/// Repeats `attempt` after each transient failure, with exponential backoff and jitter.
pub(super) async fn retrying<T, F: Future<Output = Attempt<T>>>(
    settings: &Settings,
    retries: u32,
    has_answered: Option<&AtomicBool>,
    attempt: impl Fn() -> F,
) -> Attempt<T> {
    let mut num_failures = 0;
    loop {
        let outcome = attempt().await;
        if let (Ok(_) | Err(Failure::Answered(..)), Some(flag)) = (&outcome, has_answered) {
            flag.store(true, Ordering::Relaxed);
        }
        let has_never_answered = outcome.as_ref().is_err_and(Failure::is_unreachable)
            && !has_answered.is_some_and(|flag| flag.load(Ordering::Relaxed));
        let retries =
            if has_never_answered { retries.min(RETRIES_BEFORE_FIRST_ANSWER) } else { retries };
        if num_failures >= retries || !outcome.as_ref().is_err_and(Failure::is_transient) {
            return outcome;
        }
        drop(outcome);
        let longest = Duration::from_millis(100 << num_failures.min(7)).min(settings.timeout);
        tokio::time::sleep(longest.mul_f64(0.5 + (random() % 512) as f64 / 1024.0)).await;
        num_failures += 1;
    }
}

/// Wraps a credential provider of object_store, and marks its errors as credential failures.
/// Otherwise a 404 from a token service would be reported as a missing object.
#[derive(Debug)]
struct MarkedProvider<T>(Arc<dyn CredentialProvider<Credential = T>>);

#[async_trait]
impl<T: Debug + Send + Sync> CredentialProvider for MarkedProvider<T> {
    type Credential = T;

    async fn get_credential(&self) -> object_store::Result<Arc<T>> {
        let marked = |error: object_store::Error| Failure::NoCredentials(Box::new(error.into()));
        Ok(self.0.get_credential().await.map_err(marked)?)
    }
}

fn build(
    settings: &Settings,
    aws_keys: Option<Arc<aws::RenewingKeys>>,
) -> object_store::Result<Box<dyn Store>> {
    // object_store's own retries and timeouts are off, so that trainio treats every kind of failure
    // alike.
    let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    let is_plain_http = settings.endpoint().is_some_and(|it| it.starts_with("http://"));
    let options = ClientOptions::new().with_timeout_disabled().with_allow_http(is_plain_http);
    let connector = odd_keys::Connector::default();
    macro_rules! configured {
        ($builder:expr) => {{
            let values = settings.values.iter().filter(|(name, _)| *name != TIMEOUT);
            let known = values.filter_map(|(name, value)| Some((name.parse().ok()?, value)));
            let builder = $builder.with_retry(retry).with_client_options(options);
            let builder = builder.with_http_connector(connector.clone());
            known.fold(builder, |builder, (name, value)| builder.with_config(name, value))
        }};
    }
    // Only a store that has been built shows which source of credentials it chose.
    macro_rules! marked {
        ($builder:expr) => {{
            let builder = $builder;
            let chosen = builder.clone().build()?.credentials().clone();
            builder.with_credentials(Arc::new(MarkedProvider(chosen)))
        }};
    }
    let bucket = &settings.host;
    Ok(match settings.scheme {
        Scheme::Google => {
            let mut builder = configured!(GoogleCloudStorageBuilder::new());
            // object_store signs writes even with `skip_signature`, and would ask the metadata
            // service for a token.
            if is_on(&settings.values, "google_skip_signature") {
                builder = builder.with_bearer_token("");
            }
            Box::new(marked!(builder.with_bucket_name(bucket)).build()?)
        }
        Scheme::Azure => {
            let builder = configured!(MicrosoftAzureBuilder::new()).with_container_name(bucket);
            Box::new(marked!(builder).build()?)
        }
        _ => {
            // Not every store that speaks S3 deletes in bulk.
            let builder = configured!(AmazonS3Builder::new().with_disable_bulk_delete(true));
            let mut builder = builder.with_bucket_name(bucket);
            if let Some((endpoint, is_virtual)) = aws::bucket_endpoint(&settings.values, bucket) {
                builder =
                    builder.with_endpoint(endpoint).with_virtual_hosted_style_request(is_virtual);
            }
            if let Some(keys) = aws_keys {
                builder = builder.with_credentials(keys);
            } else if is_on(&settings.values, INSTANCE_ROLE) {
                builder = marked!(builder);
            }
            let store = builder.build()?;
            let region =
                settings.values.get(aws::REGION).map_or(aws::DEFAULT_REGION, String::as_str);
            connector.signer.get_or_init(|| (store.credentials().clone(), region.to_owned()));
            Box::new(store)
        }
    })
}
