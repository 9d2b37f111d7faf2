//! Lets a later render of a chat copy the output of an earlier one, instead of computing it again.
//!
//! A long chat is rendered again for many of its replies, each time up to that reply. Nearly all
//! iterations of the template's loops then do what they did before. An iteration depends only on
//! the items of its loop, the variables that it reads, and the namespaces. So the first render
//! records these for each outermost loop, and a later render skips the leading iterations for which
//! all of them are unchanged.
//!
//! The text, its origins and the steps that are charged are the same as if the iterations had run.
//! Nothing is assumed about the template: if a comparison is uncertain, the iterations run.

use std::cell::Cell;
use std::rc::Rc;

use crate::Value;
use crate::machine::{Machine, Namespace};
use crate::origin::Tracked;
use crate::program::{ForLoop, Slot};
use crate::value::{Kind, Loop, Sequence};

/// A larger container counts as changed, unless it is the very same object.
const MAX_COMPARED_BYTES: usize = 4096;
/// The namespaces are copied after each iteration that changes them. Beyond this size, recording
/// stops.
const MAX_NAMESPACE_BYTES: usize = 2048;
/// Recording also stops once it has taken about this much memory.
const MAX_RECORDED_BYTES: usize = 8 << 20;

/// What the outermost loops of one render read and printed.
#[derive(Default)]
pub struct Recording<'a> {
    pub(crate) output: Tracked,
    loops: Vec<RecordedLoop<'a>>,
    num_bytes: Cell<usize>,
}

impl Recording<'_> {
    /// Adds `num_bytes` to the recording's size, and returns whether that is still within the
    /// limit.
    fn reserve(&self, num_bytes: usize) -> bool {
        self.num_bytes.update(|sum| sum.saturating_add(num_bytes));
        self.num_bytes.get() <= MAX_RECORDED_BYTES
    }
}

/// A loop, with the state of the machine at its start.
pub(crate) struct RecordedLoop<'a> {
    source: &'a ForLoop,
    over: Rc<Sequence<'a>>,
    slots: Vec<Value<'a>>,
    namespaces: Vec<Namespace<'a>>,
    loop_number: u16,
    first_byte: usize,
    steps_left: usize,
    iterations: Vec<Iteration<'a>>,
    /// [`Machine::num_changes`] after the last recorded iteration.
    num_changes: (usize, usize),
}

/// The state after one iteration. Everything is counted from the start of the loop.
struct Iteration<'a> {
    reads: Reads,
    knows_length: bool,
    finished_once: bool,
    end_byte: usize,
    num_steps: usize,
    /// The namespaces, or `None` if no iteration has changed them yet.
    namespaces: Option<Rc<[Namespace<'a>]>>,
}

/// The variables that were read. Slots that are 128 apart share a bit, which only costs speed.
#[derive(Clone, Copy, Default)]
struct Reads {
    whole: u128,
    /// The lists that were only indexed, as in `messages[i + 1]`.
    indexed: u128,
    /// One more than the highest index that was read from any of those lists.
    reach: usize,
}

/// Notes [`Reads`] while the machine runs.
#[derive(Default)]
pub(crate) struct ReadLog {
    whole: Cell<u128>,
    indexed: u128,
    reach: usize,
}

impl ReadLog {
    #[inline]
    pub(crate) fn note(&self, slot: Slot) {
        self.whole.set(self.whole.get() | bit(slot));
    }

    /// Notes that `key` was looked up in `of`, the value in `slot`.
    pub(crate) fn note_item(&mut self, slot: Slot, of: &Value, key: &Value) {
        let position = key.as_int().and_then(|number| usize::try_from(number).ok());
        match (of, position) {
            (Value::Sequence(all), Some(at)) if all.kind == Kind::List && at < all.items.len() => {
                self.indexed |= bit(slot);
                self.reach = self.reach.max(at + 1);
            }
            _ => self.note(slot),
        }
    }
}

#[inline]
fn bit(slot: Slot) -> u128 {
    1 << (slot % 128)
}

/// The iterations at the start of a loop that need not be run.
#[derive(Default)]
pub(crate) struct Replayed {
    pub num_iterations: usize,
    pub finished_once: bool,
}

