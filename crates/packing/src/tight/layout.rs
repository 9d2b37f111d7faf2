//! Packs described by classes alone, with equal packs stored once.

/// A list of *patterns*, each with the number of packs that use it. A pattern lists the classes of
/// the samples in one pack.
#[derive(Clone, Default)]
pub(super) struct Layout {
    classes: Vec<u32>,
    patterns: Vec<Pattern>,
    num_packs: u64,
}

#[derive(Clone, Copy)]
struct Pattern {
    end: u32,
    repeats: u32,
}

impl Layout {
    pub(super) fn push(&mut self, classes: impl IntoIterator<Item = u32>, repeats: u32) {
        self.classes.extend(classes);
        self.patterns.push(Pattern { end: self.classes.len() as u32, repeats });
        self.num_packs += u64::from(repeats);
    }

    pub(super) fn append(&mut self, other: &Self) {
        for (number, pattern) in other.patterns.iter().enumerate() {
            self.push(other.pattern(number).iter().copied(), pattern.repeats);
        }
    }

    pub(super) fn num_packs(&self) -> u64 {
        self.num_packs
    }

    #[inline]
    pub(super) fn pattern(&self, number: usize) -> &[u32] {
        let start = number.checked_sub(1).map_or(0, |before| self.patterns[before].end);
        &self.classes[start as usize..self.patterns[number].end as usize]
    }

    /// The pattern index of each pack.
    pub(super) fn packs(&self) -> impl Iterator<Item = u32> {
        (0..)
            .zip(&self.patterns)
            .flat_map(|(number, pattern)| std::iter::repeat_n(number, pattern.repeats as usize))
    }
}
