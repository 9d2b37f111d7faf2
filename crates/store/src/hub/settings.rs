//! The environment variables that the Hub's clients share.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|it| ["1", "on", "yes", "true"].contains(&it.to_lowercase().as_str()))
}

fn path(name: &str) -> Option<PathBuf> {
    let value = variable(name)?;
    let in_home = value.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest)));
    Some(in_home.unwrap_or_else(|| value.into()))
}

fn home() -> PathBuf {
    let user = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    path("HF_HOME")
        .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(user).join("huggingface"))
}

pub fn cache_folder() -> PathBuf {
    let chosen = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    chosen.unwrap_or_else(|| home().join("hub"))
}

pub fn endpoint() -> String {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    endpoint.trim_end_matches('/').to_owned()
}

pub fn token() -> Option<String> {
    let stored =
        || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token")));
    let token = variable("HF_TOKEN").or_else(|| stored().ok())?;
    let is_wanted = !token.trim().is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
    is_wanted.then(|| token.trim().to_owned())
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

/// The longest silence while asking about a model or a file.
pub fn question_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT")
}

/// The longest silence during a download.
pub fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT")
}

fn seconds(name: &str) -> Duration {
    Duration::from_secs(variable(name).and_then(|text| text.parse().ok()).unwrap_or(10))
}