impl<'a> Machine<'a, '_> {
    /// Starts to record an outermost loop, if this render is recorded.
    pub(crate) fn begin_recording(
        &mut self,
        source: &'a ForLoop,
        over: &Rc<Sequence<'a>>,
    ) -> Option<RecordedLoop<'a>> {
        let recording =
            self.recording.as_ref().filter(|it| it.reserve(size_of::<RecordedLoop>()))?;
        // Values are shared and not copied, but the recording keeps them alive.
        let values = self.slots.iter().chain(self.namespaces.iter().flatten().map(|it| &it.1));
        let num_own_bytes: usize = values.map(own_size).sum();
        let num_bytes = size_of_val(&*self.namespaces) + size_of_val(&*over.items) + num_own_bytes;
        recording.reserve(num_bytes).then_some(())?;
        self.reads = ReadLog::default();
        Some(RecordedLoop {
            source,
            over: over.clone(),
            slots: self.slots.clone(),
            namespaces: self.namespaces.clone(),
            loop_number: self.loop_number,
            first_byte: self.output.as_str().len(),
            steps_left: self.budget.steps_left(),
            iterations: Vec::with_capacity(over.items.len().min(256)),
            num_changes: self.num_changes(),
        })
    }

    /// Records the iteration that has just ended, unless it or one before it cannot be replayed.
    pub(crate) fn record_iteration(
        &self,
        recorded: &mut RecordedLoop<'a>,
        state: &Loop,
        finished_once: bool,
    ) {
        if recorded.iterations.len() != state.index.get() {
            return;
        }
        let is_unchanged = self.num_changes() == recorded.num_changes;
        let num_bytes = size_of::<Iteration>() + if is_unchanged { 0 } else { MAX_NAMESPACE_BYTES };
        if !self.recording.as_ref().is_some_and(|recording| recording.reserve(num_bytes)) {
            return;
        }
        let namespaces = match is_unchanged {
            true => recorded.iterations.last().and_then(|it| it.namespaces.clone()),
            false if can_be_restored(&self.namespaces) => Some(self.namespaces.as_slice().into()),
            false => return,
        };
        recorded.num_changes = self.num_changes();
        let ReadLog { ref whole, indexed, reach } = self.reads;
        recorded.iterations.push(Iteration {
            reads: Reads { whole: whole.get(), indexed, reach },
            knows_length: state.is_length_known.get(),
            finished_once,
            end_byte: self.output.as_str().len(),
            num_steps: recorded.steps_left - self.budget.steps_left(),
            namespaces,
        });
    }

    pub(crate) fn end_recording(&mut self, recorded: Option<RecordedLoop<'a>>) {
        if let Some(recording) = &mut self.recording {
            recording.loops.extend(recorded);
        }
    }

    /// Grows whenever a namespace is written to or made.
    fn num_changes(&self) -> (usize, usize) {
        (self.num_writes, self.namespaces.len())
    }

    /// Skips the leading iterations of an outermost loop that would do the same as in the
    /// recording, and copies their output and namespaces from it.
    pub(crate) fn replay(&mut self, source: &ForLoop, over: &Sequence<'a>) -> Option<Replayed> {
        let earlier = self.earlier?;
        let recorded = earlier.loops.iter().find(|it| std::ptr::eq(it.source, source))?;
        let num_iterations = self.count_same_iterations(recorded, over)?;
        let last = recorded.iterations[..num_iterations].last()?;
        let printed = recorded.first_byte..last.end_byte;
        // If a limit would be exceeded, the iterations run, so that the error names the right line.
        self.budget.fits(self.output.size() + earlier.output.size()).ok()?;
        self.budget.steps(last.num_steps).ok()?;
        self.output.copy_from(&earlier.output, printed);
        if let Some(namespaces) = &last.namespaces {
            self.namespaces = namespaces.to_vec();
        }
        Some(Replayed { num_iterations, finished_once: last.finished_once })
    }

    fn count_same_iterations(
        &self,
        recorded: &RecordedLoop<'a>,
        over: &Sequence<'a>,
    ) -> Option<usize> {
        let num_same_items = count_same(&recorded.over.items, &over.items);
        let is_same_list =
            [&*recorded.over, over].iter().all(|it| it.items.len() == num_same_items);
        // Through `loop.last` and `loop.nextitem`, an iteration also sees the item after its own.
        let num_candidates = num_same_items.checked_sub(usize::from(!is_same_list))?;
        let candidates = &recorded.iterations[..num_candidates.min(recorded.iterations.len())];
        let reads = candidates.last()?.reads;
        if recorded.loop_number != self.loop_number
            || !are_same(&recorded.namespaces, &self.namespaces)
        {
            return None;
        }
        let (mut changed, mut reach) = (0, usize::MAX);
        for (slot, (old, new)) in recorded.slots.iter().zip(&self.slots).enumerate() {
            if (reads.whole | reads.indexed) & bit(slot) == 0 || is_same(old, new) {
                continue;
            }
            changed |= bit(slot);
            if reads.indexed & bit(slot) != 0 {
                reach = reach.min(match (old, new) {
                    (Value::Sequence(old), Value::Sequence(new)) if old.kind == new.kind => {
                        count_same(&old.items, &new.items)
                    }
                    _ => 0,
                });
            }
        }
        // The set of reads only grows, so the iterations that can be replayed come first.
        Some(candidates.partition_point(|it| {
            it.reads.whole & changed == 0
                && it.reads.reach <= reach
                && (is_same_list || !it.knows_length)
        }))
    }
}

