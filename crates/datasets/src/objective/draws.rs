//! The random decisions within one sample, as each order makes them.

use trainio_shuffle::{NumpyRandom, StableRandom};

/// The cumulative probabilities of spans of 1, 2, ... words.
pub(crate) struct SpanLengths {
    pub is_geometric: bool,
    /// Computed as `numpy.random.choice` computes them.
    pub numpy_sums: Vec<f64>,
    /// Integer weights, for the stable order.
    pub weight_sums: Vec<u64>,
}

// One lives on the stack for one sample; a box would only add an allocation.
#[expect(clippy::large_enum_variant, reason = "there is one at a time, on the stack")]
pub(crate) enum Draws {
    /// NumPy's stream, and ours for the draws that Megatron takes from NumPy's unseeded global one.
    Megatron(NumpyRandom, StableRandom),
    Stable(StableRandom),
}

/// What replaces a token that BERT must predict.
pub(crate) enum Disguise {
    Mask,
    Random,
    Unchanged,
}

impl Draws {
    pub(crate) fn is_megatron(&self) -> bool {
        matches!(self, Self::Megatron(..))
    }

    /// A number below `end`, which is positive.
    #[inline]
    pub(crate) fn below(&mut self, end: usize) -> usize {
        match self {
            Self::Megatron(random, _) => random.upto(end as u64 - 1) as usize,
            Self::Stable(random) => random.below(end as u64) as usize,
        }
    }

    #[inline]
    pub(crate) fn coin(&mut self) -> bool {
        match self {
            Self::Megatron(random, _) => random.unit() < 0.5,
            Self::Stable(random) => random.below(2) == 0,
        }
    }

    #[inline]
    pub(crate) fn disguise(&mut self) -> Disguise {
        match self {
            Self::Megatron(random, _) => match random.unit() < 0.8 {
                true => Disguise::Mask,
                false if random.unit() >= 0.5 => Disguise::Random,
                false => Disguise::Unchanged,
            },
            Self::Stable(random) => match random.below(10) {
                0 => Disguise::Random,
                1 => Disguise::Unchanged,
                _ => Disguise::Mask,
            },
        }
    }

    /// The item at position `place` in a shuffle of `items`. Ask for positions in order: Megatron
    /// shuffles everything at position 0, and the stable order shuffles lazily.
    #[inline]
    pub(crate) fn shuffled(&mut self, items: &mut [u32], place: usize) -> u32 {
        match self {
            Self::Megatron(random, _) if place == 0 => random.shuffle(items),
            Self::Megatron(..) => {}
            Self::Stable(random) => {
                items.swap(place, place + random.below((items.len() - place) as u64) as usize);
            }
        }
        items[place]
    }

    /// The number of words in a span.
    #[inline]
    pub(crate) fn span_words(&mut self, lengths: &SpanLengths) -> usize {
        match self {
            Self::Megatron(random, _) if lengths.is_geometric => {
                (random.geometric(0.2) as usize).clamp(1, lengths.weight_sums.len())
            }
            Self::Megatron(random, _) => {
                let unit = random.unit();
                1 + lengths.numpy_sums.partition_point(|&sum| sum <= unit)
            }
            Self::Stable(random) => {
                let weight = random.below(lengths.weight_sums[lengths.weight_sums.len() - 1]);
                1 + lengths.weight_sums.partition_point(|&sum| sum <= weight)
            }
        }
    }

    /// Switches to trainio's generator in both orders, for draws that Megatron does not seed.
    pub(crate) fn into_stable(self) -> Self {
        let (Self::Megatron(_, random) | Self::Stable(random)) = self;
        Self::Stable(random)
    }
}
