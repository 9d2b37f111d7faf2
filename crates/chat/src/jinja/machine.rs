//! Runs a [`Program`], noting for each byte of output the turn that printed it.

use std::mem;
use std::rc::Rc;

use jiff::civil::Date;
use minijinja::machinery::ast::BinOpKind;

use super::arguments::{Arguments, unexpected};
use super::functions::Function;
use super::loops::Place;
use super::print::to_text;
use super::program::{Action, Argument, Expr, Macro, Scope, Statement, Target, Visibility};
use super::value::Kind;
use super::{Budget, Fault, Outcome, Program, Value, methods, operators};
use crate::origin::{Origin, Text, Tracked};

/// Levels of statements, expressions and calls together. It keeps within a 2 MiB stack.
const MAX_DEPTH: usize = 1000;

/// Renders `program`. `variable` gives the value of a global, by number and name, if it has one.
pub(crate) fn render<'a>(
    program: &'a Program,
    variable: impl Fn(usize, &str) -> Outcome<Option<Value<'a>>>,
    date: Date,
    budget: &Budget,
    expected_bytes: usize,
) -> Outcome<Tracked> {
    let mut slots = vec![Value::Undefined; program.num_slots];
    for (number, global) in program.globals.iter().enumerate() {
        let name = global.name.as_str();
        let given = variable(number, name)?.or_else(|| Function::named(name).map(Value::Function));
        slots[global.slot] = match (given, global.visibility) {
            (None, _) | (_, Visibility::Hidden) => continue,
            (Some(value), Visibility::Visible) => value,
            (Some(_), Visibility::InDoubt) => {
                let what = format_args!("setting `{name}` after a block within has used it");
                return Err(Fault::unsupported(what));
            }
        };
    }
    let mut machine = Machine {
        budget,
        date,
        namespaces: Vec::new(),
        slots,
        output: Tracked::with_capacity(expected_bytes, 24),
        depth: 0,
        pass: 0,
        num_writes: 0,
        place: Place::default(),
    };
    machine.run(&program.body)?;
    Ok(machine.output)
}

pub(super) struct Machine<'a, 'b> {
    pub budget: &'b Budget,
    pub date: Date,
    pub namespaces: Vec<Vec<(Text<'a>, Value<'a>)>>,
    pub slots: Vec<Value<'a>>,
    output: Tracked,
    depth: usize,
    pub pass: u16,
    /// How often an attribute of a namespace has been set.
    pub num_writes: usize,
    pub place: Place,
}

#[derive(PartialEq)]
pub(super) enum Flow {
    Next,
    Continue,
    Break,
}

