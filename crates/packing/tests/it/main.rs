//! What every plan promises, checked against plain implementations and exhaustive search.

use std::sync::atomic::{AtomicUsize, Ordering};

use proptest::prelude::*;
use trainio_core::{ErrorKind, Progress};
use trainio_packing::{Algorithm, PackPlan, plan_packs, plan_packs_cancellable};
use trainio_shuffle::StableRandom;

/// A plan, after checking that it is sound.
fn checked_plan(lengths: &[u32], pack_size: u32, algorithm: Algorithm, seed: u64) -> PackPlan {
    let plan = plan_packs(lengths, pack_size, algorithm, seed).unwrap();
    let mut placed: Vec<u32> = plan.packs().flatten().copied().collect();
    placed.sort_unstable();
    assert!(placed.into_iter().eq(0..lengths.len() as u32), "a sample is lost or repeated");
    for pack in plan.packs() {
        let length: u64 = pack.iter().map(|&sample| u64::from(lengths[sample as usize])).sum();
        assert!(!pack.is_empty() && length <= pack_size.into(), "a pack holds {length}");
    }
    assert!(plan.lower_bound <= plan.num_packs() as u64);
    plan
}

fn best_fit_decreasing(lengths: &[u32], pack_size: u32) -> usize {
    let mut sorted = lengths.to_vec();
    sorted.sort_unstable();
    let mut rooms: Vec<u32> = Vec::new();
    for length in sorted.into_iter().rev() {
        match rooms.iter_mut().filter(|room| **room >= length).min() {
            Some(room) => *room -= length,
            None => rooms.push(pack_size - length),
        }
    }
    rooms.len()
}

/// The fewest packs, from the best (packs, length of the last) of every subset of the samples.
fn optimum(lengths: &[u32], pack_size: u32) -> u64 {
    let mut best = vec![(1, 0u64); 1 << lengths.len()];
    for subset in 1..best.len() {
        let ending_with = |last: usize| {
            let ((num_packs, used), length) = (best[subset ^ 1 << last], u64::from(lengths[last]));
            let fits = used + length <= pack_size.into();
            if fits { (num_packs, used + length) } else { (num_packs + 1, length) }
        };
        let members = (0..lengths.len()).filter(|sample| subset >> sample & 1 == 1);
        best[subset] = members.map(ending_with).min().unwrap();
    }
    if lengths.is_empty() { 0 } else { best[best.len() - 1].0 }
}

/// A pack size of any magnitude, and lengths from some band of it.
fn cases(max_samples: usize) -> impl Strategy<Value = (Vec<u32>, u32)> {
    let sizes = prop_oneof![1..30u32, 30..600u32, 600..100_000u32, u32::MAX - 9..=u32::MAX];
    let bands =
        prop_oneof![Just((0, 100)), Just((15, 55)), Just((22, 40)), (0..=100u64, 0..=100u64)];
    (sizes, bands).prop_flat_map(move |(pack_size, (a, b))| {
        let share = |percent: u64| (u64::from(pack_size) * percent / 100) as u32;
        let lengths = share(a.min(b))..=share(a.max(b));
        (prop::collection::vec(lengths, 0..=max_samples), Just(pack_size))
    })
}

