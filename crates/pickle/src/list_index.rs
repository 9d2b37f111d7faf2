//! Random access to the items of a pickled list that is too large to build.
//!
//! One pass simulates the pickle machine's stack, but records only where each value begins. Each
//! item is then a range of bytes. A value that it shares with an earlier item is found by its memo
//! number, since Python assigns those numbers in order.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::ops::Range;

use trainio_core::{Error, ErrorKind, Result};

use crate::machine::{Heap, Stack, lossy, no_operand, too_deep};
use crate::{Container, Literal, MAX_DEPTH, Node, Op, OpReader, Pickle, damaged};

/// The first short strings are cached, because later dicts refer to the first dict's key strings.
const MAX_KEPT_STRINGS: usize = 256;
const MAX_KEPT_STRING_BYTES: usize = 256;
/// The longest chain of references to follow, where each item shares a value with an earlier one.
const MAX_CHAIN: usize = 64;

/// The byte ranges of the items of the first list in a pickle. In a NumPy array of objects, that
/// list holds the array's items. The index takes 24 bytes per item.
#[derive(Clone, Debug, Default)]
pub struct ListIndex {
    items: Vec<Fragment>,
    strings: HashMap<u64, String>,
}

#[derive(Clone, Debug)]
struct Fragment {
    bytes: Range<u64>,
    /// The number of memo entries before this fragment.
    num_memos: u64,
}

impl ListIndex {
    /// Reads a pickle to its end.
    pub fn scan(mut ops: OpReader<impl Read>) -> Result<Self> {
        let mut scan = Scan::default();
        let mut last_string = None;
        loop {
            if scan.is_inside_item() {
                ops.skip_scalars();
            }
            let offset = ops.offset();
            let op = ops.next_op()?;
            if op == Op::Stop {
                let is_whole = scan.marks.is_empty() && scan.starts.len() == 1;
                return if is_whole { Ok(scan.index) } else { Err(damaged("it stops too early")) };
            }
            if let (Op::Put(_), Some((end, text))) = (op, last_string.take())
                && end == offset
            {
                scan.index.strings.insert(scan.num_memos, text);
            }
            scan.step(op, offset)?;
            if let Op::Literal(Literal::Str, text) = op
                && text.len() <= MAX_KEPT_STRING_BYTES
                && scan.index.strings.len() < MAX_KEPT_STRINGS
            {
                let text = lossy(text);
                last_string = Some((ops.offset(), text));
            }
        }
    }

    /// The number of items.
    pub fn num_items(&self) -> usize {
        self.items.len()
    }

    /// Where an item is among the bytes that were scanned.
    pub fn range_of(&self, number: usize) -> Option<Range<u64>> {
        self.items.get(number).map(|item| item.bytes.clone())
    }

    /// Builds one item. `read` gives a range of the bytes that were scanned.
    pub fn load(
        &self,
        number: usize,
        read: &dyn Fn(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Pickle> {
        if number >= self.items.len() {
            return Err(Error::new(ErrorKind::OutOfRange, format!("there is no item {number}")));
        }
        let mut heap = Heap::default();
        let mut loader = Loader { index: self, read, loaded: HashSet::new() };
        let root = loader.run(&mut heap, Some(number), 0)?.only_value()?;
        Ok(heap.into_pickle(root))
    }
}

struct Loader<'a> {
    index: &'a ListIndex,
    read: &'a dyn Fn(Range<u64>) -> Result<Vec<u8>>,
    loaded: HashSet<Option<usize>>,
}

impl Loader<'_> {
    /// Runs the instructions of one item. For `None`, it runs those before the first item.
    fn run(&mut self, heap: &mut Heap, item: Option<usize>, depth: usize) -> Result<Stack> {
        if depth > MAX_CHAIN {
            return Err(Error::unsupported(format!(
                "the pickle's items refer to each other more than {MAX_CHAIN} deep"
            )));
        }
        self.loaded.insert(item);
        let ListIndex { items, strings } = self.index;
        let opening = Fragment { bytes: 0..items[0].bytes.start, num_memos: 0 };
        let fragment = item.map_or(opening, |number| items[number].clone());
        let bytes = (self.read)(fragment.bytes)?;
        heap.run_fragment(&bytes, fragment.num_memos, &mut |heap, memo| {
            if memo >= fragment.num_memos {
                return Ok(());
            }
            if let Some(text) = strings.get(&memo) {
                return heap.remember(memo, Node::Str(text.clone()));
            }
            let owner = items.partition_point(|item| item.num_memos <= memo).checked_sub(1);
            if self.loaded.contains(&owner) {
                Ok(())
            } else {
                self.run(heap, owner, depth + 1).map(drop)
            }
        })
    }
}

