//! Cached clients, one for each bucket and set of credentials, with their retries and timeouts.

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

use super::address::Scheme;
use super::failure::{Attempt, Failure};
use super::options::{INSTANCE_ROLE, TIMEOUT};
use super::process::{Process, lock, random};
use super::settings::{Settings, is_on};
use super::{aws, odd_keys, web};

/// A column of URLs may name millions of hosts.
const MAX_CLIENTS: usize = 256;
/// A server that has never answered is more likely misnamed than busy.
const RETRIES_FOR_STRANGERS: u32 = 2;
/// An upload shows no progress, so it gets one more timeout for each of these.
const BYTES_PER_TIMEOUT: f64 = 2e6;

pub(super) trait Store: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Store for T {}

pub(super) enum Transport {
    Store(Box<dyn Store>),
    Web(reqwest::Client),
}

pub(super) struct Client {
    pub settings: Settings,
    pub transport: Transport,
    pub has_answered: AtomicBool,
}

impl Client {
    pub fn of(process: &'static Process, settings: Settings) -> Result<Arc<Self>> {
        let mut clients = lock(&process.clients);
        if let Some(client) = clients.get(&settings) {
            return Ok(client.clone());
        }
        let transport = match settings.scheme.is_web() {
            true => Transport::Web(process.web.get_or_init(web::client).clone()?),
            false => Transport::Store(build(process, &settings).map_err(|cause| {
                let (scheme, cause) =
                    (settings.scheme.name(), settings.scrubbed(&cause.to_string()));
                Error::usage(format!(
                    "the settings for `{scheme}://{}` are wrong: {cause}",
                    settings.host
                ))
            })?),
        };
        if clients.len() == MAX_CLIENTS {
            clients.clear();
        }
        let client = Self { settings: settings.clone(), transport, has_answered: false.into() };
        Ok(clients.entry(settings).or_insert(client.into()).clone())
    }

    pub async fn retrying<T, F: Future<Output = Attempt<T>>>(
        &self,
        retries: u32,
        attempt: impl Fn() -> F,
    ) -> Attempt<T> {
        retrying(&self.settings, retries, Some(&self.has_answered), attempt).await
    }

    /// Waits for one answer, to a request that sends `num_bytes`.
    pub async fn in_time<T, E: Into<Failure>>(
        &self,
        num_bytes: u64,
        answer: impl Future<Output = Result<T, E>>,
    ) -> Attempt<T> {
        let limit = self.settings.timeout.mul_f64(1.0 + num_bytes as f64 / BYTES_PER_TIMEOUT);
        tokio::time::timeout(limit, answer).await.map_err(|_| Failure::Stalled)?.map_err(Into::into)
    }
}

/// Repeats `attempt` after each transient failure, with pauses that grow.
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
        let is_stranger = outcome.as_ref().is_err_and(Failure::is_unreachable)
            && !has_answered.is_some_and(|flag| flag.load(Ordering::Relaxed));
        let retries = if is_stranger { retries.min(RETRIES_FOR_STRANGERS) } else { retries };
        if num_failures >= retries || !outcome.as_ref().is_err_and(Failure::is_passing) {
            return outcome;
        }
        drop(outcome);
        let longest = Duration::from_millis(100 << num_failures.min(7)).min(settings.timeout);
        tokio::time::sleep(longest.mul_f64(0.5 + (random() % 512) as f64 / 1024.0)).await;
        num_failures += 1;
    }
}

/// Marks the failures of one of object_store's sources of credentials as such. Otherwise a 404 from
/// a token service would read like the store's own, and make an object missing.
#[derive(Debug)]
struct Marked<T>(Arc<dyn CredentialProvider<Credential = T>>);

#[async_trait]
impl<T: Debug + Send + Sync> CredentialProvider for Marked<T> {
    type Credential = T;

    async fn get_credential(&self) -> object_store::Result<Arc<T>> {
        let marked = |error: object_store::Error| Failure::NoCredentials(Box::new(error.into()));
        Ok(self.0.get_credential().await.map_err(marked)?)
    }
}

fn build(process: &'static Process, settings: &Settings) -> object_store::Result<Box<dyn Store>> {
    // Retries and timeouts are ours, so that every kind of failure gets the same treatment.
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
            builder.with_credentials(Arc::new(Marked(chosen)))
        }};
    }
    let bucket = &settings.host;
    Ok(match settings.scheme {
        Scheme::Google => {
            let mut builder = configured!(GoogleCloudStorageBuilder::new());
            // object_store signs writes even so, and would ask the metadata service for a token.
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
            if let Some(plan) = &settings.plan {
                builder = builder.with_credentials(aws::Renewing::of(process, plan));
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
