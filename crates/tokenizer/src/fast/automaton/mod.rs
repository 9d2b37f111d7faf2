//! Runs a split pattern as a finite automaton: one table lookup for each character.
//!
//! This is a lazy DFA. A state is the list of NFA nodes that a backtracking engine would still try,
//! in that engine's order, so the matches are the same as Oniguruma's. Characters that are in the
//! same sets of the expression share a class. Classes and states are made when a text first needs
//! them.

mod parse;

use std::ops::Range;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use parse::Tree;
use tokenizers::utils::SysRegex;

use super::classes::{Class, Classes, UNDECIDED};
use super::split::categories::matches;

const MAX_NODES: usize = 4096;
const MAX_STATES: usize = 1024;
/// How many times the length of a text may be read in failed searches. With `\S+@`, for example,
/// each letter of a long word starts a search that runs to the end of the word.
const MAX_REREADS: usize = 8;
/// State 0 is not used, so that zero can mark a transition that is not computed yet.
const DEAD: usize = 1;
const START: usize = 2;

/// A node of the NFA. `set` is the index of a character set, and the other numbers are indices of
/// the nodes that follow.
#[derive(Clone, Copy)]
enum Node {
    Char { set: usize, next: usize },
    Look { set: usize, is_in: bool, next: usize },
    Fork { first: usize, second: usize },
    Match,
}

/// The character classes and DFA states that have been built so far.
struct Learnt {
    /// For each class, a bit for each set that has it. Class 0 is the end of the text.
    classes: Vec<u128>,
    states: Vec<Vec<usize>>,
}

pub(super) struct Automaton {
    nodes: Vec<Node>,
    classes: Classes,
    /// The transitions, by state and class. The lowest bit tells whether a match ends before the
    /// character, and the other bits are the next state.
    transitions: Box<[[AtomicU16; 256]; MAX_STATES]>,
    learnt: Arc<Mutex<Learnt>>,
}

impl Automaton {
    /// `None` if the expression needs more than an automaton, or can match empty text.
    pub(super) fn new(source: &str) -> Option<Self> {
        let (tree, sets) = parse::parse(source).filter(|(tree, _)| !tree.can_be_empty())?;
        let sets: Vec<_> = sets.iter().map(|it| SysRegex::new(it).ok()).collect::<Option<_>>()?;
        let mut nodes = vec![Node::Match];
        let start = add_nodes(&tree, 0, &mut nodes)?;
        let states = vec![vec![usize::MAX], Vec::new(), vec![start]];
        let learnt = Arc::new(Mutex::new(Learnt { classes: vec![u128::MAX], states }));
        let shared = learnt.clone();
        let classes = Classes::new(move |c| {
            let bits = sets.iter().rev().fold(0, |bits, it| bits << 1 | u128::from(matches(it, c)));
            let class =
                lock(&shared).and_then(|mut it| number_of(bits, &mut it.classes, UNDECIDED.into()));
            class.map_or(UNDECIDED, |class| class as Class)
        });
        Some(Self { nodes, classes, transitions: bytemuck::zeroed_box(), learnt })
    }

    /// Visits the matches in `text`, and returns the offset that it reached. It stops before the
    /// end if it cannot build a transition, or if continuing might take quadratic time.
    #[inline(always)]
    pub(super) fn for_each_match(&self, text: &str, visit: &mut impl FnMut(Range<usize>)) -> usize {
        let (mut start, mut num_wasted) = (0, 0);
        while start < text.len() && num_wasted <= MAX_REREADS * text.len() + 4096 {
            let Some((end, read_to)) = self.match_end(text, start) else { break };
            num_wasted += read_to - end;
            if end == start {
                start = text.ceil_char_boundary(start + 1);
            } else {
                visit(std::mem::replace(&mut start, end)..end);
            }
        }
        start
    }

