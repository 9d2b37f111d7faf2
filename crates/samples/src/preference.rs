//! The encoder for DPO and reward models: a row becomes one sample of two sequences.

use trainio_chat::ChatEncoder;
use trainio_core::{Error, Result, Sample, Task};
use trainio_rows::RawRow;
use trainio_tokenizer::Encoder;

use crate::columns::{Columns, is_empty, wrong_type};
use crate::encoder::start_pair;
use crate::flags::as_number;
use crate::sft::Content;
use crate::sides::{PairRow, Sides};
use crate::{RowEncoder, SampleCounts, SftEncoder, Shape, Texts, nested, row_flags, tokenized};

const ID_COLUMNS: [&str; 2] = ["chosen_ids", "rejected_ids"];

pub(crate) struct PreferenceEncoder(pub SftEncoder);

impl RowEncoder for PreferenceEncoder {
    fn chat_encoder(&self) -> Result<&ChatEncoder> {
        self.0.chat_encoder()
    }

    fn encode(
        &self,
        row: &RawRow,
        encoder: &mut Encoder,
        samples: &mut Vec<Sample>,
        counts: &mut SampleCounts,
        texts: Option<Texts<'_>>,
    ) -> Result<()> {
        let ignored = &self.0.options.ignore_columns;
        let row = nested::parse_pair(row, ignored)?;
        let columns = Columns::new(&row, ignored);
        let margin = read_margin(&columns)?;
        *counts += encode_sides(&self.0, &columns, encoder, samples)?;
        self.0.visit_texts(&columns, samples, texts)?;
        let rejected = samples.swap_remove(1);
        let pair = &mut samples[0];
        pair.ids.extend(rejected.ids);
        pair.trained.extend(rejected.trained);
        pair.ends.push(pair.ids.len());
        pair.add_margins(&[margin]);
        Ok(())
    }
}

fn read_margin(columns: &Columns) -> Result<f32> {
    if columns.is_inexact("margin") {
        return Err(Error::bad_row("`margin` must be a number, and not NaN or infinite"));
    }
    let Some(value) = columns.get("margin").filter(|it| !is_empty(it)) else { return Ok(0.0) };
    let margin = as_number(value).map(|it| it as f32).filter(|it| it.is_finite());
    margin.ok_or_else(|| wrong_type("margin", "a number", value))
}

/// Whether the row is a pair that holds token ids already.
pub(crate) fn is_tokenized(base: &SftEncoder, columns: &Columns) -> bool {
    base.options.columns.is_empty() && columns.first_filled(&ID_COLUMNS).is_some()
}

/// Replaces `samples` with the chosen and the rejected side, and returns what the row counts as.
pub(crate) fn encode_sides(
    base: &SftEncoder,
    columns: &Columns,
    encoder: &mut Encoder,
    samples: &mut Vec<Sample>,
) -> Result<SampleCounts> {
    encoder.take_losses();
    let (pair, mut counts) = (start_pair(samples), SampleCounts::default());
    let (contents, shape) = if is_tokenized(base, columns) {
        let vocab_size = base.tokenizer.vocab_size();
        tokenized::read_completions(columns, ID_COLUMNS, vocab_size, pair, &mut counts)?;
        if columns.first_filled(&["prompt_ids"]).is_none() {
            score_from(pair[0].ids.len(), pair);
        }
        ([Content::Ids, Content::Ids], Shape::Tokenized)
    } else {
        let row = PairRow { columns, names: &base.column_names, rules: base.rules() };
        match row.read(&mut counts)? {
            (Sides::Chats(chats), shape) => (chats.map(Content::Chat), shape),
            (Sides::Texts(texts), shape) => (texts.map(Content::Text), shape),
        }
    };
    base.check(Task::Preference, shape, columns, &contents[0])?;
    let is_trained = row_flags::is_row_trained(columns, shape)?;
    base.set_split_key(columns, &contents[0], &mut pair[0])?;
    pair[1].columns = pair[0].columns.clone();

    let mut of_rejected = SampleCounts::default();
    let each = [("chosen", &mut counts), ("rejected", &mut of_rejected)];
    for ((content, sample), (name, counts)) in contents.iter().zip(&mut *pair).zip(each) {
        let encoded = base.encode_content(content, encoder, sample, counts);
        encoded.map_err(|error| error.at(format_args!("the {name} side")))?;
        sample.ends = vec![sample.ids.len()];
    }
    counts += of_rejected.of_second_side();
    if let Content::Text(_) = contents[0] {
        // A token may span the end of the prompt on one side only.
        let first_scored = |it: &Sample| it.trained.iter().position(|&it| it).unwrap_or(0);
        score_from(first_scored(&pair[0]).min(first_scored(&pair[1])), pair);
        counts.pairs.num_plain_texts = std::mem::take(&mut counts.num_rows_without_chat_template);
    }
    if !is_trained {
        pair.iter_mut().for_each(|sample| sample.trained.fill(false));
    }
    base.count_row(shape, columns, encoder, &mut counts);
    Ok(counts)
}

/// Scores both sides from the same token on: `start`, or an earlier one in which they differ.
fn score_from(start: usize, pair: &mut [Sample; 2]) {
    let shared = pair[0].ids.iter().zip(&pair[1].ids).take(start).take_while(|(a, b)| a == b);
    let start = shared.count();
    for sample in pair {
        sample.trained[..start].fill(false);
        sample.trained[start..].fill(true);
    }
}
