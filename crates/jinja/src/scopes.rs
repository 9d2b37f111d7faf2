//! Which slot each name stands for, by Jinja2's rules of scope.

use std::collections::BTreeMap;

use minijinja::machinery::ast;

use crate::program::{Global, Slot, Visibility};

struct Variable {
    slot: Slot,
    /// Whether the scope that owns the variable has used it so far.
    is_used_here: bool,
    /// Whether a nested scope has used it so far.
    is_used_inside: bool,
}

#[derive(Default)]
struct Frame<'s> {
    variables: BTreeMap<&'s str, Variable>,
    num_open_ifs: usize,
}

#[derive(Default)]
pub(crate) struct Scopes<'s> {
    top: Frame<'s>,
    inner: Vec<Frame<'s>>,
    visibilities: BTreeMap<&'s str, Visibility>,
    pub num_slots: usize,
    /// The slots of all scopes but the top one, in the order in which they were created.
    pub local_slots: Vec<Slot>,
}

impl Variable {
    fn new(slot: Slot, is_used_here: bool) -> Self {
        Self { slot, is_used_here, is_used_inside: false }
    }
}

impl<'s> Scopes<'s> {
    fn current(&mut self) -> &mut Frame<'s> {
        self.inner.last_mut().unwrap_or(&mut self.top)
    }

    /// The slot of a name that is read. A name that no scope defines is a global.
    pub(crate) fn resolve(&mut self, name: &'s str) -> Slot {
        self.find(name, true)
    }

    fn find(&mut self, name: &'s str, may_be_here: bool) -> Slot {
        if !self.is_local(name) && !self.top.variables.contains_key(name) {
            self.top.variables.insert(name, Variable::new(self.num_slots, false));
            self.num_slots += 1;
        }
        let frames = self.inner.iter_mut().rev().chain([&mut self.top]).enumerate();
        let mut found =
            frames.filter_map(|(out, frame)| Some((out, frame.variables.get_mut(name)?)));
        found.next().map_or(0, |(levels_out, variable)| {
            match levels_out == 0 && may_be_here {
                true => variable.is_used_here = true,
                false => variable.is_used_inside = true,
            }
            variable.slot
        })
    }

    /// The slot of a name that is assigned. If the assignment is the scope's first use of the name,
    /// Jinja2 hides the caller's value, even from loops and macros that come before the assignment.
    pub(crate) fn resolve_to_set(&mut self, name: &'s str) -> Slot {
        let visibility =
            if self.inner.is_empty() { Visibility::Hidden } else { Visibility::Uncertain };
        let frame = self.current();
        if frame.num_open_ifs == 0
            && frame.variables.get(name).is_some_and(|it| it.is_used_inside && !it.is_used_here)
        {
            self.visibilities.insert(name, visibility);
        }
        self.resolve(name)
    }

    pub(crate) fn is_local(&self, name: &str) -> bool {
        self.inner.iter().any(|frame| frame.variables.contains_key(name))
    }

    pub(crate) fn is_at_top(&self) -> bool {
        self.inner.is_empty()
    }

    /// Opens a scope that defines `bound` on entry and assigns `names` in its body. Returns the
    /// slot of each of `names`, with the outer slot that gives its initial value.
    pub(crate) fn open(&mut self, bound: &[&'s str], names: &[&'s str]) -> Vec<(Slot, Slot)> {
        let (mut frame, mut inherited) = (Frame::default(), Vec::new());
        for (i, &name) in bound.iter().chain(names).enumerate() {
            if !frame.variables.contains_key(name) {
                let slot = self.num_slots;
                self.num_slots += 1;
                self.local_slots.push(slot);
                frame.variables.insert(name, Variable::new(slot, i < bound.len()));
                if i >= bound.len() {
                    inherited.push((slot, self.find(name, false)));
                }
            }
        }
        self.inner.push(frame);
        inherited
    }

    /// Opens a scope of variables that have their slots already.
    pub(crate) fn reopen(&mut self, variables: impl Iterator<Item = (&'s str, Slot)>) {
        let variables = variables.map(|(name, slot)| (name, Variable::new(slot, true))).collect();
        self.inner.push(Frame { variables, num_open_ifs: 0 });
    }

    pub(crate) fn close(&mut self) {
        self.inner.pop();
    }

    pub(crate) fn open_if(&mut self) {
        self.current().num_open_ifs += 1;
    }

    pub(crate) fn close_if(&mut self) {
        self.current().num_open_ifs -= 1;
    }

    pub(crate) fn globals(&self) -> Vec<Global> {
        let global = |(&name, variable): (&&str, &Variable)| Global {
            name: name.into(),
            slot: variable.slot,
            visibility: self.visibilities.get(name).copied().unwrap_or(Visibility::Visible),
        };
        self.top.variables.iter().map(global).collect()
    }
}

pub(crate) fn names_in_target<'s>(target: &ast::Expr<'s>, names: &mut Vec<&'s str>) {
    match target {
        ast::Expr::Var(variable) => names.push(variable.id),
        ast::Expr::List(list) => list.items.iter().for_each(|item| names_in_target(item, names)),
        ast::Expr::Tuple(all) => all.items.iter().for_each(|item| names_in_target(item, names)),
        _ => {}
    }
}

/// The variables that `body` sets in its own scope; an `if` opens no new scope.
pub(crate) fn names_set_by<'s>(body: &[ast::Stmt<'s>], names: &mut Vec<&'s str>) {
    for statement in body {
        match statement {
            ast::Stmt::Set(set) => names_in_target(&set.target, names),
            ast::Stmt::SetBlock(set) => names_in_target(&set.target, names),
            ast::Stmt::Macro(definition) => names.push(definition.name),
            ast::Stmt::IfCond(branch) => {
                names_set_by(&branch.true_body, names);
                names_set_by(&branch.false_body, names);
            }
            _ => {}
        }
    }
}
