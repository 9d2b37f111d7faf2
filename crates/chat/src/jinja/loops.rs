//! `for` loops, and the turns that they make of messages.

use std::cell::Cell;
use std::rc::Rc;

use super::machine::{Flow, Machine};
use super::program::{ForLoop, Slot, Target};
use super::value::Loop;
use super::{Fault, Outcome, Value};
use crate::origin::Turn;

/// Where the loops have got to.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    in_loop: bool,
    pub turn: Option<Turn>,
    /// The variable of a loop over numbers, until it is used to fetch a message.
    pub counter: Option<Slot>,
}

impl<'a> Machine<'a, '_> {
    #[inline(never)]
    pub fn run_loop(&mut self, each: &'a ForLoop) -> Outcome<Flow> {
        let all = self.evaluate(&each.items)?.iterate(self.budget)?;
        let (mut over, mut verdicts) = (all.clone(), Vec::new());
        if each.condition.is_some() {
            verdicts =
                all.items.iter().map(|item| self.admits(each, item)).collect::<Outcome<_>>()?;
            let kept = all.items.iter().zip(&verdicts).filter(|(_, is_kept)| **is_kept);
            over =
                Value::list(kept.map(|(item, _)| item.clone()).collect())?.iterate(self.budget)?;
        }
        let (mut unchecked, num_writes) = (all.items.iter().zip(verdicts), self.num_writes);
        let outer = self.place;
        self.pass = self.pass.wrapping_add(u16::from(!outer.in_loop));
        let state = Rc::new(Loop { over, index: Cell::new(0) });
        self.slots[each.state] = Value::Loop(state.clone());
        // Jinja2 runs `else` unless some pass reached the end of the body.
        let mut finished_once = false;
        for (index, item) in state.over.items.iter().enumerate() {
            self.confirm(each, &mut unchecked, num_writes)?;
            state.index.set(index);
            let counter = match (&each.target, item) {
                (&Target::Variable(slot), Value::Int(_)) => Some(slot),
                _ => None,
            };
            self.place = Place { in_loop: true, turn: outer.turn, counter };
            self.begin_turn(item);
            self.assign(&each.target, item.clone())?;
            match self.enter(&each.scope)? {
                Flow::Next => finished_once = true,
                Flow::Continue => {}
                Flow::Break => break,
            }
            if index + 1 == state.over.items.len() {
                self.confirm(each, &mut unchecked, num_writes)?;
            }
        }
        self.place = outer;
        if finished_once { Ok(Flow::Next) } else { self.enter(&each.otherwise) }
    }

    fn admits(&mut self, each: &'a ForLoop, item: &Value<'a>) -> Outcome<bool> {
        self.assign(&each.target, item.clone())?;
        each.condition
            .as_ref()
            .map_or(Ok(true), |condition| Ok(self.evaluate(condition)?.is_true()))
    }

    /// Jinja2 tests an item when it reaches it, or earlier if the body looks ahead. So the verdicts
    /// up to the next kept item must not depend on what the body has written to namespaces.
    fn confirm<'v>(
        &mut self,
        each: &'a ForLoop,
        verdicts: &mut impl Iterator<Item = (&'v Value<'a>, bool)>,
        num_writes_at_start: usize,
    ) -> Outcome<()>
    where
        'a: 'v,
    {
        for (item, is_kept) in verdicts {
            if self.num_writes != num_writes_at_start && self.admits(each, item)? != is_kept {
                return Err(Fault::unsupported("a loop whose body changes its own condition"));
            }
            if is_kept {
                break;
            }
        }
        Ok(())
    }

    /// Starts the turn of `item`, if it is a message. A loop inside another message's turn only
    /// looks replies up, as when a tool's result is headed by the name from its call.
    pub fn begin_turn(&mut self, item: &Value) {
        if let Value::Dict(dict) = item
            && let Some(message) = dict.message
        {
            self.place.counter = None;
            if self.place.turn.is_none() || !message.is_reply() {
                let (message, is_reply) = (message.index, message.is_reply());
                self.place.turn =
                    Some(Turn { message, pass: self.pass, is_reply, is_stored: false });
            }
        }
    }
}
