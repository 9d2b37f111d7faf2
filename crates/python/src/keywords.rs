//! Spells the options in a message as Python's keywords.
//!
//! The library names an option by its flag, in backticks. So `--overflow drop` becomes
//! `overflow="drop"`, and `--overwrite` becomes `overwrite=True`. Anything else stays as it is.
//! A file that is named like one of our flags is respelled too, since a message is only text.

use std::collections::HashMap;
use std::sync::LazyLock;

/// For each flag, whether it takes a value.
static FLAGS: LazyLock<HashMap<String, bool>> =
    LazyLock::new(|| trainio_cli::flags().into_iter().collect());

/// `text` with keywords in place of flags.
pub(crate) fn with_keywords(text: &str) -> String {
    let mut pieces = text.split("`--");
    let mut spelled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.split_once('`').and_then(|(flags, rest)| Some((keywords(flags)?, rest))) {
            Some((keywords, rest)) => spelled.extend(["`", &keywords, "`", rest]),
            None => spelled.extend(["`--", piece]),
        }
    }
    spelled
}

/// The keywords for text such as `pad-multiple 8 --format hf`, if all of its flags are ours.
fn keywords(flags: &str) -> Option<String> {
    let words = shlex::split(&format!("--{flags}"))?;
    let keyword = |words: &[String]| {
        let (name, values) = (words[0].strip_prefix("--")?, &words[1..]);
        let keyword = name.replace('-', "_");
        Some(match (*FLAGS.get(name)?, values) {
            (false, _) => format!("{keyword}=True"),
            (true, []) => keyword,
            (true, [value]) => format!("{keyword}={}", literal(name, value)),
            (true, values) => {
                format!("{keyword}=[{}]", Vec::from_iter(values.iter().map(quoted)).join(", "))
            }
        })
    };
    let flags = words.chunk_by(|_, next| !next.starts_with("--"));
    Some(flags.map(keyword).collect::<Option<Vec<_>>>()?.join(", "))
}

/// A flag's value as a Python expression.
fn literal(flag: &str, value: &str) -> String {
    match flag {
        "template-kwargs" | "dataset-kwargs" => {
            value.replace("true", "True").replace("false", "False")
        }
        "columns" => {
            let pairs = value.split(',').filter_map(|pair| pair.split_once('='));
            let pairs = pairs.map(|(part, name)| format!("{}: {}", quoted(part), quoted(name)));
            format!("{{{}}}", Vec::from_iter(pairs).join(", "))
        }
        _ if flag != "ignore-columns" && value.parse::<u64>().is_ok() => value.to_owned(),
        _ => quoted(value),
    }
}

fn quoted(text: impl AsRef<str>) -> String {
    serde_json::json!(text.as_ref()).to_string()
}