/// The memory that the recording may keep alive by holding `value`. A container with other owners
/// usually belongs to the chat, so its contents are not counted.
fn own_size(value: &Value) -> usize {
    let is_shared = match value {
        Value::Sequence(it) => Rc::strong_count(it) > 1,
        Value::Dict(it) => Rc::strong_count(it) > 1,
        _ => false,
    };
    size_of::<Value>() + if is_shared { 0 } else { value.size() }
}

/// Whether the namespaces are small, and hold nothing that has a state of its own or refers to the
/// variables of an iteration, as generators, loops and macros do.
fn can_be_restored(namespaces: &[Namespace]) -> bool {
    use Value as V;
    let mut num_bytes = size_of_val(namespaces);
    let mut attributes = namespaces.iter().flatten();
    num_bytes <= MAX_NAMESPACE_BYTES
        && attributes.all(|attribute @ (_, value)| {
            num_bytes += size_of_val(attribute) + value.size();
            let is_scalar = matches!(
                value,
                V::Undefined | V::None | V::Bool(_) | V::Int(_) | V::Float(_) | V::Str(_)
            );
            is_scalar && num_bytes <= MAX_NAMESPACE_BYTES
        })
}

fn are_same<'a>(old: &[Namespace<'a>], new: &[Namespace<'a>]) -> bool {
    let is_same_namespace = |(old, new): (&Namespace<'a>, &Namespace<'a>)| {
        let mut pairs = old.iter().zip(new);
        old.len() == new.len() && pairs.all(|(a, b)| a.0.is_same(&b.0) && is_same(&a.1, &b.1))
    };
    old.len() == new.len() && old.iter().zip(new).all(is_same_namespace)
}

/// How many items at the start of two lists are the same.
fn count_same<'a>(old: &[Value<'a>], new: &[Value<'a>]) -> usize {
    old.iter().zip(new).take_while(|(old, new)| is_same(old, new)).count()
}

/// Whether a value of the recorded render can stand in for one of this render, origins included.
/// The only containers that two renders share are the chat's own, which never change.
fn is_same<'a>(old: &Value<'a>, new: &Value<'a>) -> bool {
    use Value as V;
    let is_small = || old.size() == new.size() && old.size() <= MAX_COMPARED_BYTES;
    match (old, new) {
        (V::Undefined, V::Undefined) | (V::None, V::None) | (V::Method, V::Method) => true,
        (V::Bool(a), V::Bool(b)) => a == b,
        (V::Int(a), V::Int(b)) => a.get() == b.get(),
        (V::Float(a), V::Float(b)) => a.to_bits() == b.to_bits(),
        (V::Str(a), V::Str(b)) => a.is_same(b),
        (V::Markup(a), V::Markup(b)) => a == b,
        (V::Namespace(a), V::Namespace(b)) => a == b,
        (V::Macro(a), V::Macro(b)) => std::ptr::eq(*a, *b),
        (V::Function(a), V::Function(b)) => a == b,
        (V::Sequence(a), V::Sequence(b)) if a.kind == b.kind && a.kind != Kind::Generator => {
            Rc::ptr_eq(a, b)
                || is_small()
                    && a.items.len() == b.items.len()
                    && count_same(&a.items, &b.items) == a.items.len()
        }
        (V::Dict(a), V::Dict(b)) => {
            let mut pairs = a.entries.iter().zip(&b.entries);
            Rc::ptr_eq(a, b)
                || is_small()
                    && (a.message, a.entries.len()) == (b.message, b.entries.len())
                    && pairs.all(|(a, b)| is_same(&a.0, &b.0) && is_same(&a.1, &b.1))
        }
        _ => false,
    }
}
