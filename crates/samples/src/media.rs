//! Detects images, audio and video in a row's columns, or as placeholder tags in its prompt.

use serde_json::Value;
use trainio_core::{Error, Result};

use crate::columns::{is_empty, is_one_of, snake_case};
use crate::flags::as_number;

/// Whether a column or message key holds images, audio or video, or their addresses.
pub(crate) fn holds_media(name: &str, value: &Value) -> bool {
    // These names mean media only if they hold a media file.
    const POSSIBLE: &[&str] =
        &["file_name", "wav", "picture", "photo", "photos", "media", "frames"];
    if is_one_of(name, POSSIBLE) {
        return has_media_extension(value);
    }
    if !is_media_name(name) || value.is_boolean() || as_number(value).is_some() || is_empty(value) {
        return false;
    }
    // A `speech` column can hold text, and an `image_name` can name a container image.
    let name = snake_case(name);
    let needs_file = name == "speech" || name.ends_with("_name") || name.ends_with("_names");
    !needs_file || has_media_extension(value) || value.is_object() || value[0].is_object()
}

fn has_media_extension(value: &Value) -> bool {
    const EXTENSIONS: &[&str] = &[
        "jpg", "jpeg", "png", "gif", "webp", "bmp", "tif", "tiff", "wav", "mp3", "flac", "ogg",
        "opus", "m4a", "mp4", "avi", "mov", "mkv", "webm",
    ];
    match value {
        Value::String(text) => {
            text.rsplit_once('.').is_some_and(|(_, it)| EXTENSIONS.contains(&&*it.to_lowercase()))
        }
        Value::Array(items) => items.iter().any(has_media_extension),
        Value::Object(fields) => fields.values().any(has_media_extension),
        _ => false,
    }
}

fn is_media_name(name: &str) -> bool {
    const STATES: &[&str] = &["decoded", "encoded", "raw", "input"];
    const FORMS: &[&str] = &[
        "path", "url", "file", "filepath", "filename", "name", "byte", "base64", "data", "array",
        "list",
    ];
    let name = snake_case(name);
    let words = name.split('_').map(|word| word.strip_suffix('s').unwrap_or(word));
    let mut words = words.skip_while(|word| STATES.contains(word));
    matches!(&*name, "pixel_values" | "pixel_values_videos" | "input_features")
        || matches!(words.next(), Some("image" | "img" | "video" | "audio" | "speech"))
            && words.all(|word| FORMS.contains(&word) || word.parse::<u8>().is_ok())
}

/// Refuses a prompt with a placeholder such as `<image>`, unless that medium is `ignored`.
pub(crate) fn check_tags(prompt: &str, ignored: &[String]) -> Result<()> {
    // Each check scans the whole prompt, so only the first tags are checked in a page of HTML.
    const MAX_TAGS: usize = 16;
    let starts = memchr::memchr_iter(b'<', prompt.as_bytes());
    let tags = starts.filter_map(|start| Some((start, media_tag(&prompt[start..])?)));
    for (start, (tag, medium)) in tags.take(MAX_TAGS) {
        let is_ignored = ignored.iter().any(|name| {
            is_media_name(name) && name.to_lowercase().replace("img", "image").contains(medium)
        });
        if !is_ignored && is_placeholder(&prompt[..start], tag, &prompt[start + tag.len()..]) {
            let message = format!("the prompt has the tag `{tag}`, which stands for {medium} data");
            return Err(Error::bad_row(message).with_hint(format!(
                "only text can be packed; leave out such rows with `--on-bad-row skip`, or keep \
                 the tag as text with `--ignore-columns {medium}`"
            )));
        }
    }
    Ok(())
}

/// The tag that `text` starts with, such as `<video>`, `<image 1>` or `<|image_pad|>`.
fn media_tag(text: &str) -> Option<(&str, &'static str)> {
    const MAX_TAG_BYTES: usize = 24;
    let end = text.bytes().take(MAX_TAG_BYTES).position(|byte| byte == b'>')?;
    let name = text[1..end].trim_matches('|').to_ascii_lowercase();
    let name = name.strip_prefix("start_of_").unwrap_or(&name);
    let media = [
        ("image", "image"),
        ("img", "image"),
        ("video", "video"),
        ("audio", "audio"),
        ("speech", "speech"),
        ("sound", "audio"),
        ("vision_start", "image"),
    ];
    let (rest, medium) =
        media.iter().find_map(|(it, medium)| Some((name.strip_prefix(it)?, *medium)))?;
    let rest = rest.trim_start_matches(['_', '-', ' ']);
    (matches!(rest, "" | "pad" | "placeholder" | "soft_token") || rest.parse::<u8>().is_ok())
        .then_some((&text[..=end], medium))
}

/// Tells a placeholder from HTML, from code, and from a sentence about the tag.
fn is_placeholder(before: &str, tag: &str, after: &str) -> bool {
    // A prompt that was cut from a longer text may start inside backticks.
    let is_in_code =
        before.bytes().filter(|&byte| byte == b'`').count() % 2 == 1 || is_closing_backtick(after);
    let is_mentioned = [" tag", " element"].iter().any(|word| after.starts_with(word));
    !is_in_code
        && !is_mentioned
        && match after.split_once(&tag.replacen('<', "</", 1)) {
            // Qwen-VL writes `<img>boat.jpg</img>`.
            Some((inside, _)) => inside.contains('.') && !inside.contains(['<', '\n', ' ']),
            None => !tag.eq_ignore_ascii_case("<img>") && !is_word_of_sentence(before, tag, after),
        }
}

fn is_closing_backtick(text: &str) -> bool {
    text.starts_with('`')
        && !text.starts_with("```")
        && !text.trim_start_matches('`').starts_with(char::is_alphanumeric)
}

/// Whether a plain tag sits between spaces in mid-sentence, as in `docker run <image> fails`.
fn is_word_of_sentence(before: &str, tag: &str, after: &str) -> bool {
    let (left, right) = (before.trim_end_matches(' '), after.trim_start_matches(' '));
    let ends_sentence = |it: char| it.is_whitespace() || ".:?!。：？！".contains(it);
    tag[1..tag.len() - 1].bytes().all(|byte| byte.is_ascii_alphabetic())
        && before.ends_with(' ')
        && after.starts_with(' ')
        && left.ends_with(|it| !ends_sentence(it))
        && right.starts_with(|it: char| !it.is_whitespace())
        && !(right.starts_with('<') && media_tag(right).is_some())
}
