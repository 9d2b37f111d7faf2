//! Rows that hold token ids already.

use serde_json::Value;
use trainio_core::{Error, PROMPT_IDS, Result, Sample};

use crate::columns::{Columns, wrong_type};
use crate::encoder::split_by_tokens;
use crate::{SampleCounts, row_flags};

const IGNORED_LABEL: i64 = -100;
const MASK_COLUMNS: [&str; 3] = ["loss_mask", "assistant_masks", "completion_mask"];

/// Reads `input_ids`. A token is trained unless `labels`, a mask or `answer_start_idx` says no.
/// Returns the number of padding tokens that `attention_mask` removed.
pub(crate) fn read(columns: &Columns, vocab_size: u32, sample: &mut Sample) -> Result<u64> {
    if let Some(name) = columns.first_of(&["seq_lengths", "seq_start_id"]) {
        return Err(Error::bad_input(format!("the rows have `{name}`, so they are packs already"))
            .with_hint("pack the samples that they were made from"));
    }
    append_ids("input_ids", &columns.list("input_ids")?, vocab_size, sample)?;
    sample.trained.resize(sample.ids.len(), true);

    apply_labels(columns, sample)?;
    for name in MASK_COLUMNS {
        let mask = read_mask(columns, name, sample.ids.len())?.unwrap_or_default();
        sample.trained.iter_mut().zip(mask).for_each(|(is_trained, is_set)| *is_trained &= is_set);
    }
    for list in row_flags::flag_lists(columns)? {
        check_length(list.name, list.trains.len(), sample.ids.len())?;
        sample.trained.iter_mut().zip(list.trains).for_each(|(is_trained, it)| *is_trained &= it);
    }
    if let Some(value) = columns.get("answer_start_idx") {
        let start =
            value.as_u64().ok_or_else(|| wrong_type("answer_start_idx", "an index", value))?;
        sample.trained.iter_mut().take(start as usize).for_each(|is_trained| *is_trained = false);
    }

    let Some(is_real) = read_mask(columns, "attention_mask", sample.ids.len())? else {
        return Ok(0);
    };
    let tokens = sample.ids.iter().zip(&sample.trained).zip(&is_real);
    (sample.ids, sample.trained) = tokens
        .filter(|(_, is_real)| **is_real)
        .map(|((id, is_trained), _)| (*id, *is_trained))
        .unzip();
    Ok((is_real.len() - sample.ids.len()) as u64)
}

/// Fills each sample with any `prompt_ids`, and then the trained ids of its column in `names`.
pub(crate) fn read_completions<const N: usize>(
    columns: &Columns,
    names: [&str; N],
    vocab_size: u32,
    samples: &mut [Sample; N],
    counts: &mut SampleCounts,
) -> Result<()> {
    let mut read = |name: &str| -> Result<Vec<u32>> {
        let mut all = Sample::default();
        append_ids(name, &columns.list(name)?, vocab_size, &mut all)?;
        let mask = format!("{}attention_mask", name.trim_end_matches("ids"));
        let is_real = read_mask(columns, &mask, all.ids.len())?.unwrap_or_default();
        counts.num_removed_padding_tokens += is_real.iter().filter(|it| !**it).count() as u64;
        let mut is_real = is_real.into_iter();
        all.ids.retain(|_| is_real.next().unwrap_or(true));
        Ok(all.ids)
    };
    let prompt =
        columns.first_filled(&[PROMPT_IDS]).map(&mut read).transpose()?.unwrap_or_default();
    let completions = names.into_iter().map(read).collect::<Result<Vec<_>>>()?;
    // One id may be only a BOS, and a single reply that echoes its prompt may be a bad example.
    let is_repeated =
        N > 1 && prompt.len() > 1 && completions.iter().all(|ids| ids.starts_with(&prompt));
    counts.pairs.num_repeated_prompts += u64::from(is_repeated);
    for (sample, ids) in samples.iter_mut().zip(completions) {
        sample.extend(&prompt, false);
        sample.extend(&ids[if is_repeated { prompt.len() } else { 0 }..], true);
    }
    Ok(())
}

fn append_ids(name: &str, ids: &[Value], vocab_size: u32, sample: &mut Sample) -> Result<()> {
    for value in ids {
        let id = value.as_u64().ok_or_else(|| wrong_type(name, "token ids", value))?;
        if id >= u64::from(vocab_size) {
            return Err(Error::bad_row(format!(
                "token id {id} is outside the vocabulary of {vocab_size}"
            ))
            .with_hint("give the tokenizer that made these ids"));
        }
        sample.ids.push(id as u32);
    }
    Ok(())
}

/// Uses the prompt, the tokens before the first trained one, as the split key. A prompt of at most
/// one token is only a BOS, so such a row uses all its tokens.
pub(crate) fn set_split_key(sample: &mut Sample) {
    let first_trained = sample.trained.iter().position(|&is_trained| is_trained);
    split_by_tokens(sample, first_trained.filter(|&at| at > 1).unwrap_or(sample.ids.len()));
}

fn apply_labels(columns: &Columns, sample: &mut Sample) -> Result<()> {
    let Some(labels) = columns.optional_list("labels")? else { return Ok(()) };
    check_length("labels", labels.len(), sample.ids.len())?;
    for (index, (label, id)) in labels.iter().zip(&sample.ids).enumerate() {
        sample.trained[index] = label != IGNORED_LABEL;
        if label != IGNORED_LABEL && label != id {
            return Err(Error::bad_row(format!(
                "label {index} is {label}, but token {index} is {id}"
            ))
            .with_hint("labels must not be shifted: each is its own token's id, or -100"));
        }
    }
    Ok(())
}

fn read_mask(columns: &Columns, name: &str, num_tokens: usize) -> Result<Option<Vec<bool>>> {
    let Some(values) = columns.optional_list(name)? else { return Ok(None) };
    check_length(name, values.len(), num_tokens)?;
    let flag = |value: &Value| match (value.as_bool(), value.as_f64()) {
        (Some(is_set), _) => Ok(is_set),
        (_, Some(number @ (0.0 | 1.0))) => Ok(number == 1.0),
        _ => Err(wrong_type(name, "zeros and ones", value)),
    };
    values.iter().map(flag).collect::<Result<_>>().map(Some)
}

fn check_length(name: &str, found: usize, num_tokens: usize) -> Result<()> {
    if found == num_tokens {
        return Ok(());
    }
    Err(Error::bad_row(format!("`{name}` has {found} entries, but `input_ids` has {num_tokens}")))
}
