//! `for` loops. An iteration over a message is that message's turn.

use std::cell::Cell;
use std::rc::Rc;

use crate::machine::{Flow, Machine};
use crate::origin::Turn;
use crate::program::{ForLoop, Slot, Target};
use crate::replay::Replayed;
use crate::value::Loop;
use crate::{Fault, Outcome, Value};

/// The state of the loops that enclose the current statement.
#[derive(Clone, Copy, Default)]
pub(crate) struct LoopContext {
    in_loop: bool,
    pub turn: Option<Turn>,
    /// The variable of a loop over integers, until it is used to fetch a message, as in
    /// `messages[i]`.
    pub counter: Option<Slot>,
}

impl<'a> Machine<'a, '_> {
    #[inline(never)]
    pub(crate) fn run_loop(&mut self, each: &'a ForLoop) -> Outcome<Flow> {
        let all = self.evaluate(&each.items)?.iterate(self.budget)?;
        let (mut over, mut verdicts) = (all.clone(), Vec::new());
        if each.condition.is_some() {
            verdicts = all
                .items
                .iter()
                .map(|item| self.passes_condition(each, item))
                .collect::<Outcome<_>>()?;
            let kept = all.items.iter().zip(&verdicts).filter(|(_, is_kept)| **is_kept);
            over =
                Value::list(kept.map(|(item, _)| item.clone()).collect())?.iterate(self.budget)?;
        }
        let (mut unchecked, num_writes) = (all.items.iter().zip(verdicts), self.num_writes);
        let outer = self.loop_context;
        self.loop_number = self.loop_number.wrapping_add(u16::from(!outer.in_loop));
        let (mut recorded, mut replayed) = (None, Replayed::default());
        if !outer.in_loop && !self.is_capturing && each.condition.is_none() {
            recorded = self.begin_recording(each, &over);
            replayed = self.replay(each, &over).unwrap_or_default();
        }
        let state = Rc::new(Loop { over, index: Cell::new(0), is_length_known: Cell::new(false) });
        self.slots[each.state] = Value::Loop(state.clone());
        // Jinja2 runs `else` unless some iteration reached the end of the body.
        let mut finished_once = replayed.finished_once;
        for (index, item) in state.over.items.iter().enumerate().skip(replayed.num_iterations) {
            if each.condition.is_some() {
                self.recheck_condition(each, &mut unchecked, num_writes)?;
            }
            state.index.set(index);
            let counter = match (&each.target, item) {
                (&Target::Variable(slot), Value::Int(_)) => Some(slot),
                _ => None,
            };
            self.loop_context = LoopContext { in_loop: true, turn: outer.turn, counter };
            self.begin_turn(item);
            self.assign(&each.target, item.clone())?;
            match self.enter(&each.scope)? {
                Flow::Next => finished_once = true,
                Flow::Continue => {}
                Flow::Break => break,
            }
            if let Some(recorded) = &mut recorded {
                self.record_iteration(recorded, &state, finished_once);
            }
            if index + 1 == state.over.items.len() {
                self.recheck_condition(each, &mut unchecked, num_writes)?;
            }
        }
        self.loop_context = outer;
        self.end_recording(recorded);
        if finished_once { Ok(Flow::Next) } else { self.enter(&each.otherwise) }
    }

    fn passes_condition(&mut self, each: &'a ForLoop, item: &Value<'a>) -> Outcome<bool> {
        self.assign(&each.target, item.clone())?;
        each.condition.as_ref().map_or(Ok(true), |condition| self.holds(condition))
    }

    /// Checks a loop's `if` condition again, up to the next item that it keeps.
    ///
    /// We evaluate the condition for all items before the loop. Jinja2 evaluates it when it reaches
    /// an item, or earlier if the body looks ahead. The two agree only if the results do not depend
    /// on what the body has written to namespaces.
    fn recheck_condition<'v>(
        &mut self,
        each: &'a ForLoop,
        verdicts: &mut impl Iterator<Item = (&'v Value<'a>, bool)>,
        num_writes_at_start: usize,
    ) -> Outcome<()>
    where
        'a: 'v,
    {
        for (item, is_kept) in verdicts {
            if self.num_writes != num_writes_at_start
                && self.passes_condition(each, item)? != is_kept
            {
                return Err(Fault::unsupported("a loop whose body changes its own condition"));
            }
            if is_kept {
                break;
            }
        }
        Ok(())
    }

    /// Starts the turn of `item`, if it is a message. An assistant message starts no turn inside
    /// another turn: there the template is only looking it up, for example to print the name of a
    /// call above the tool's result.
    pub(crate) fn begin_turn(&mut self, item: &Value) {
        if let Value::Dict(dict) = item
            && let Some(message) = dict.message
        {
            self.loop_context.counter = None;
            if self.loop_context.turn.is_none() || !message.is_reply() {
                let (message, is_reply) = (message.index, message.is_reply());
                self.loop_context.turn = Some(Turn {
                    message,
                    loop_number: self.loop_number,
                    is_reply,
                    is_stored: false,
                });
            }
        }
    }
}
