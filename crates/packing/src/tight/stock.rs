//! The samples that are not yet in a pack.

use trainio_shuffle::StableRandom;

use crate::bound::total_length;

/// The number of unpacked samples in each class. It supports search by size, and random draws
/// weighted by count.
#[derive(Clone)]
pub(super) struct Stock<'a> {
    sizes: &'a [u32],
    counts: Vec<u32>,
    /// A Fenwick tree over `counts`, indexed from 1 and padded to a power of two.
    sums: Vec<u32>,
    num_samples: u32,
    total_length: u64,
}

impl<'a> Stock<'a> {
    pub(super) fn new(sizes: &'a [u32], counts: &[u32]) -> Self {
        let mut sums = vec![0; (counts.len() + 1).next_power_of_two()];
        sums[1..=counts.len()].copy_from_slice(counts);
        for node in 1..sums.len() {
            let sum = sums[node];
            if let Some(parent) = sums.get_mut(node + (1 << node.trailing_zeros())) {
                *parent += sum;
            }
        }
        let (num_samples, total_length) = (counts.iter().sum(), total_length(sizes, counts));
        Self { sizes, counts: counts.to_vec(), sums, num_samples, total_length }
    }

    pub(super) fn sizes(&self) -> &'a [u32] {
        self.sizes
    }

    pub(super) fn counts(&self) -> &[u32] {
        &self.counts
    }

    pub(super) fn size(&self, class: u32) -> u32 {
        self.sizes[class as usize]
    }

    pub(super) fn count(&self, class: u32) -> u32 {
        self.counts[class as usize]
    }

    pub(super) fn num_samples(&self) -> u32 {
        self.num_samples
    }

    pub(super) fn mean_size(&self) -> u32 {
        (self.total_length / u64::from(self.num_samples.max(1))) as u32
    }

    pub(super) fn take(&mut self, class: u32, amount: u32) {
        self.counts[class as usize] -= amount;
        self.num_samples -= amount;
        self.total_length -= u64::from(self.size(class)) * u64::from(amount);
        let mut node = class as usize + 1;
        while let Some(sum) = self.sums.get_mut(node) {
            *sum -= amount;
            node += 1 << node.trailing_zeros();
        }
    }

    /// Takes more copies of a pattern that the caller has already taken once, until there are
    /// `wanted` copies or a class runs out. Returns the total number of copies.
    pub(super) fn repeat(&mut self, pattern: &[u32], wanted: u32) -> u32 {
        if wanted == 1 {
            return 1;
        }
        let mut sorted = pattern.to_vec();
        sorted.sort_unstable();
        let runs = sorted.chunk_by(|a, b| a == b).map(|run| (run[0], run.len() as u32));
        let possible = runs.clone().map(|(class, copies)| self.count(class) / copies);
        let more = possible.fold(wanted - 1, u32::min);
        for (class, copies) in runs {
            self.take(class, copies * more);
        }
        more + 1
    }

    pub(super) fn shortest(&self) -> Option<u32> {
        (self.num_samples > 0).then(|| self.class_at(0))
    }

    /// The class of the longest sample that fits in `room`.
    pub(super) fn longest_within(&self, room: u32) -> Option<u32> {
        let end = self.sizes.partition_point(|&size| size <= room);
        if self.counts[end.checked_sub(1)?] > 0 {
            return Some(end as u32 - 1);
        }
        Some(self.class_at(self.num_before(end).checked_sub(1)?))
    }

    /// As [`Self::longest_within`], but ignores one sample of `class`, so that a sample is not
    /// paired with itself.
    pub(super) fn partner(&self, class: u32, room: u32) -> Option<u32> {
        match self.longest_within(room)? {
            same if same == class && self.count(class) == 1 => {
                self.longest_within(self.size(class) - 1)
            }
            other => Some(other),
        }
    }

    /// The class of a random one of the samples that fit in `room`.
    pub(super) fn draw_within(&self, room: u32, random: &mut StableRandom) -> Option<u32> {
        let num_fitting = match self.sizes.last() {
            Some(&longest) if longest <= room => self.num_samples,
            _ => self.num_before(self.sizes.partition_point(|&size| size <= room)),
        };
        (num_fitting > 0).then(|| self.class_at(random.below(num_fitting.into()) as u32))
    }

    /// The number of samples in the classes before `end`.
    fn num_before(&self, mut end: usize) -> u32 {
        let mut sum = 0;
        while end > 0 {
            sum += self.sums[end];
            end &= end - 1;
        }
        sum
    }

    /// The class of the sample that has `rank` others before it, shortest first.
    fn class_at(&self, mut rank: u32) -> u32 {
        let (mut class, mut step) = (0, self.sums.len() / 2);
        while step > 0 {
            let sum = self.sums[class + step];
            (class, rank) = std::hint::select_unpredictable(
                sum <= rank,
                (class + step, rank.wrapping_sub(sum)),
                (class, rank),
            );
            step /= 2;
        }
        class as u32
    }
}
