//! Counts what a batch will hold of a pack, without building the batch.

use std::ops::Range;

use trainio_core::{Result, Sample};
use trainio_token_files::packed::Pack;

use super::collate::Collator;
use crate::measure::cost_of;
use crate::{Counts, Measure};

impl Collator {
    pub(super) fn measure(&self, sample: Sample) -> Result<Measure> {
        let stored = Measure::of(&sample).counts;
        let pack = Pack::try_from(sample)?;
        let num_trained = |sample: Range<usize>| match self.masks_by_value() {
            true => {
                let inputs = &pack.ids()[sample.start..sample.end - 1];
                inputs.iter().filter(|&&id| Some(id) != self.eos_id).count() as u64
            }
            false => pack.trained()[sample].iter().map(|&it| u64::from(it)).sum(),
        };
        let num_real = |sample: Range<usize>| {
            // The inputs end with the last real token if padding follows it, or else before it.
            let num_inputs = self.num_real_inputs(&pack, sample.clone());
            let next = sample.start + num_inputs;
            let is_padding = self.is_padded
                && Some(pack.ids()[next]) == self.sample_pad_id
                && !pack.trained()[next];
            u64::from(self.style.cost((num_inputs + usize::from(!is_padding)).max(1) as u32))
        };
        let counts = Counts {
            num_trained_tokens: pack.sequences().map(num_trained).sum(),
            num_tokens: pack.sequences().map(num_real).sum(),
            ..stored
        };
        // Padding up to the pack size is a sequence of its own, which the model also runs on.
        let width = self.pack_size.filter(|_| self.options.pad_to_max_length);
        let tail = width.map(|width| width.saturating_sub(pack.cost(self.style)));
        let lengths = pack.sequence_lengths().map(|length| self.style.cost(length)).chain(tail);
        Ok(Measure { counts, cost: cost_of(lengths.map(|length| length as usize)) })
    }
}