    /// The end of the match at `start`, or `start` if there is none, and how far the search read.
    #[inline(always)]
    fn match_end(&self, text: &str, start: usize) -> Option<(usize, usize)> {
        let (mut state, mut at, mut end) = (START, start, start);
        while state != DEAD {
            let (class, next) = self.classes.at(text, at);
            let step = match self.transitions[state % MAX_STATES][usize::from(class)].load(Relaxed)
            {
                0 => self.learn(state, class)?,
                step => step,
            };
            end = std::hint::select_unpredictable(step & 1 != 0, at, end);
            (state, at) = (usize::from(step >> 1), next);
        }
        Some((end, at))
    }

    #[cold]
    fn learn(&self, state: usize, class: Class) -> Option<u16> {
        let mut learnt = lock(&self.learnt)?;
        let bits = *learnt.classes.get(usize::from(class))?;
        let has = |set: usize| class != 0 && bits >> set & 1 != 0;
        let mut stack: Vec<_> = learnt.states[state].iter().rev().copied().collect();
        let (mut is_seen, mut reached) = (vec![false; self.nodes.len()], Vec::new());
        let mut has_match = false;
        // A match ends the search: all that is still on the stack would be tried after it.
        while !has_match && let Some(node) = stack.pop() {
            match self.nodes[node] {
                _ if std::mem::replace(&mut is_seen[node], true) => {}
                Node::Char { set, next } => reached.extend(has(set).then_some(next)),
                Node::Look { set, is_in, next } => {
                    stack.extend((has(set) == is_in).then_some(next))
                }
                Node::Fork { first, second } => stack.extend([second, first]),
                Node::Match => has_match = true,
            }
        }
        let next = number_of(reached, &mut learnt.states, MAX_STATES)?;
        let step = (next as u16) << 1 | u16::from(has_match);
        self.transitions[state][usize::from(class)].store(step, Relaxed);
        Some(step)
    }
}

/// Tries for the lock only briefly, because after a fork the thread that holds it may not exist.
fn lock(learnt: &Mutex<Learnt>) -> Option<MutexGuard<'_, Learnt>> {
    (0..100).find_map(|_| learnt.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
}

/// The index of `item` among all of `items` but the first. A new one is added if there is room.
fn number_of<T: PartialEq>(item: T, items: &mut Vec<T>, limit: usize) -> Option<usize> {
    let number = 1 + items[1..].iter().take_while(|it| **it != item).count();
    if number == items.len() && number < limit {
        items.push(item);
    }
    (number < limit).then_some(number)
}

/// Compiles `tree` to NFA nodes that continue at `next`, and returns the index of the first.
fn add_nodes(tree: &Tree, next: usize, nodes: &mut Vec<Node>) -> Option<usize> {
    let add = |node, nodes: &mut Vec<Node>| {
        nodes.push(node);
        (nodes.len() <= MAX_NODES).then(|| nodes.len() - 1)
    };
    match tree {
        &Tree::Char(set) => add(Node::Char { set, next }, nodes),
        &Tree::Look { set, is_in } => add(Node::Look { set, is_in, next }, nodes),
        Tree::Sequence(all) => all.iter().try_rfold(next, |next, it| add_nodes(it, next, nodes)),
        Tree::Choice(all) => {
            let (last, others) = all.split_last()?;
            others.iter().try_rfold(add_nodes(last, next, nodes)?, |second, it| {
                add(Node::Fork { first: add_nodes(it, next, nodes)?, second }, nodes)
            })
        }
        Tree::Repeat { body, min, max, is_lazy } => {
            let fork = |again| match is_lazy {
                true => Node::Fork { first: next, second: again },
                false => Node::Fork { first: again, second: next },
            };
            let optional = match max {
                Some(max) => (*min..*max)
                    .try_fold(next, |later, _| add(fork(add_nodes(body, later, nodes)?), nodes))?,
                None => {
                    let turn = add(Node::Match, nodes)?;
                    nodes[turn] = fork(add_nodes(body, turn, nodes)?);
                    turn
                }
            };
            (0..*min).try_fold(optional, |later, _| add_nodes(body, later, nodes))
        }
    }
}

#[cfg(test)]
mod tests;
