//! NeMo's prompt and answer samples: tokenized piece by piece, then cut to length.

use std::borrow::Cow;

use trainio_core::display::names;
use trainio_core::{Error, Result, Sample};
use trainio_tokenizer::{Encoder, Tokenizer};

use super::options::DEFAULT_TRUNCATION_FIELD;
use super::template::{self, Piece};
use super::{DatasetOptions, Details, Side, encode, eos_id};
use crate::SampleCounts;
use crate::columns::Columns;
use crate::prompt_template::{DEFAULT_LABEL, DEFAULT_TEMPLATE};

pub(super) struct PromptFormat {
    options: DatasetOptions,
    keep_defects: bool,
    max_length: usize,
    /// The last piece is the answer.
    pieces: Vec<Piece>,
    truncation_fields: Vec<String>,
    opening: Vec<u32>,
    separator: Option<u32>,
    eos_id: Option<u32>,
}

impl PromptFormat {
    pub(super) fn new(
        tokenizer: &Tokenizer,
        options: &DatasetOptions,
        max_length: u32,
        keep_defects: bool,
    ) -> Result<Self> {
        let encoder = &mut tokenizer.encoder();
        let apart = [encode(encoder, "x")?, encode(encoder, "y")?].concat();
        let template = options.prompt_template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
        let template = template::unescape(template, keep_defects)?;
        let pieces = template::split(&template, encode(encoder, "x y")? != apart);
        let label = options.label_key.as_deref().unwrap_or(DEFAULT_LABEL);
        if pieces.last().and_then(|piece| piece.column.as_deref()) != Some(label) {
            return Err(Error::usage(format!("the prompt template must end with `{{{label}}}`"))
                .with_hint("set the label key to the template's last column"));
        }

        let special = tokenizer.special_tokens();
        let bos_id = special.bos.as_ref().or(special.cls.as_ref()).map(|token| token.id);
        let needed = |is_needed: bool, id: Option<u32>, what: &str| match id {
            Some(id) if is_needed && id < tokenizer.vocab_size() => Ok(Some(id)),
            _ if is_needed => {
                Err(Error::usage(format!("the options ask for {what}, and the tokenizer has none")))
            }
            _ => Ok(None),
        };
        let placeholder = needed(options.virtual_tokens > 0, eos_id(tokenizer), "an EOS token")?;
        let mut opening = Vec::from_iter(needed(options.add_bos, bos_id, "a BOS token")?);
        opening.extend(placeholder.into_iter().cycle().take(options.virtual_tokens.into()));
        Ok(Self {
            options: options.clone(),
            keep_defects,
            max_length: max_length as usize,
            truncation_fields: truncation_fields(options, &pieces)?,
            pieces,
            opening,
            separator: needed(options.add_sep, options.sep_id, "a separator given as `sep_id`")?,
            eos_id: needed(options.add_eos, eos_id(tokenizer), "an EOS token")?,
        })
    }

    /// The row's values that come before the label, one on each line.
    pub(super) fn prompt_values(&self, columns: &Columns) -> Result<String> {
        let before_label = self.pieces.split_last().map_or(&[][..], |(_, pieces)| pieces);
        let names = before_label.iter().filter_map(|piece| piece.column.as_deref());
        Ok(names.map(|name| columns.text(name)).collect::<Result<Vec<_>>>()?.join("\n"))
    }

