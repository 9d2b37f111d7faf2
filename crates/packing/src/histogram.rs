//! Samples counted by length.
//!
//! A *class* is the index of a length among the sorted distinct lengths. For the lengths
//! `[7, 3, 7]`, class 0 is length 3 and class 1 is length 7.

use trainio_core::{Progress, Result};

/// How many samples a loop handles between two checks for cancellation.
pub(crate) const SAMPLES_PER_CHECK: usize = 1 << 16;

pub(crate) struct Histogram<'a> {
    lengths: &'a [u32],
    /// Each class's length, ascending.
    pub sizes: Vec<u32>,
    /// Each class's number of samples, never 0.
    pub counts: Vec<u32>,
    /// A lookup table from length to class. It is empty if it would be much larger than the input.
    class_by_length: Vec<u32>,
}

impl<'a> Histogram<'a> {
    pub(crate) fn new(lengths: &'a [u32], longest: u32) -> Self {
        let (mut sizes, mut counts, mut table) = (Vec::new(), Vec::new(), Vec::new());
        // A table of up to 16 MB is worth having, if there are enough samples to pay for its scan.
        if longest as usize <= lengths.len().saturating_mul(16).min(1 << 22).max(lengths.len() / 4)
        {
            table = vec![0; longest as usize + 1];
            for &length in lengths {
                table[length as usize] += 1;
            }
            for (length, entry) in table.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
                counts.push(std::mem::replace(entry, sizes.len() as u32));
                sizes.push(length as u32);
            }
        } else {
            let mut sorted = lengths.to_vec();
            sorted.sort_unstable();
            (sizes, counts) =
                sorted.chunk_by(|a, b| a == b).map(|run| (run[0], run.len() as u32)).unzip();
        }
        Self { lengths, sizes, counts, class_by_length: table }
    }

    pub(crate) fn num_samples(&self) -> usize {
        self.lengths.len()
    }

    #[inline]
    fn class_of(&self, length: u32) -> usize {
        match self.class_by_length.get(length as usize) {
            Some(&class) => class as usize,
            None => self.sizes.partition_point(|&size| size < length),
        }
    }

    /// Groups the sample indices by class. Each group starts in ascending order and is passed to
    /// `shuffle`, shortest class first.
    pub(crate) fn sample_pools(
        &self,
        mut shuffle: impl FnMut(&mut [u32]),
        progress: &dyn Progress,
    ) -> Result<SamplePools> {
        let mut ends = self.counts.clone();
        counts_to_starts(&mut ends);
        let mut samples = vec![0; self.lengths.len()];
        for (sample, &length) in self.lengths.iter().enumerate() {
            if sample % SAMPLES_PER_CHECK == 0 {
                progress.advance(0)?;
            }
            let end = &mut ends[self.class_of(length)];
            samples[*end as usize] = sample as u32;
            *end += 1;
        }
        for (&end, &count) in ends.iter().zip(&self.counts) {
            progress.advance(0)?;
            shuffle(&mut samples[(end - count) as usize..end as usize]);
        }
        Ok(SamplePools { samples, ends })
    }
}

/// Replaces each count with the sum of those before it.
pub(crate) fn counts_to_starts(counts: &mut [u32]) {
    let mut sum = 0;
    for count in counts {
        sum += std::mem::replace(count, sum);
    }
}

/// The unassigned samples of each class. They are taken from the end of each pool.
pub(crate) struct SamplePools {
    samples: Vec<u32>,
    ends: Vec<u32>,
}

impl SamplePools {
    /// Replaces each class with a sample of that class.
    pub(crate) fn assign(mut self, places: &mut [u32], progress: &dyn Progress) -> Result<()> {
        for places in places.chunks_mut(SAMPLES_PER_CHECK) {
            progress.advance(0)?;
            for place in places {
                let end = &mut self.ends[*place as usize];
                *end -= 1;
                *place = self.samples[*end as usize];
            }
        }
        Ok(())
    }
}
