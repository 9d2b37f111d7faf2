//! How many times each row of each source is used.
//!
//! A source is first repeated whole as often as it fits, and the rest is drawn without replacement.
//! So no row is used twice before every row has been used once.

use trainio_core::display::{counted, grouped};
use trainio_core::{Error, Result};
use trainio_shuffle::keyed::{Key, Permutation};

use super::mix::{Amount, place_of};

/// The most times that a row may be used.
const MAX_EPOCHS: u64 = 10_000;
/// Shares that add up to within this of 1 are scaled to fit, so that three of 0.33 are thirds.
const SUM_TOLERANCE: f64 = 0.010_001;
/// How far a share or a total may be from what was asked for without a word.
pub(super) const TOLERANCE: f64 = 0.005;
/// After a row that does not fit, so many more are tried in its place.
const NUM_RETRIES: usize = 64;

/// The rows of one source that can be trained on.
pub(super) struct Supply<'a> {
    pub name: &'a str,
    pub amount: Amount,
    /// The trained tokens of each row.
    pub trained: &'a [u64],
}

/// Refuses shares that no data could meet, before any is read.
pub(super) fn check_shares(amounts: &[Amount], total: Option<u64>) -> Result<()> {
    let (sum, has_others) = (sum_of_shares(amounts), !amounts.iter().all(is_share));
    let hint = match has_others {
        _ if total == Some(0) => return Err(Error::usage("`--trained-tokens` must be at least 1")),
        true if sum > 1.0 - 1e-9 => "leave some of the tokens for the sources without a share",
        false if !amounts.is_empty() && (sum - 1.0).abs() > SUM_TOLERANCE => {
            "make them add up to 1"
        }
        _ => return Ok(()),
    };
    let sum = (sum * 1e6).round() / 1e6;
    Err(Error::usage(format!("the shares cannot be met: they add up to {sum}")).with_hint(hint))
}

fn is_share(amount: &Amount) -> bool {
    matches!(amount, Amount::Share(_))
}

fn sum_of_shares(amounts: &[Amount]) -> f64 {
    amounts.iter().map(|amount| if let Amount::Share(share) = amount { *share } else { 0.0 }).sum()
}

/// For each source, how many times each of its rows is used. `total` is in trained tokens.
pub(super) fn draw(sources: &[Supply], total: Option<u64>, seed: u64) -> Result<Vec<Vec<u16>>> {
    let order = |at: usize| {
        let length = sources[at].trained.len() as u64;
        let order = Permutation::new(length, Key::new(seed).with(at as u64));
        (0..length).map(move |place| order.get(place) as usize)
    };
    let (mut copies, mut num_fixed) = (vec![Vec::new(); sources.len()], 0);
    for (at, source) in sources.iter().enumerate() {
        let num_rows = match source.amount {
            Amount::Repeat(times) => (times * source.trained.len() as f64).round().max(1.0) as u64,
            Amount::Rows(num_rows) => num_rows,
            Amount::Rest | Amount::Share(_) => continue,
        };
        copies[at] = source.by_rows(num_rows, order(at))?;
        num_fixed += source.num_trained(&copies[at]);
    }

    let targets = targets(sources, num_fixed as f64, total)?;
    // What one source falls short by is left to the next, so that many small ones still add up.
    let mut owed = 0.0;
    for (at, (source, target)) in sources.iter().zip(targets).enumerate() {
        let Some(target) = target else { continue };
        let is_rest = source.amount == Amount::Rest;
        let wanted = (target + if is_rest { owed } else { 0.0 }).round() as u64;
        let most = if total.is_some() { u64::MAX } else { source.num_available() };
        copies[at] = source.by_tokens(wanted.min(most), order(at))?;
        let num_drawn = source.num_trained(&copies[at]);
        if is_rest {
            owed += target - num_drawn as f64;
        } else if num_drawn == 0 {
            return Err(Error::bad_input(format!(
                "the shares cannot be met: `{}` gets {}, which is less than one of its rows",
                source.name,
                counted(wanted, "trained token")
            ))
            .with_hint("raise its share, or raise `--trained-tokens`"));
        }
    }
    Ok(copies)
}