impl<'a> Machine<'a, '_> {
    #[inline]
    fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        self.budget.steps(1)?;
        if self.depth == MAX_DEPTH {
            return Err(Fault::limit("1,000 levels of calls and expressions"));
        }
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    fn run(&mut self, body: &'a [Statement]) -> Outcome<Flow> {
        for Statement { line, action } in body {
            let flow = self.deeper(|this| this.act(action)).map_err(|f| f.on_line(*line))?;
            if flow != Flow::Next {
                return Ok(flow);
            }
        }
        Ok(Flow::Next)
    }

    pub fn enter(&mut self, scope: &'a Scope) -> Outcome<Flow> {
        self.budget.steps(1 + scope.inherited.len() / 4)?;
        for &(inner, outer) in &scope.inherited {
            self.slots[inner] = self.slots[outer].clone();
        }
        self.run(&scope.body)
    }

    fn capture(&mut self, scope: &'a Scope) -> Outcome<Tracked> {
        let outer = mem::take(&mut self.output);
        let flow = self.enter(scope);
        let captured = mem::replace(&mut self.output, outer);
        if flow? != Flow::Next {
            return Err(Fault::unsupported("`break` or `continue` out of a block of text"));
        }
        Ok(captured)
    }

    fn print(&mut self, text: &Text) -> Outcome<()> {
        self.budget.read(text.size())?;
        self.output.print(text, self.place.turn);
        self.budget.fits(self.output.size())
    }

    fn act(&mut self, action: &'a Action) -> Outcome<Flow> {
        match action {
            Action::Raw(text) => {
                self.budget.read(text.len())?;
                self.output.push(text, Origin { turn: self.place.turn, ..Origin::default() });
                self.budget.fits(self.output.size())?;
            }
            Action::Print(expr) => {
                let text = to_text(self.evaluate(expr)?, self.budget)?;
                self.print(&text)?;
            }
            Action::If(condition, yes, no) => {
                let holds = self.evaluate(condition)?.is_true();
                return self.run(if holds { yes } else { no });
            }
            Action::For(each) => return self.run_loop(each),
            Action::Set(target, expr) => {
                let value = self.evaluate(expr)?;
                self.assign(target, value)?;
            }
            Action::With(assignments, scope) => {
                for (target, expr) in assignments {
                    let value = self.evaluate(expr)?;
                    self.assign(target, value)?;
                }
                return self.enter(scope);
            }
            Action::Generation(scope) => {
                let mut text = self.capture(scope)?;
                text.tag();
                self.print(&text.into())?;
            }
            Action::Continue => return Ok(Flow::Continue),
            Action::Break => return Ok(Flow::Break),
        }
        Ok(Flow::Next)
    }

    pub fn assign(&mut self, target: &'a Target, mut value: Value<'a>) -> Outcome<()> {
        match target {
            Target::Variable(slot) => self.slots[*slot] = value,
            Target::Attribute(slot, name) => {
                let Value::Namespace(namespace) = self.slots[*slot] else {
                    return Err(self.slots[*slot].is_not("a namespace"));
                };
                if let (Value::Str(Text::Shared(text)), Some(turn)) = (&mut value, self.place.turn)
                {
                    self.budget.read(text.size())?;
                    Rc::make_mut(text).store_in(turn);
                }
                self.num_writes += 1;
                self.set_attribute(namespace, name.as_str().into(), value)?;
            }
            Target::Unpack(targets) => {
                let values = value.iterate(self.budget)?;
                if values.items.len() != targets.len() {
                    let (found, expected) = (values.items.len(), targets.len());
                    return Err(Fault::failed(format!(
                        "expected {expected} values, found {found}"
                    )));
                }
                for (target, value) in targets.iter().zip(&values.items) {
                    self.assign(target, value.clone())?;
                }
            }
        }
        Ok(())
    }

    pub fn set_attribute(&mut self, of: usize, name: Text<'a>, value: Value<'a>) -> Outcome<()> {
        if name.as_str().starts_with('_') {
            return Err(Fault::failed("a namespace's attribute cannot start with `_`"));
        }
        let attributes = &mut self.namespaces[of];
        self.budget.steps(attributes.len() / 4)?;
        match attributes.iter_mut().find(|(known, _)| known.as_str() == name.as_str()) {
            Some(attribute) => attribute.1 = value,
            None => attributes.push((name, value)),
        }
        Ok(())
    }

    #[inline]
    pub fn evaluate(&mut self, expr: &'a Expr) -> Outcome<Value<'a>> {
        match expr {
            Expr::Variable(slot) => Ok(self.slots[*slot].clone()),
            Expr::Str(text) => Ok(text.as_str().into()),
            _ => self.deeper(|this| this.evaluate_compound(expr)),
        }
    }

    fn evaluate_compound(&mut self, expr: &'a Expr) -> Outcome<Value<'a>> {
        Ok(match expr {
            Expr::Variable(_) | Expr::Str(_) => self.evaluate(expr)?,
            Expr::Undefined => Value::Undefined,
            Expr::None => Value::None,
            Expr::Bool(flag) => Value::Bool(*flag),
            Expr::Int(number) => Value::int(*number),
            Expr::Float(number) => Value::Float(*number),
            Expr::Attribute(of, name) => {
                let of = self.evaluate(of)?;
                self.attribute(&of, name)?
            }
            Expr::Item(operands) => {
                let (of, key) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                let item = self.item(&of, &key)?;
                if matches!(operands[1], Expr::Variable(slot) if self.place.counter == Some(slot)) {
                    self.begin_turn(&item);
                }
                item
            }
            Expr::Not(operand) => Value::Bool(!self.evaluate(operand)?.is_true()),
            Expr::Binary(operator, operands) => {
                let left = self.evaluate(&operands[0])?;
                match operator {
                    BinOpKind::ScAnd if !left.is_true() => left,
                    BinOpKind::ScOr if left.is_true() => left,
                    _ => {
                        let right = self.evaluate(&operands[1])?;
                        operators::binary(*operator, left, right, self.budget)?
                    }
                }
            }
            Expr::If(parts) => {
                let holds = self.evaluate(&parts[0])?.is_true();
                self.evaluate(&parts[if holds { 1 } else { 2 }])?
            }
            Expr::Test(test, operand, arguments) => {
                let (operand, arguments) = (self.evaluate(operand)?, self.arguments(arguments)?);
                Value::Bool(test(&operand, arguments, self.budget)?)
            }
            _ => self.evaluate_rare(expr)?,
        })
    }

    /// Kept apart so that the common expressions need only a small stack frame.
    #[inline(never)]
    fn evaluate_rare(&mut self, expr: &'a Expr) -> Outcome<Value<'a>> {
        match expr {
            Expr::List(items) => Value::list(self.evaluate_all(items)?),
            Expr::Tuple(items) => Value::sequence(Kind::Tuple, self.evaluate_all(items)?),
            Expr::Dict(entries) => {
                let mut pairs = Vec::with_capacity(entries.len());
                for (key, value) in entries {
                    pairs.push((self.evaluate(key)?, self.evaluate(value)?));
                }
                Value::built_dict(pairs, self.budget)
            }
            Expr::Slice(parts) => {
                let parts = self.evaluate_all(parts.as_slice())?;
                operators::slice(&parts[0], [&parts[1], &parts[2], &parts[3]], self.budget)
            }
            Expr::Negate(operand) => operators::negate(&self.evaluate(operand)?),
            Expr::Compare(first, steps) => {
                let mut left = self.evaluate(first)?;
                for (operator, right) in steps {
                    let right = self.evaluate(right)?;
                    if !operators::compare(*operator, &left, &right, self.budget)? {
                        return Ok(Value::Bool(false));
                    }
                    left = right;
                }
                Ok(Value::Bool(true))
            }
            Expr::Filter(filter, operand, arguments) => {
                let (operand, arguments) = (self.evaluate(operand)?, self.arguments(arguments)?);
                filter(self, operand, arguments)
            }
            Expr::Method(of, name, arguments) => {
                let (of, arguments) = (self.evaluate(of)?, self.arguments(arguments)?);
                match &of {
                    Value::Namespace(_) => self.call(&self.attribute(&of, name)?, arguments),
                    _ => methods::call(&of, name, arguments, self.budget),
                }
            }
            Expr::Call(callee, arguments) => {
                let (callee, arguments) = (self.evaluate(callee)?, self.arguments(arguments)?);
                self.call(&callee, arguments)
            }
            Expr::Capture(scope) => self.capture(scope).map(Value::from),
            Expr::Macro(definition) => Ok(Value::Macro(definition)),
            Expr::Unsupported(what) => Err(Fault::unsupported(what)),
            _ => self.evaluate_compound(expr),
        }
    }

    fn evaluate_all(&mut self, exprs: &'a [Expr]) -> Outcome<Vec<Value<'a>>> {
        self.budget.build_list(exprs.len())?;
        exprs.iter().map(|expr| self.evaluate(expr)).collect()
    }

    fn arguments(&mut self, arguments: &'a [Argument]) -> Outcome<Arguments<'a>> {
        let mut all = Arguments::default();
        for argument in arguments {
            match argument {
                Argument::Positional(expr) => all.positional.push(self.evaluate(expr)?),
                Argument::Named(name, expr) => {
                    all.named.push((name.as_str().into(), self.evaluate(expr)?));
                }
                Argument::Spread(expr) => {
                    let values = self.evaluate(expr)?.iterate(self.budget)?;
                    all.positional.extend_from_slice(&values.items);
                }
                Argument::SpreadNamed(expr) => match self.evaluate(expr)? {
                    Value::Dict(dict) => {
                        for (name, value) in &dict.entries {
                            all.named.push((name.need_text()?, value.clone()));
                        }
                    }
                    other => return Err(other.is_not("a dict")),
                },
            }
            self.budget.build_list(all.positional.len() + all.named.len())?;
        }
        Ok(all)
    }

    fn call(&mut self, callee: &Value<'a>, arguments: Arguments<'a>) -> Outcome<Value<'a>> {
        match callee {
            Value::Function(function) => function.call(self, arguments),
            Value::Macro(definition) => {
                self.budget.build_list(definition.slots.len())?;
                let slots = definition.slots.iter();
                let saved: Vec<_> = slots.clone().map(|&s| mem::take(&mut self.slots[s])).collect();
                let text = self.call_macro(definition, arguments);
                slots.zip(saved).for_each(|(&slot, value)| self.slots[slot] = value);
                text.map(Value::from)
            }
            Value::Method => Err(Fault::unsupported("calling a method through a variable")),
            _ => Err(callee.is_not("something to call")),
        }
    }

    fn call_macro(&mut self, called: &'a Macro, mut arguments: Arguments<'a>) -> Outcome<Tracked> {
        if arguments.positional.len() > called.parameters.len() {
            return Err(Fault::failed(format!("too many arguments for `{}`", called.name)));
        }
        self.slots[called.caller] = arguments.take_named("caller").unwrap_or_default();
        for (name, slot, default) in &called.parameters {
            let given = arguments.take_first().or_else(|| arguments.take_named(name));
            self.slots[*slot] = match (given, default) {
                (None, Some(default)) => self.evaluate(default)?,
                (given, _) => given.unwrap_or_default(),
            };
        }
        match arguments.named.first() {
            Some((name, _)) => Err(unexpected(name)),
            None => self.capture(&called.scope),
        }
    }
}
