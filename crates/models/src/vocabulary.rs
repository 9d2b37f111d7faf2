//! Tells the rows of a checkpoint's embedding that are tokens from those that are padding.

use serde_json::Value;
use trainio_core::display::grouped;
use trainio_core::{Error, Result};

use crate::megatron::stored::Stored;
use crate::positions::{RopeScaling, Scheme};
use crate::report::Remarks;
use crate::saved::Saved;
use crate::settings::{Object, given};
use crate::spec::Spec;

const EMBEDDING: &str = "embedding.word_embeddings.weight";

/// Megatron pads the vocabulary to a multiple of the product of these two.
fn padding_factors(saved: &Saved) -> [u64; 2] {
    ["make_vocab_size_divisible_by", "tensor_model_parallel_size"]
        .map(|key| saved.number(key).unwrap_or(1))
}

/// Whether cutting the embedding to `size` rows would drop real tokens. That is so if the later
/// rows are not all zeros, and Megatron's padding cannot explain their number.
pub(crate) fn would_cut_tokens(size: u64, (saved, stored): (&Saved, &Stored)) -> Result<bool> {
    const LARGEST_POWER: u32 = 13; // 128 rows for each of 64 ranks.
    let num_rows = stored.num_rows(EMBEDDING, true).unwrap_or(0);
    let [divisor, num_ranks] = padding_factors(saved);
    let is_next_multiple =
        |power: u32| size.checked_next_multiple_of(1_u64 << power) == Some(num_rows);
    // Megatron's tokenizers may add a few tokens before padding, which can add a whole extra block
    // of rows.
    let is_padded = num_rows.saturating_sub(size) <= divisor.max(128).saturating_mul(num_ranks)
        || (0..=LARGEST_POWER).any(is_next_multiple);
    Ok(size < num_rows && !is_padded && !stored.are_rows_zero(EMBEDDING, size..num_rows)?)
}

/// Sets `spec.vocab_size` to the size without padding, and returns the number of stored rows.
///
/// Megatron's configs often have only the padded size, or none. `original` is the Hugging Face
/// config that an import left beside the tokenizer. Its size is used if it is consistent with the
/// checkpoint's padded size.
pub(crate) fn resolve_vocab_size(
    spec: &mut Spec,
    (saved, stored): (&Saved, &Stored),
    (original, num_tokens): (Option<&Object>, Option<u64>),
    remarks: &mut Remarks,
) -> Result<u64> {
    let num_rows =
        stored.num_rows(EMBEDDING, true).ok_or_else(|| crate::hugging_face::missing(EMBEDDING))?;
    let stated = Some(spec.vocab_size).filter(|size| *size > 0);
    let number = |key| original.and_then(|it| given(it, key)).and_then(Value::as_u64);
    let [divisor, num_ranks] = padding_factors(saved);
    let first = match (number("vocab_size").filter(|it| (1..=num_rows).contains(it)), stated) {
        (Some(size), None) => (!would_cut_tokens(size, (saved, stored))?).then_some(size),
        (Some(size), Some(stated)) => {
            let by_import = Spec { vocab_size: size, ..spec.clone() }.padded_vocab_size();
            let by_run = size.checked_next_multiple_of(divisor.saturating_mul(num_ranks));
            (stated == size || stated == by_import || Some(stated) == by_run).then_some(size)
        }
        (None, _) => None,
    };
    if spec.positions.position_embedding_type != Scheme::LearnedAbsolute {
        // Training on shorter sequences does not shorten what the model can take.
        spec.seq_length = spec.seq_length.max(number("max_position_embeddings").unwrap_or(0));
    }
    if let Some(RopeScaling::Llama3 { factor, original_max_position_embeddings: short, .. }) =
        spec.positions.rope_scaling
        && spec.seq_length <= short
        && original.is_none()
    {
        // transformers warns unless the maximum length exceeds the length before RoPE scaling.
        spec.seq_length = (factor * short as f64) as u64;
        remarks.note(format!("the length is {}, what RoPE is scaled to", grouped(spec.seq_length)));
    }
    let size = match (first.or(stated), num_tokens) {
        (None, Some(size)) if size <= num_rows && !would_cut_tokens(size, (saved, stored))? => {
            Some(size)
        }
        (of_config, _) => of_config,
    };
    spec.vocab_size = match size {
        Some(size) if size > num_rows => {
            return Err(Error::bad_input(format!(
                "the config disagrees with the weights: it has {size} tokens, and `{EMBEDDING}` {num_rows} rows"
            ))
            .with_hint("check that the config is this model's own"));
        }
        Some(size) => size,
        None => {
            remarks.note(
                "nothing says how many embedding rows are padding, so all are kept; `--config` with \
                 the original model gives the true size",
            );
            num_rows
        }
    };
    // Tokens that were added after the import may have been trained in what was padding.
    let in_use = num_tokens.unwrap_or(0).min(num_rows);
    if in_use > spec.vocab_size && !stored.are_rows_zero(EMBEDDING, spec.vocab_size..in_use)? {
        spec.vocab_size = in_use;
    }
    if let Some(num_tokens) = num_tokens.filter(|it| *it > spec.vocab_size) {
        let (tokens, rows) = (grouped(num_tokens), grouped(spec.vocab_size));
        remarks.note(format!("the tokenizer has {tokens} tokens, and the model only {rows}"));
    }
    if num_rows > spec.vocab_size {
        let (from, to) = (grouped(num_rows), grouped(spec.vocab_size));
        remarks.note(format!("trimmed the vocabulary's padding, from {from} rows to {to}"));
    }
    Ok(num_rows)
}
