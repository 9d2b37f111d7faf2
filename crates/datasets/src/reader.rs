//! The stored tokens of a batch, read one sample at a time.

use trainio_core::{Error, Result, cpu};
use trainio_shuffle::NumpyRandom;

use crate::objective::{Draws, Reader, Text};
use crate::recipe::Recipe;
use crate::source::{Located, Source};
use crate::stable::Purpose;
use crate::{Dataset, Order};

/// So many samples are found before the first is read, so that their waits for memory overlap.
const NUM_AHEAD: usize = 4;

pub struct BatchReader<'a> {
    dataset: &'a Dataset,
    samples: &'a [Option<u64>],
    /// Each sample's source, and its number there.
    places: &'a [(usize, u64)],
    ahead: [Located; NUM_AHEAD],
    num_read: usize,
}

impl<'a> BatchReader<'a> {
    /// Fetches any remote tokens side by side, so that the batch waits for one round trip.
    pub fn new(
        dataset: &'a Dataset,
        samples: &'a [Option<u64>],
        places: &'a [(usize, u64)],
    ) -> Result<Self> {
        let (mut reads, mut located) = (Vec::new(), Located::default());
        for &(number, sample) in places {
            let source = &dataset.sources[number];
            if source.corpus.is_remote() {
                source.locate(sample, &mut located)?;
                reads.extend(located.runs.iter().filter_map(|run| source.corpus.remote_bytes(run)));
            }
        }
        trainio_store::Source::prefetch(reads)?;
        Ok(Self { dataset, samples, places, ahead: Default::default(), num_read: 0 })
    }

    fn look_ahead(&mut self) -> Result<()> {
        for (&(number, sample), located) in self.places[self.num_read..].iter().zip(&mut self.ahead)
        {
            let source = &self.dataset.sources[number];
            source.locate(sample, located)?;
            located.runs.iter().for_each(|run| source.corpus.warm(run));
        }
        Ok(())
    }

    /// Checks that every id is one that the tokenizer, or any tokenizer, could have made.
    fn check_ids(&self, source: &Source, text: &Text) -> Result<()> {
        let largest =
            self.dataset.recipe.vocab_size.map_or(u32::MAX.into(), |size| i64::from(size) - 1);
        // A sign bit survives an OR, which is quick in SIMD where a 64-bit comparison is not.
        let signs = |id: i64| id | largest.wrapping_sub(id);
        if cpu::vectorized(|| text.ids.iter().fold(0, |bits, &id| bits | signs(id))) >= 0 {
            return Ok(());
        }
        let id = text.ids.iter().copied().find(|&id| signs(id) < 0).unwrap_or_default();
        let message =
            format!("`{}` holds the id {id}, and ids go from 0 to {largest}", source.path);
        Err(Error::bad_input(message).with_hint(
            "give the tokenizer that made the corpus; if this is it, the file is damaged",
        ))
    }
}

impl Reader for BatchReader<'_> {
    fn num_samples(&self) -> usize {
        self.samples.len()
    }

    fn read(&mut self, text: &mut Text) -> Result<()> {
        let source = &self.dataset.sources[self.places[self.num_read].0];
        text.is_filler = self.samples[self.num_read].is_none();
        if self.num_read.is_multiple_of(NUM_AHEAD) {
            self.look_ahead()?;
        }
        std::mem::swap(&mut text.located, &mut self.ahead[self.num_read % NUM_AHEAD]);
        self.num_read += 1;
        text.ids.clear();
        text.located.runs.iter().try_for_each(|run| source.corpus.read(run, &mut text.ids))?;
        self.check_ids(source, text)
    }

    fn draws(&self) -> Draws {
        let (number, sample) = self.places[self.num_read - 1];
        let Recipe { order, seed, .. } = *self.dataset.recipe;
        let ours = Purpose::Masks.under(self.dataset.sources[number].key).with(sample).random();
        match order {
            Order::Stable => Draws::Stable(ours),
            Order::Megatron => Draws::Megatron(NumpyRandom::new((seed + sample) as u32), ours),
        }
    }
}
