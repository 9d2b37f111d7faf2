//! Plans for samples that are used several times, where no pack may hold two copies of one.
//!
//! If the most used sample has N copies, all copies are dealt into N rounds, and each round is packed
//! alone. A sample's copies go to consecutive rounds, and the next sample goes on from there. So the
//! rounds are alike, and none has a sample twice. Each round leaves one pack part-filled, and the
//! samples of those packs are then packed together.

use std::cmp::Reverse;

use trainio_core::{Progress, Result};
use trainio_shuffle::StableRandom;

use crate::{Algorithm, PackPlan, plan_packs_cancellable};

/// Like [`plan_packs_cancellable`], with sample `i` in `copies[i]` different packs. The copies of
/// all samples must number less than 2^32.
pub fn plan_packs_of_copies(
    (lengths, copies): (&[u32], &[u16]),
    pack_size: u32,
    algorithm: Algorithm,
    seed: u64,
    progress: &dyn Progress,
) -> Result<PackPlan> {
    if copies.iter().all(|&count| count == 1) {
        return plan_packs_cancellable(lengths, pack_size, algorithm, seed, progress);
    }
    let mut rounds = vec![Vec::new(); copies.iter().copied().max().unwrap_or(0).into()];
    let (mut turns, mut num_positions) = ((0..rounds.len()).cycle(), 0);
    for (sample, &count) in (0..).zip(copies) {
        turns.by_ref().take(count.into()).for_each(|round| rounds[round].push(sample));
        num_positions += u64::from(count) * u64::from(lengths[sample as usize]);
    }
    let (mut plans, mut random) = (Vec::new(), StableRandom::new(seed));
    for samples in rounds {
        let lengths: Vec<u32> = samples.iter().map(|&sample| lengths[sample as usize]).collect();
        let seed = random.word() >> 32;
        let mut plan = plan_packs_cancellable(&lengths, pack_size, algorithm, seed, progress)?;
        plan.indices.iter_mut().for_each(|index| *index = samples[*index as usize]);
        plans.push(plan);
    }
    if plans.len() == 1 {
        return Ok(plans.remove(0));
    }

    let size = |pack: &[u32]| pack.iter().map(|&sample| lengths[sample as usize]).sum::<u32>();
    let (mut packs, mut emptiest) = (Vec::new(), [Vec::new(), Vec::new()]);
    for plan in &plans {
        let mut own = Vec::from_iter(plan.packs());
        for taken in &mut emptiest {
            taken.extend(
                (0..own.len()).min_by_key(|&at| size(own[at])).map(|at| own.swap_remove(at)),
            );
        }
        packs.extend(own);
    }
    // Where a round has few packs, it pays to take its second emptiest apart too.
    let [first, second] = emptiest;
    let mut one = first_fit_apart(first.concat(), lengths, pack_size, progress)?;
    one.extend(second.iter().map(|pack| pack.to_vec()));
    let none = [first, second].concat();
    let both = first_fit_apart(none.concat(), lengths, pack_size, progress)?;
    let repacked = if both.len() < one.len() { both } else { one };
    match repacked.len() < none.len() {
        true => packs.extend(repacked.iter().map(Vec::as_slice)),
        false => packs.extend(none),
    }
    random.shuffle(&mut packs);
    let ends = packs.iter().scan(0, |end, pack| {
        *end += pack.len() as u32;
        Some(*end)
    });
    Ok(PackPlan {
        offsets: [0].into_iter().chain(ends).collect(),
        indices: packs.concat(),
        lower_bound: num_positions.div_ceil(pack_size.into()).max(plans.len() as u64),
    })
}

/// First fit, with the most repeated and then the longest samples first. Each copy of a sample goes
/// to a later pack than the one before.
fn first_fit_apart(
    mut samples: Vec<u32>,
    lengths: &[u32],
    pack_size: u32,
    progress: &dyn Progress,
) -> Result<Vec<Vec<u32>>> {
    samples.sort_unstable();
    let mut groups = Vec::from_iter(samples.chunk_by(PartialEq::eq));
    groups.sort_by_key(|copies| Reverse((copies.len(), lengths[copies[0] as usize])));
    let (mut packs, mut rooms) = (Vec::<Vec<u32>>::new(), Vec::new());
    // No pack before `first` has room for `length`.
    let (mut length, mut first) = (0, 0);
    for copies in groups {
        if length != lengths[copies[0] as usize] {
            (length, first) = (lengths[copies[0] as usize], 0);
        }
        first += rooms[first..].iter().take_while(|&&room| room < length).count();
        let mut at = first;
        for &sample in copies {
            at += rooms[at..].iter().take_while(|&&room| room < length).count();
            if at == packs.len() {
                packs.push(Vec::new());
                rooms.push(pack_size);
            }
            packs[at].push(sample);
            rooms[at] -= length;
            at += 1;
        }
        progress.advance(0)?;
    }
    Ok(packs)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use trainio_core::Silent;

    use super::*;

    proptest! {
        #[test]
        fn each_copy_is_in_a_pack_of_its_own(samples in vec((1..40u32, 0..6u16), 1..60)) {
            let (lengths, copies): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
            let plan = plan_packs_of_copies((&lengths, &copies), 64, Algorithm::Tight, 7, &Silent);
            let (plan, mut found) = (plan.unwrap(), vec![0; copies.len()]);
            for pack in plan.packs() {
                prop_assert!(pack.iter().map(|&it| lengths[it as usize]).sum::<u32>() <= 64);
                prop_assert!((1..pack.len()).all(|at| !pack[..at].contains(&pack[at])));
                pack.iter().for_each(|&it| found[it as usize] += 1);
            }
            prop_assert_eq!(found, copies);
            prop_assert!(plan.lower_bound <= plan.num_packs() as u64);
        }
    }
}
