//! `vocab.txt`, and `vocab.json` with `merges.txt`.

use tokenizers::decoders::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, NFC};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use trainio_core::Result;

use super::{json, split_bytes_by};
use crate::config::Config;
use crate::definition::{Bpe, Definition, Model};
use crate::files::damaged;
use crate::patterns;
use crate::special::Family;
use crate::vocabulary::VocabularyBuilder;

/// BERT's pipeline. If nothing says whether to lower the case, the vocabulary's own case decides.
pub(crate) fn wordpiece(
    text: &str,
    lowercase: Option<bool>,
    config: &Config,
) -> Result<Definition> {
    let mut tokens = VocabularyBuilder::default();
    text.lines().zip(0..).for_each(|(line, id)| tokens.push(line.trim_end(), id));
    let vocabulary = tokens.finish()?;
    let unknown = config.token("unk_token").unwrap_or_else(|| "[UNK]".to_owned());
    if vocabulary.id(&unknown).is_none() {
        return Err(damaged(format!("it is not a WordPiece vocabulary: no line is `{unknown}`")));
    }
    let is_cased = || ('A'..='Z').any(|letter| vocabulary.id(&letter.to_string()).is_some());
    let lowercase = lowercase.unwrap_or_else(|| !is_cased());
    let chinese = config.flag("tokenize_chinese_chars").unwrap_or(true);
    let normalizer = BertNormalizer::new(true, chinese, config.flag("strip_accents"), lowercase);
    let model = Model::WordPiece { unknown, prefix: "##".to_owned(), max_chars: 100 };
    let mut definition = Definition::new(vocabulary, model);
    definition.normalizer = Some(normalizer.into());
    definition.pre_tokenizer = Some(BertPreTokenizer.into());
    definition.decoder = Some(WordPiece::default().into());
    Ok(definition)
}

/// GPT-2's pipeline, or that of the related family that `config` names.
pub(crate) fn bpe(vocabulary: &str, merges: &str, config: &Config) -> Result<Definition> {
    let tokens: json::Tokens = serde_json::from_str(vocabulary)
        .map_err(|cause| damaged(format!("it is not a JSON map from tokens to ids: {cause}")))?;
    let vocabulary = tokens.tokens.finish()?;
    if vocabulary.id("Ġ").is_none() {
        return Err(damaged("it is not a byte-level vocabulary: it has no token for a space"));
    }
    let pairs = merges.lines().filter(|line| !line.is_empty()).filter_map(json::halves);
    let merges = json::merges(pairs, &vocabulary, 0)?;
    // Added and reserved tokens have no merge either, but they are few.
    let num_unreachable = (vocabulary.num_distinct() as usize).saturating_sub(256 + merges.len());
    if num_unreachable > 1024.min(8 + merges.len()) {
        return Err(damaged(format!(
            "its merges are cut off or of another vocabulary: none makes \
             {num_unreachable} of its tokens"
        )));
    }
    let mut definition = Definition::new(vocabulary, Model::Bpe(Bpe { merges, ..Bpe::default() }));
    let bytes = ByteLevel::new(config.flag("add_prefix_space").unwrap_or(false), true, true);
    definition.pre_tokenizer = Some(bytes.into());
    definition.decoder = Some(bytes.into());
    if matches!(config.family, Some(Family::Qwen2 | Family::GptNeoX)) {
        definition.normalizer = Some(NFC.into());
    }
    if config.family == Some(Family::Qwen2) {
        split_bytes_by(patterns::QWEN, &mut definition)?;
    }
    Ok(definition)
}
