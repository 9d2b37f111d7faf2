//! What the encoders of all tasks have in common.

use trainio_chat::ChatEncoder;
use trainio_core::{Column, Result, Sample};
use trainio_rows::RawRow;
use trainio_tokenizer::Encoder;

use crate::SampleCounts;

/// The column whose bytes decide a sample's side of the validation split.
pub const SPLIT_KEY: &str = "split_key";
/// The column with the number of tokens that an encoder has cut to make a sample fit.
pub const CUT_TOKENS: &str = "num_cut_tokens";
/// The column with the number of cut tokens that were training targets.
pub const CUT_TARGETS: &str = "num_cut_targets";

/// Receives the texts of a row, in order.
pub type Texts<'a> = &'a mut dyn FnMut(&str);

/// Turns rows into samples for one task. Threads share it, and each passes its own [`Encoder`].
pub trait RowEncoder: Send + Sync {
    /// Replaces `samples` with those of `row`, and reuses their memory. A row that fails leaves
    /// `counts` unchanged. If `texts` is given, it gets each text that the samples were made from.
    fn encode(
        &self,
        row: &RawRow,
        encoder: &mut Encoder,
        samples: &mut Vec<Sample>,
        counts: &mut SampleCounts,
        texts: Option<Texts<'_>>,
    ) -> Result<()>;

    /// The encoder of chats. It fails if there is no usable chat template.
    fn chat_encoder(&self) -> Result<&ChatEncoder>;
}

/// Leaves one empty sample in `samples`, for an encoder to fill.
pub(crate) fn start_row(samples: &mut Vec<Sample>) -> &mut Sample {
    samples.resize_with(1, Sample::default);
    samples[0].clear();
    &mut samples[0]
}

/// Leaves two empty samples in `samples`, one for each side of a pair.
pub(crate) fn start_pair(samples: &mut Vec<Sample>) -> &mut [Sample; 2] {
    samples.resize_with(2, Sample::default);
    samples.iter_mut().for_each(Sample::clear);
    samples.first_chunk_mut().expect("there are two samples")
}

/// Splits the one sample in `samples` into a sample per sequence, because a chat's replies can go
/// in different packs. A sample with no sequence ends counts as one sequence.
pub(crate) fn separate_replies(samples: &mut Vec<Sample>) {
    let ends = std::mem::take(&mut samples[0].ends);
    for &start in ends.iter().rev().skip(1) {
        let first = &mut samples[0];
        let (ids, trained) = (first.ids.split_off(start), first.trained.split_off(start));
        let reply = Sample {
            ends: vec![ids.len()],
            ids,
            trained,
            columns: first.columns.clone(),
            ..*first
        };
        samples.push(reply);
    }
    samples[1..].reverse();
    let first = &mut samples[0];
    first.ends = ends;
    first.ends.clear();
    first.ends.push(first.ids.len());
}

/// Trims `text`, so that prompts which differ only in surrounding white space get the same key.
pub(crate) fn set_split_key(sample: &mut Sample, text: &str) {
    sample.set(SPLIT_KEY, Column::Bytes(text.trim().into()));
}

/// Makes the first `num_tokens` of `sample` its split key.
pub(crate) fn split_by_tokens(sample: &mut Sample, num_tokens: usize) {
    let key = sample.ids[..num_tokens].iter().flat_map(|id| id.to_le_bytes()).collect();
    sample.set(SPLIT_KEY, Column::Bytes(key));
}