    pub(super) fn encode(
        &self,
        columns: &Columns,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<Details> {
        let label =
            self.pieces.last().and_then(|piece| piece.column.as_deref()).unwrap_or_default();
        let is_unlabelled = !columns.has(label) && (self.keep_defects || self.options.is_test);
        let mut metadata = columns.row.clone();
        let mut pieces = Vec::with_capacity(self.pieces.len());
        for Piece { prefix, column } in &self.pieces {
            let value = match column {
                Some(name) if !(is_unlabelled && name == label) => columns.text(name)?,
                _ => Cow::Borrowed(""),
            };
            let text = format!("{prefix}{}", value.trim_matches(' '));
            pieces.push(encode(encoder, &text)?);
            let key = column.as_deref().unwrap_or("<template>");
            metadata.shift_remove(key);
            if self.options.output_original_text {
                metadata.insert(key.to_owned(), text.into());
            }
        }
        counts.num_missing_labels += u64::from(is_unlabelled);

        let num_tokens = |pieces: &[Vec<u32>]| pieces.iter().map(Vec::len).sum::<usize>();
        let (num_uncut, num_uncut_answer) =
            (num_tokens(&pieces), pieces.last().map_or(0, Vec::len));
        self.truncate(&mut pieces);
        let num_cut_tokens = (num_uncut - num_tokens(&pieces)) as u64;
        let answer = pieces.pop().unwrap_or_default();

        let trains_context = !self.options.answer_only_loss;
        sample.extend(&self.opening, trains_context);
        pieces.iter().for_each(|piece| sample.extend(piece, trains_context));
        sample.extend(self.separator.as_slice(), trains_context);
        let answer_start = sample.ids.len();
        sample.extend(&answer, true);
        // An EOS after a truncated answer would teach the model to stop in mid-answer.
        let lost_its_end = answer.len() < num_uncut_answer
            && (answer.is_empty() || self.options.truncation_method == Side::Right);
        if self.keep_defects || !lost_its_end {
            sample.extend(self.eos_id.as_slice(), true);
        }
        Ok(Details {
            answer: Some(answer_start..answer_start + answer.len()),
            num_cut_tokens,
            num_cut_answer_tokens: (num_uncut_answer - answer.len()) as u64,
            metadata,
        })
    }

    /// Cuts the excess evenly from the truncation fields, then any remainder from all pieces.
    fn truncate(&self, pieces: &mut [Vec<u32>]) {
        let num_reserved = self.options.tokens_to_generate as usize;
        let num_answer = pieces.last().map_or(0, Vec::len);
        let num_tokens = pieces.iter().map(Vec::len).sum::<usize>()
            + num_reserved.saturating_sub(num_answer)
            + self.opening.len()
            + usize::from(self.separator.is_some())
            + usize::from(self.eos_id.is_some());
        let excess = num_tokens.saturating_sub(self.max_length);
        let mut owed = excess;

        let num_fields = self.truncation_fields.len();
        let is_field = |piece: &Piece| {
            piece.column.as_ref().is_some_and(|name| self.truncation_fields.contains(name))
        };
        let fields = pieces.iter_mut().zip(&self.pieces).filter(|(_, piece)| is_field(piece));
        for (index, (ids, _)) in fields.take(num_fields).enumerate() {
            owed -= self.cut(ids, excess / num_fields + usize::from(index < excess % num_fields));
        }
        if owed == 0 {
            return;
        }
        match self.options.truncation_method {
            Side::Left => pieces.iter_mut().for_each(|ids| owed -= self.cut(ids, owed)),
            Side::Right => {
                owed += num_answer.min(num_reserved);
                pieces.iter_mut().rev().for_each(|ids| owed -= self.cut(ids, owed));
            }
        }
    }

    /// Cuts up to `count` tokens, and says how many it cut.
    fn cut(&self, ids: &mut Vec<u32>, count: usize) -> usize {
        let count = count.min(ids.len());
        match self.options.truncation_method {
            Side::Left => drop(ids.drain(..count)),
            Side::Right => ids.truncate(ids.len() - count),
        }
        count
    }
}

fn truncation_fields(options: &DatasetOptions, pieces: &[Piece]) -> Result<Vec<String>> {
    let columns: Vec<&String> = pieces.iter().filter_map(|piece| piece.column.as_ref()).collect();
    let mut fields: Vec<String> = options
        .truncation_field
        .iter()
        .flat_map(|list| list.split(','))
        .map(str::to_owned)
        .collect();
    if let Some(first) = fields.first_mut() {
        // `context` is NeMo's old name for `input`. The default fits only the default template.
        let is_old_name = first == "context" && columns[0] == "input";
        let is_unset = first == DEFAULT_TRUNCATION_FIELD && !columns.contains(&&*first);
        if is_old_name || is_unset {
            first.clone_from(columns[0]);
        }
    }
    match fields.iter().find(|field| !columns.contains(field)) {
        Some(field) => Err(Error::usage(format!(
            "the truncation field `{field}` is not in the prompt template, which has {}",
            names(columns)
        ))),
        None => Ok(fields),
    }
}