/// Lengths in a hump with a long tail, as those of chats are.
fn humped(num_samples: usize, shortest: u32, spread: u64) -> Vec<u32> {
    let mut random = StableRandom::new(1);
    let mut length = || {
        let tail = random.below(spread) * random.below(spread) / spread;
        shortest + (random.below(spread / 2) + 2 * tail) as u32
    };
    (0..num_samples).map(|_| length()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn plans_are_sound_and_repeatable((lengths, pack_size) in cases(120), seed: u32) {
        for algorithm in Algorithm::ALL {
            let plan = checked_plan(&lengths, pack_size, algorithm, seed.into());
            prop_assert_eq!(plan, plan_packs(&lengths, pack_size, algorithm, seed.into()).unwrap());
        }
    }

    #[test]
    fn no_bound_is_above_the_optimum((lengths, pack_size) in cases(14)) {
        let optimum = optimum(&lengths, pack_size);
        for algorithm in Algorithm::ALL {
            prop_assert!(checked_plan(&lengths, pack_size, algorithm, 0).lower_bound <= optimum);
        }
    }

    /// Full packs cut into pieces have a known optimum at sizes beyond exhaustive search.
    #[test]
    fn the_bound_of_cut_up_packs_is_their_number(
        pack_size in prop_oneof![12..500u32, 500..2_000_000u32],
        cuts in prop::collection::vec((0.25..0.45, 0.25..0.4), 1..60),
    ) {
        let pieces = |&(a, b): &(f64, f64)| {
            let [a, b] = [a, b].map(|share| (share * f64::from(pack_size)) as u32);
            [a, b, pack_size - a - b]
        };
        let lengths: Vec<u32> = cuts.iter().flat_map(pieces).collect();
        let plan = checked_plan(&lengths, pack_size, Algorithm::Tight, 0);
        prop_assert_eq!(plan.lower_bound, cuts.len() as u64);
    }

    #[test]
    fn tight_never_loses_to_best_fit((lengths, pack_size) in cases(200), seed: u64) {
        let plan = checked_plan(&lengths, pack_size, Algorithm::Tight, seed);
        prop_assert!(plan.num_packs() <= best_fit_decreasing(&lengths, pack_size));
    }
}

#[test]
fn tight_stays_near_its_bound_when_patterns_repeat() {
    let lengths = humped(100_000, 90, 130);
    for pack_size in [448, 512, 640, 1024, 8192, 1 << 20] {
        let plan = checked_plan(&lengths, pack_size, Algorithm::Tight, 0);
        let gap = plan.num_packs() as u64 - plan.lower_bound;
        assert!(gap <= (plan.lower_bound / 500).max(1), "{gap} packs too many at {pack_size}");
    }
}

#[test]
fn tight_stays_near_its_bound_when_nearly_every_length_differs() {
    let lengths = humped(20_000, 180_000, 260_000);
    for pack_size in [1 << 20, 1 << 24, u32::MAX] {
        let plan = checked_plan(&lengths, pack_size, Algorithm::Tight, 0);
        let gap = plan.num_packs() as u64 - plan.lower_bound;
        assert!(gap <= (plan.lower_bound / 200).max(1), "{gap} packs too many at {pack_size}");
    }
}

#[test]
fn samples_of_length_zero_are_spread_over_the_packs() {
    let plan = checked_plan(&[[8; 10], [0; 10], [0; 10]].concat(), 8, Algorithm::Tight, 0);
    assert!(plan.packs().all(|pack| pack.len() == 3));
}

#[test]
fn planning_stops_at_whichever_check_is_cancelled() {
    struct CancelAt(usize, AtomicUsize);
    impl Progress for CancelAt {
        fn is_cancelled(&self) -> bool {
            self.1.fetch_add(1, Ordering::Relaxed) == self.0
        }
    }
    let lengths = humped(500, 20, 30);
    for algorithm in Algorithm::ALL {
        let run = |progress| plan_packs_cancellable(&lengths, 128, algorithm, 0, progress);
        let never = CancelAt(usize::MAX, 0.into());
        run(&never).unwrap();
        let num_checks = never.1.load(Ordering::Relaxed);
        assert!(num_checks > 2);
        for check in (0..num_checks).step_by(7) {
            let cancel = CancelAt(check, 0.into());
            let stopped = plan_packs_cancellable(&lengths, 128, algorithm, 0, &cancel);
            assert_eq!(stopped.unwrap_err().kind(), ErrorKind::Cancelled);
        }
    }
}

#[test]
fn a_pack_size_of_zero_is_wrong_usage() {
    assert_eq!(plan_packs(&[0], 0, Algorithm::Tight, 0).unwrap_err().kind(), ErrorKind::Usage);
}

/// A change here changes users' files. The small pack size goes through the linear program.
#[test]
fn plans_are_the_same_on_every_platform() {
    let lengths = humped(3000, 90, 130);
    let digests = [512, 2048].map(|pack_size| {
        let plan = checked_plan(&lengths, pack_size, Algorithm::Tight, 7);
        let mix = |digest: u32, &number: &u32| digest.wrapping_mul(31).wrapping_add(number);
        plan.indices.iter().chain(&plan.offsets).fold(0, mix)
    });
    assert_eq!(digests, [981897623, 1158241372]);
}
