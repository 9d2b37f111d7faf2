//! The encoder for KTO: a reply with a label becomes one sample, and a preference pair two.

use serde_json::Value;
use trainio_chat::ChatEncoder;
use trainio_core::{Error, Result, Sample, Task};
use trainio_rows::RawRow;
use trainio_tokenizer::Encoder;

use crate::columns::{Columns, is_blank, wrong_type};
use crate::encoder::start_row;
use crate::flags::as_bool;
use crate::preference::{encode_sides, is_tokenized};
use crate::sft::Content;
use crate::side_columns::rejected_column;
use crate::{RowEncoder, SampleCounts, SftEncoder, Shape, Texts, nested, tokenized};

const LABEL_COLUMNS: &[&str] = &["label", "kto_tag", "kto_label", "desirable", "is_desirable"];
/// The words for a bad reply and for a good one.
const LABEL_WORDS: [[&str; 2]; 4] =
    [["bad", "good"], ["no", "yes"], ["undesirable", "desirable"], ["rejected", "chosen"]];

pub(crate) struct FeedbackEncoder(pub SftEncoder);

impl RowEncoder for FeedbackEncoder {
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
        if self.is_pair(&columns) {
            *counts += encode_sides(&self.0, &columns, encoder, samples)?;
            samples[0].add_desirable(&[true]);
            samples[1].add_desirable(&[false]);
        } else {
            *counts += self.encode_labelled(&columns, encoder, start_row(samples))?;
        }
        self.0.visit_texts(&columns, samples, texts)
    }
}

impl FeedbackEncoder {
    fn is_pair(&self, columns: &Columns) -> bool {
        let names = &self.0.column_names;
        if names.label.is_some() || names.assistant.is_some() {
            return names.rejected.is_some();
        }
        // In a table that mixes layouts, a labelled reply has an empty cell for the rejected side.
        let is_side = |name| {
            columns.find(name).is_some_and(|side| !is_blank(side) && !side.is_boolean())
                || columns.first_filled(LABEL_COLUMNS).is_none()
        };
        is_tokenized(&self.0, columns) || rejected_column(columns, names).is_some_and(is_side)
    }

    fn encode_labelled(
        &self,
        columns: &Columns,
        encoder: &mut Encoder,
        sample: &mut Sample,
    ) -> Result<SampleCounts> {
        let (base, mut counts) = (&self.0, SampleCounts::default());
        let is_desirable = self.read_label(columns)?;
        if base.options.columns.is_empty() && columns.first_filled(&["completion_ids"]).is_some() {
            let vocab_size = base.tokenizer.vocab_size();
            let samples = std::array::from_mut(sample);
            tokenized::read_completions(
                columns,
                ["completion_ids"],
                vocab_size,
                samples,
                &mut counts,
            )?;
            base.check(Task::Feedback, Shape::Tokenized, columns, &Content::Ids)?;
            base.set_split_key(columns, &Content::Ids, sample)?;
            counts.add_row(Shape::Tokenized, columns, Default::default());
        } else {
            base.encode_columns(columns, encoder, sample, &mut counts)?;
        }
        sample.ends = vec![sample.ids.len()];
        sample.add_desirable(&[is_desirable]);
        Ok(if is_desirable { counts } else { counts.of_bad_reply() })
    }

    fn read_label(&self, columns: &Columns) -> Result<bool> {
        let null = || LABEL_COLUMNS.iter().copied().find(|name| columns.find(name).is_some());
        let named = self.0.column_names.label.as_deref();
        let Some(name) = named.or_else(|| columns.best_of(LABEL_COLUMNS)).or_else(null) else {
            let message = format!("it has no label; its columns are {}", columns.names());
            return Err(Error::bad_row(message).with_hint(
                "name the column that is true for a good reply, as in `--columns label=liked`",
            ));
        };
        let value = columns.require(name)?;
        let label = as_label(value).ok_or_else(|| {
            wrong_type(name, "true or false", value)
                .with_hint("a good reply has true or 1, and a bad one has false or 0")
        })?;
        let disagrees = |other: &&&str| columns.find(other).and_then(as_label) == Some(!label);
        match LABEL_COLUMNS.iter().find(disagrees).filter(|_| named.is_none()) {
            Some(other) => Err(Error::bad_row(format!("`{name}` and `{other}` disagree"))
                .with_hint(format!("name the right one, as in `--columns label={other}`"))),
            None => Ok(label),
        }
    }
}

fn as_label(value: &Value) -> Option<bool> {
    if let Some(label) = as_bool(value) {
        return Some(label);
    }
    let text = value.as_str()?.trim();
    let position = |words: &[&str; 2]| words.iter().position(|it| it.eq_ignore_ascii_case(text));
    LABEL_WORDS.iter().find_map(position).map(|at| at == 1)
}