#[derive(Default)]
struct Scan {
    index: ListIndex,
    /// For each value or mark on the stack, the offset and the size of the memo where it began.
    starts: Vec<(u64, u64)>,
    marks: Vec<usize>,
    num_memos: u64,
    list: List,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum List {
    #[default]
    NotStarted,
    Open {
        place: usize,
        num_marks: usize,
    },
    Finished,
}

impl Scan {
    /// Whether the scan is after a mark that was opened inside an item. Everything up to the end of
    /// that mark becomes part of one value, so only marks and memo entries need tracking.
    fn is_inside_item(&self) -> bool {
        matches!(self.list, List::Open { num_marks, .. } if self.marks.len() > num_marks + 1)
    }

    fn step(&mut self, op: Op<'_>, offset: u64) -> Result<()> {
        let here = (offset, self.num_memos);
        match op {
            Op::Hint | Op::Stop => {}
            Op::Put(Some(number)) if number != self.num_memos => {
                return Err(damaged("its memo entries are not numbered in order"));
            }
            Op::Put(_) => self.num_memos += 1,
            Op::Mark if self.marks.len() >= MAX_DEPTH => return Err(too_deep()),
            Op::Mark => {
                self.marks.push(self.starts.len());
                self.starts.push(here);
            }
            Op::Extend | Op::SetItems | Op::PopMark | Op::Collect(_) | Op::Instance(_) => {
                let mark = self.marks.pop().ok_or_else(no_operand)?;
                if op == Op::Extend {
                    self.note_items(mark, mark + 1, offset);
                }
                let makes_value = matches!(op, Op::Collect(_) | Op::Instance(_));
                self.starts.truncate(mark + usize::from(makes_value));
            }
            _ if self.is_inside_item() => {}
            Op::Pop => self.starts.truncate(self.first_operand(1)?),
            Op::Append => {
                let item = self.first_operand(2)? + 1;
                self.note_items(item, item, offset);
                self.starts.truncate(item);
            }
            Op::Persistent => self.combine(1)?,
            Op::Call | Op::Build | Op::StackGlobal => self.combine(2)?,
            Op::SetItem | Op::CallWithKeywords => self.combine(3)?,
            Op::Tuple(length) => self.combine(length)?,
            _ => self.starts.push(here),
        }
        let is_list = matches!(op, Op::Empty(Container::List) | Op::Collect(Container::List));
        self.list = match self.list {
            List::NotStarted if is_list => {
                List::Open { place: self.starts.len() - 1, num_marks: self.marks.len() }
            }
            List::Open { place, .. } if place >= self.starts.len() => List::Finished,
            unchanged => unchanged,
        };
        Ok(())
    }

    fn first_operand(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().map_or(0, |mark| mark + 1);
        self.starts.len().checked_sub(count).filter(|&first| first >= floor).ok_or_else(no_operand)
    }

    /// Replaces the top `count` values with one, which begins where the first of them began.
    fn combine(&mut self, count: usize) -> Result<()> {
        self.first_operand(count).map(|first| self.starts.truncate(first + 1))
    }

    /// Records the stack's values from `first` on as items, if they are being appended to the
    /// indexed list. The target of the append is at stack position `after_target - 1`.
    fn note_items(&mut self, after_target: usize, first: usize, end: u64) {
        if matches!(self.list, List::Open { place, .. } if place + 1 == after_target) {
            let starts = &self.starts[first..];
            let ends = starts.iter().skip(1).map(|start| start.0).chain([end]);
            let fragment = |(&(start, num_memos), end)| Fragment { bytes: start..end, num_memos };
            self.index.items.extend(starts.iter().zip(ends).map(fragment));
        }
    }
}
