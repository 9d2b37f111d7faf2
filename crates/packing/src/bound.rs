//! Lower bounds on the number of packs. They take one pass over the histogram, and use only integer
//! arithmetic.

/// The sum of all lengths.
pub(crate) fn total_length(sizes: &[u32], counts: &[u32]) -> u64 {
    sizes.iter().zip(counts).map(|(&size, &count)| u64::from(size) * u64::from(count)).sum()
}

/// The larger of two lower bounds. For each size, both are computed for the samples of at least
/// that size.
///
/// The first bound counts samples: a pack of 100 holds at most two samples of length 34 or more, so
/// 30 of them need 15 packs. The second (Martello and Toth's L2) divides their total length by the
/// pack size, and counts a sample that leaves no room for another as a full pack.
pub(crate) fn quick_bound(sizes: &[u32], counts: &[u32], pack_size: u32) -> u64 {
    let capacity = u64::from(pack_size);
    let mut num_samples: u64 = counts.iter().copied().map(u64::from).sum();
    let mut length = total_length(sizes, counts);
    let mut bound = num_samples.min(1);
    let mut num_sharing = sizes.len();
    for (&size, &count) in sizes.iter().zip(counts) {
        let (size, count) = (u64::from(size), u64::from(count));
        if let Some(per_pack) = capacity.checked_div(size) {
            bound = bound.max(num_samples.div_ceil(per_pack));
        }
        if 2 * size > capacity {
            break;
        }
        while u64::from(sizes[num_sharing - 1]) + size > capacity {
            num_sharing -= 1;
            length += u64::from(pack_size - sizes[num_sharing]) * u64::from(counts[num_sharing]);
        }
        bound = bound.max(length.div_ceil(capacity));
        num_samples -= count;
        length -= size * count;
    }
    bound
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_argument_beats_the_total_length_somewhere() {
        assert_eq!(quick_bound(&[34], &[30], 100), 15);
        assert_eq!(quick_bound(&[30, 75], &[10, 20], 100), 23);
        assert_eq!(quick_bound(&[0], &[9], 100), 1);
    }
}