/// The trained tokens to take from each source that has no `repeat` or `rows`. Those have `fixed`.
fn targets(sources: &[Supply], fixed: f64, given: Option<u64>) -> Result<Vec<Option<f64>>> {
    let amounts: Vec<Amount> = sources.iter().map(|source| source.amount).collect();
    let (sum, has_only_shares) = (sum_of_shares(&amounts), amounts.iter().all(is_share));
    let share = |source: &Supply| match source.amount {
        Amount::Share(share) => Some(if has_only_shares { share / sum } else { share }),
        _ => None,
    };
    // The share of the other sources, and the tokens of those that may take any part of it.
    let left = if has_only_shares { 0.0 } else { 1.0 - sum };
    let rest = sources.iter().filter(|source| source.amount == Amount::Rest);
    let available = rest.map(Supply::num_available).sum::<u64>() as f64;

    let limits =
        sources.iter().filter_map(|it| Some((it.num_available() as f64 / share(it)?, it.name)));
    let (limit, scarcest) =
        limits.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((f64::INFINITY, ""));
    let largest = if has_only_shares { limit } else { limit.min((fixed + available) / left) };
    let total = given.map_or(largest, |total| total as f64);
    let remainder = total * left - fixed;
    let is_met = match available > 0.0 {
        true => remainder >= 1.0,
        false => remainder.abs() <= TOLERANCE * total,
    };
    if !is_met {
        let [fixed_tokens, needed] =
            [fixed, (fixed + available) / left].map(|it| it.round() as u64);
        let cause = match given {
            Some(total) => format!("which does not fit a total of {}", grouped(total)),
            None => format!("so `{scarcest}` would have to repeat to reach its share"),
        };
        return Err(Error::bad_input(format!(
            "the mix cannot be met: the sources with `repeat` or `rows` have {}, {cause}",
            counted(fixed_tokens, "trained token")
        ))
        .with_hint(format!("change their amounts, or pass `--trained-tokens {needed}`")));
    }
    let target = |source: &Supply| match source.amount {
        Amount::Rest => Some(remainder * source.num_available() as f64 / available),
        _ => share(source).map(|share| share * total),
    };
    Ok(sources.iter().map(target).collect())
}

impl Supply<'_> {
    fn num_available(&self) -> u64 {
        self.trained.iter().sum()
    }

    fn num_trained(&self, copies: &[u16]) -> u64 {
        self.trained.iter().zip(copies).map(|(tokens, &count)| tokens * u64::from(count)).sum()
    }

    fn whole_epochs(&self, wanted: u64, epoch: u64) -> Result<Vec<u16>> {
        if wanted.div_ceil(epoch.max(1)) > MAX_EPOCHS {
            let message = format!("it would be repeated more than {} times", grouped(MAX_EPOCHS));
            return Err(Error::bad_input(message)
                .at(place_of(self.name))
                .with_hint("ask for less"));
        }
        Ok(vec![(wanted / epoch.max(1)) as u16; self.trained.len()])
    }

    fn by_rows(&self, wanted: u64, order: impl Iterator<Item = usize>) -> Result<Vec<u16>> {
        let epoch = self.trained.len() as u64;
        let mut copies = self.whole_epochs(wanted, epoch)?;
        order.take((wanted % epoch.max(1)) as usize).for_each(|row| copies[row] += 1);
        Ok(copies)
    }

    fn by_tokens(&self, wanted: u64, mut order: impl Iterator<Item = usize>) -> Result<Vec<u16>> {
        let epoch = self.num_available();
        let mut copies = self.whole_epochs(wanted, epoch)?;
        let (mut missing, mut too_long) = (wanted % epoch.max(1), Vec::new());
        while missing > 0
            && too_long.len() <= NUM_RETRIES
            && let Some(row) = order.next()
        {
            match missing.checked_sub(self.trained[row]) {
                Some(rest) => (copies[row], missing) = (copies[row] + 1, rest),
                None => too_long.push(row),
            }
        }
        // One row too many may come closer than one too few.
        let shortest = too_long.into_iter().min_by_key(|&row| self.trained[row]);
        shortest.filter(|&row| self.trained[row] < 2 * missing).inspect(|&row| copies[row] += 1);
        Ok(copies)
    }
}
