//! A tree of dotted tensor names, flattened into rows in display order.

use serde::Serialize;
use trainio_core::display::counted;

use super::chart::percent_of;
use super::numbers::bytes;

/// More tensors than this make a page slow to open and to search.
const MAX_LEAVES: usize = 10_000;
/// A name is split into at most this many parts.
const MAX_DEPTH: usize = 12;
/// Branches start open, level by level, while no more rows than this show.
const MAX_OPEN_ROWS: usize = 60;

#[derive(Serialize)]
pub(crate) struct Tree {
    rows: Vec<Row>,
    num_omitted: usize,
}

/// A tensor.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Leaf {
    pub name: String,
    pub dtype: &'static str,
    pub shape: String,
    pub num_bytes: u64,
    pub range: String,
    pub rms: String,
    pub remark: Option<String>,
    pub flags: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    label: String,
    size: String,
    bar: f64,
    depth: usize,
    #[serde(flatten)]
    content: Content,
    /// The number of branches that end at this row.
    num_closed: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Content {
    Branch { count: String, num_flagged: usize, is_open: bool },
    Leaf(Leaf),
}

struct Entry<'a> {
    parts: Vec<&'a str>,
    leaf: &'a Leaf,
    is_shown: bool,
}

impl<'a> Entry<'a> {
    fn new(leaf: &'a Leaf) -> Self {
        Self { leaf, parts: leaf.name.splitn(MAX_DEPTH, '.').collect(), is_shown: false }
    }

    fn is_flagged(&self) -> bool {
        !self.leaf.flags.is_empty()
    }

    /// Whether both names have the same part at `level`, and neither ends there.
    fn shares_branch(&self, other: &Self, level: usize) -> bool {
        self.parts.len().min(other.parts.len()) > level + 1
            && self.parts[level] == other.parts[level]
    }
}

impl Tree {
    /// If there are too many leaves, flagged ones are kept first. Branch totals include them all.
    pub(crate) fn new(leaves: &[Leaf]) -> Self {
        let mut entries: Vec<_> = leaves.iter().map(Entry::new).collect();
        // Layer 2 comes before layer 10.
        entries.sort_by_cached_key(|entry| {
            entry.parts.iter().map(|&part| (part.parse::<u64>().ok(), part)).collect::<Vec<_>>()
        });
        let (flagged, others): (Vec<_>, Vec<_>) =
            entries.iter_mut().partition(|it| it.is_flagged());
        flagged.into_iter().chain(others).take(MAX_LEAVES).for_each(|entry| entry.is_shown = true);

        let num_omitted = leaves.len().saturating_sub(MAX_LEAVES);
        let mut tree = Self { rows: Vec::new(), num_omitted };
        tree.add(&entries, 0, 0, total_bytes(&entries));
        tree.open_first_levels();
        tree
    }

    /// Adds `entries`, whose first `num_shared` parts are written already.
    fn add(&mut self, entries: &[Entry<'_>], num_shared: usize, depth: usize, whole_bytes: u64) {
        let groups = entries.chunk_by(|a, b| a.shares_branch(b, num_shared));
        for group in groups.filter(|group| group.iter().any(|entry| entry.is_shown)) {
            let (first, num_bytes) = (&group[0], total_bytes(group));
            let row = |end: usize, content| Row {
                label: first.parts[num_shared..end].join("."),
                size: bytes(num_bytes),
                bar: percent_of(num_bytes as f64, whole_bytes as f64),
                depth,
                content,
                num_closed: 0,
            };
            if group.len() == 1 {
                self.rows.push(row(first.parts.len(), Content::Leaf(first.leaf.clone())));
                continue;
            }
            let is_shared = |&level: &usize| group.iter().all(|it| it.shares_branch(first, level));
            let end = num_shared + (num_shared..).take_while(is_shared).count();
            let count = counted(group.len() as u64, "tensor");
            let num_flagged = group.iter().filter(|entry| entry.is_flagged()).count();
            self.rows.push(row(end, Content::Branch { count, num_flagged, is_open: false }));
            self.add(group, end, depth + 1, whole_bytes);
            if let Some(last) = self.rows.last_mut() {
                last.num_closed += 1;
            }
        }
    }

    fn open_first_levels(&mut self) {
        let num_rows = |level| self.rows.iter().filter(|row| row.depth <= level).count();
        let num_levels = (1..MAX_DEPTH).take_while(|&it| num_rows(it) <= MAX_OPEN_ROWS).count();
        for row in &mut self.rows {
            if let Content::Branch { is_open, .. } = &mut row.content {
                *is_open = row.depth < num_levels;
            }
        }
    }
}

fn total_bytes(entries: &[Entry<'_>]) -> u64 {
    entries.iter().fold(0, |sum, entry| entry.leaf.num_bytes.saturating_add(sum))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(leaves: &[Leaf]) -> String {
        let describe = |Row { label, size, content, num_closed, .. }| match content {
            Content::Branch { .. } => format!("{label}={size}("),
            Content::Leaf(_) => format!("{label},{}", ")".repeat(num_closed)),
        };
        Tree::new(leaves).rows.into_iter().map(describe).collect()
    }

    fn leaf(name: impl Into<String>) -> Leaf {
        Leaf { name: name.into(), num_bytes: 1, ..Leaf::default() }
    }

    #[test]
    fn chains_are_joined_and_numbers_count() {
        let leaves = ["m.l.10.w", "m.l.2.w", "m.l.2.b", "m", "", "x..y", "x..z"].map(leaf);
        assert_eq!(outline(&leaves), ",m,m.l=3 B(2=2 B(b,w,)10.w,)x.=2 B(y,z,)");
    }

    #[test]
    fn a_flagged_leaf_is_kept_among_too_many() {
        let mut leaves: Vec<_> = (0..2 * MAX_LEAVES).map(|it| leaf(format!("a.{it}"))).collect();
        leaves[2 * MAX_LEAVES - 1].flags.push("1 NaN".into());
        let text = outline(&leaves);
        assert!(text.starts_with("a=20 kB(0,1,") && text.ends_with(",9998,19999,)"));
    }
}
