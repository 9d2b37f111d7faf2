//! Which files in a model's folder belong to its tokenizer.

/// The folder of named chat templates.
pub(crate) const TEMPLATES: &str = "additional_chat_templates";

/// Whether a folder that has this file has a tokenizer.
pub(crate) fn holds_vocabulary(name: &str) -> bool {
    ["tokenizer.json", "tekken.json", "vocab.json", "vocab.txt"].contains(&name)
        || [".model", ".tiktoken", ".spm"].iter().any(|it| name.ends_with(it))
}

/// `name` is a path below the model's folder.
pub(crate) fn is_of_tokenizer(name: &str) -> bool {
    const STARTS: [&str; 6] = [
        "tokenizer",
        "merges.txt",
        "added_tokens",
        "special_tokens_map",
        "chat_template",
        TEMPLATES,
    ];
    holds_vocabulary(name) || STARTS.iter().any(|it| name.starts_with(it))
}
