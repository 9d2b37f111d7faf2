//! The environment variables that the Hub's clients share.

use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use trainio_core::{Error, Result};

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|it| ["1", "on", "yes", "true"].contains(&it.to_lowercase().as_str()))
}

/// A path with `~` and variables such as `$SCRATCH` expanded. One that is not set stays as it is.
fn path(name: &str) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let value = variable(name)?;
    Some(
        shellexpand::full_with_context_no_errors(&value, home, |it| env::var(it).ok())
            .as_ref()
            .into(),
    )
}

fn home() -> PathBuf {
    let user = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    path("HF_HOME")
        .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(user).join("huggingface"))
}

pub(super) fn cache_folder() -> PathBuf {
    let chosen = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    chosen.unwrap_or_else(|| home().join("hub"))
}

pub(super) fn endpoint() -> String {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    endpoint.trim_end_matches('/').to_owned()
}

pub(super) fn token() -> Result<Option<String>> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let cleaned = |text: String| {
        Some(text.replace(['\r', '\n'], "").trim().to_owned()).filter(|it| !it.is_empty())
    };
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    if let Some(token) = given.and_then(cleaned) {
        return Ok(Some(token));
    }
    let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    match fs::read_to_string(&file) {
        // In an `HF_HOME` that colleagues share, the file is someone else's.
        Err(cause) if matches!(cause.kind(), NotFound | PermissionDenied) => Ok(None),
        read => read.map(cleaned).map_err(|cause| Error::io("read", file.display(), cause)),
    }
}

pub(super) fn is_offline() -> bool {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| variable(name).is_some())
        .is_some_and(is_on)
}

/// How long the Hub may be silent during a request for the metadata of a model or a file.
pub(super) fn metadata_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT")
}

/// How long the server may be silent during a download.
pub(super) fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT")
}

fn seconds(name: &str) -> Duration {
    Duration::from_secs(
        variable(name).and_then(|it| it.parse().ok()).filter(|&it| it > 0).unwrap_or(10),
    )
}
