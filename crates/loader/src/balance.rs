//! Deals the samples of a step so that ranks, and the micro batches of a rank, cost about the same.
//!
//! Every rank works out the same deal from the same integers, so no rank has to ask another.
//! Ranks that only meet at the end of a step wait for the largest total. Those of a sharded model
//! also meet at every micro batch, so each rank takes its most costly micro batch first.

use std::cmp::Reverse;

use trainio_core::Result;
use trainio_datasets::{Dataset, Measure};

use crate::{Sampler, Samples};

/// How many of the cheapest hands the most costly one may swap with.
const NUM_PARTNERS: usize = 8;
/// Swapping stops after this many comparisons for each sample, or this close to the mean.
const MAX_WORK_PER_SAMPLE: usize = 256;
const CLOSE_ENOUGH: i128 = 512;

/// A sample's cost and number.
type Card = (i128, u64);

#[derive(Clone, Default)]
struct Hand {
    cost: i128,
    cards: Vec<Card>,
}

/// Whether dealing by cost can change how long any rank waits.
pub(crate) fn is_useful(dataset: &dyn Dataset, sampler: &Sampler) -> bool {
    sampler.dp_size() > 1 && !dataset.traits().has_fixed_cost
}

/// The micro batches of each rank, or `None` for a step with padding samples. The sampler has
/// spread those so that no micro batch is without a loss, and they stay where they are.
pub(crate) fn deal_step(
    sampler: &Sampler,
    samples: &[Option<u64>],
    measures: &[Measure],
) -> Option<Vec<Vec<Samples>>> {
    let card =
        |(sample, measure): (&Option<u64>, &Measure)| Some((measure.cost.into(), (*sample)?));
    let cards = samples.iter().zip(measures).map(card).collect::<Option<Vec<Card>>>()?;
    let num_micro_batches = cards.len() / sampler.round_size() as usize;
    let micro_batches = |rank: Hand| {
        let numbers = |hand: Hand| hand.cards.into_iter().map(|card| Some(card.1)).collect();
        deal(rank.cards, num_micro_batches).into_iter().map(numbers).collect()
    };
    Some(deal(cards, sampler.dp_size() as usize).into_iter().map(micro_batches).collect())
}

/// [`deal_step`] for the step after `consumed` samples, which this reads.
pub(crate) fn read_and_deal(
    dataset: &dyn Dataset,
    sampler: &mut Sampler,
    consumed: u64,
    mut on_read: impl FnMut(usize) -> Result<()>,
) -> Result<Option<Vec<Vec<Samples>>>> {
    let (samples, mut measures) = (sampler.step(consumed), Vec::new());
    for chunk in samples.chunks(crate::survey::chunk_size(dataset)) {
        measures.extend(dataset.measures(chunk)?);
        on_read(chunk.len())?;
    }
    Ok(deal_step(sampler, &samples, &measures))
}

/// Hands with equally many cards and nearly equal costs, the most costly first.
fn deal(mut cards: Vec<Card>, num_hands: usize) -> Vec<Hand> {
    cards.sort_by_key(|card| Reverse(card.0));
    let mut hands = vec![Hand::default(); num_hands];
    // In each round the cheapest hand takes the most costly card.
    for round in cards.chunks(num_hands) {
        for (hand, &card) in hands.iter_mut().rev().zip(round) {
            hand.cost += card.0;
            hand.cards.push(card);
        }
        hands.sort_by_key(|hand| Reverse(hand.cost));
    }
    let mean = hands.iter().map(|hand| hand.cost).sum::<i128>() / num_hands as i128;
    let work_per_swap = NUM_PARTNERS * (cards.len() / num_hands).pow(2) + num_hands;
    for _ in 0..MAX_WORK_PER_SAMPLE * cards.len() / work_per_swap {
        if hands[0].cost <= mean + mean / CLOSE_ENOUGH || !swap(&mut hands) {
            break;
        }
        hands.sort_by_key(|hand| Reverse(hand.cost));
    }
    hands
}

/// Makes the swap of two cards that relieves the first hand most, if there is one.
fn swap(hands: &mut [Hand]) -> bool {
    let Some((first, others)) = hands.split_first_mut() else { return false };
    let (mut best_relief, mut best) = (0, None);
    for (partner, other) in others.iter().enumerate().rev().take(NUM_PARTNERS) {
        for (given, card) in first.cards.iter().enumerate() {
            for (taken, cheaper) in other.cards.iter().enumerate() {
                let moved = card.0 - cheaper.0;
                let relief = moved.min(first.cost - other.cost - moved);
                if relief > best_relief {
                    (best_relief, best) = (relief, Some((partner, given, taken, moved)));
                }
            }
        }
    }
    let Some((partner, given, taken, moved)) = best else { return false };
    std::mem::swap(&mut first.cards[given], &mut others[partner].cards[taken]);
    first.cost -= moved;
    others[partner].cost += moved;
    true
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn costs_of(costs: &[i128], num_hands: usize) -> Vec<i128> {
        let hands = deal(costs.iter().copied().zip(0..).collect(), num_hands);
        hands.iter().map(|hand| hand.cards.iter().map(|card| card.0).sum()).collect()
    }

    #[test]
    fn a_swap_mends_what_the_rounds_leave() {
        // Round by round, the hands would come to 12 + 4 + 1 and 5 + 5 + 2.
        assert_eq!(costs_of(&[12, 5, 5, 4, 2, 1], 2), [15, 14]);
    }

    proptest! {
        #[test]
        fn every_card_is_dealt_once_into_equal_hands(
            costs in prop::collection::vec(0..1000i128, 60), num_hands in 1..7usize,
        ) {
            let cards: Vec<Card> = costs.iter().copied().zip(0..).collect();
            let hands = deal(cards.clone(), num_hands);
            prop_assert!(hands.iter().all(|hand| hand.cards.len() == 60 / num_hands));
            let mut dealt: Vec<Card> = hands.into_iter().flat_map(|hand| hand.cards).collect();
            dealt.sort_by_key(|card| card.1);
            prop_assert_eq!(dealt, cards);
            let totals = costs_of(&costs, num_hands);
            prop_assert!(totals.is_sorted_by(|a, b| a >= b));
            prop_assert!(totals[0] - totals[num_hands - 1] < 1000);
        }
    }
}
