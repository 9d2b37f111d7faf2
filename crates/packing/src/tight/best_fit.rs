//! Best-fit decreasing, on whole groups of equal packs at a time.

use std::collections::BTreeMap;
use std::iter;

use trainio_core::{Progress, Result};

use super::layout::Layout;

/// A node in the linked list of a pack's samples, newest first. Packs that start with the same
/// samples share their earlier nodes.
struct Link {
    previous: Option<u32>,
    class: u32,
    copies: u32,
}

/// Puts each sample, longest first, in the fullest pack that has room for it. No size may be 0.
pub(super) fn best_fit(
    sizes: &[u32],
    counts: &[u32],
    pack_size: u32,
    progress: &dyn Progress,
) -> Result<Layout> {
    let mut links: Vec<Link> = Vec::new();
    // Maps (free space, last link) to the number of such packs. It starts with an unlimited supply
    // of empty packs.
    let mut groups = BTreeMap::from([((pack_size, None), u32::MAX)]);
    for (class, (&size, &count)) in sizes.iter().zip(counts).enumerate().rev() {
        progress.advance(0)?;
        let mut num_left = count;
        while num_left > 0
            && let Some((&(room, previous), available)) = groups.range_mut((size, None)..).next()
        {
            // The best pack stays the best until it has no room for another of this size.
            let copies = (room / size).min(num_left);
            let num_packs = (num_left / copies).min(*available);
            num_left -= num_packs * copies;
            *available -= num_packs;
            if *available == 0 {
                groups.remove(&(room, previous));
            }
            groups.insert((room - copies * size, Some(links.len() as u32)), num_packs);
            links.push(Link { previous, class: class as u32, copies });
        }
    }
    groups.remove(&(pack_size, None));
    let mut layout = Layout::default();
    let follow = |link: Option<u32>| link.map(|number| &links[number as usize]);
    for ((_, last), num_packs) in groups {
        let chain = iter::successors(follow(last), |link| follow(link.previous));
        layout.push(
            chain.flat_map(|link| iter::repeat_n(link.class, link.copies as usize)),
            num_packs,
        );
    }
    Ok(layout)
}
