//! Runs a [`Program`], noting for each byte of output the turn that printed it.

use std::mem;
use std::rc::Rc;

use jiff::civil::Date;
use minijinja::machinery::ast::BinOpKind;

use crate::arguments::{Arguments, unexpected};
use crate::functions::Function;
use crate::loops::LoopContext;
use crate::origin::{Origin, Text, Tracked};
use crate::print::to_text;
use crate::program::{Action, Argument, Expr, Macro, Scope, Slot, Statement, Target, Visibility};
use crate::replay::{ReadLog, Recording};
use crate::value::Kind;
use crate::{Budget, Fault, Outcome, Program, Value, filters, methods, operators};

/// The deepest nesting of statements, expressions and calls together. It fits a 2 MiB stack.
const MAX_DEPTH: usize = 1000;

/// How a render shares work with other renders of the same chat.
pub enum Reuse<'a, 'b> {
    /// The render neither records nor replays.
    Nothing,
    /// The render fills this recording for later renders.
    Record(&'b mut Recording<'a>),
    /// The render copies the loop iterations that have not changed from this recording.
    Replay(&'b Recording<'a>),
}

/// Renders `program`, and returns the text with the origin of each byte.
///
/// `variable` is called once for each of [`Program::global_names`], with its index and name, and
/// returns `None` to leave it undefined. `date` is the date that `strftime_now` prints.
/// `expected_bytes` is only the initial capacity of the output.
pub fn render<'a>(
    program: &'a Program,
    mut variable: impl FnMut(usize, &str) -> Outcome<Option<Value<'a>>>,
    date: Date,
    budget: &Budget,
    expected_bytes: usize,
    reuse: Reuse<'a, '_>,
) -> Outcome<Tracked> {
    let mut slots = vec![Value::Undefined; program.num_slots];
    for (number, global) in program.globals.iter().enumerate() {
        let name = global.name.as_str();
        let given = variable(number, name)?.or_else(|| Function::named(name).map(Value::Function));
        slots[global.slot] = match (given, global.visibility) {
            (None, _) | (_, Visibility::Hidden) => continue,
            (Some(value), Visibility::Visible) => value,
            (Some(_), Visibility::Uncertain) => {
                let what = format_args!("setting `{name}` after a block within has used it");
                return Err(Fault::unsupported(what));
            }
        };
    }
    let (recording, earlier) = match reuse {
        Reuse::Nothing => (None, None),
        Reuse::Record(recording) => (Some(recording), None),
        Reuse::Replay(earlier) => (None, Some(earlier)),
    };
    let mut machine = Machine {
        budget,
        date,
        namespaces: Vec::new(),
        slots,
        output: Tracked::with_capacity(expected_bytes, 16 + expected_bytes / 32),
        is_capturing: false,
        depth: 0,
        loop_number: 0,
        num_writes: 0,
        loop_context: LoopContext::default(),
        reads: ReadLog::default(),
        spare_terms: Vec::new(),
        recording,
        earlier,
    };
    machine.run(&program.body)?;
    if let Some(recording) = machine.recording {
        recording.output = machine.output.clone();
    }
    Ok(machine.output)
}

pub(crate) type Namespace<'a> = Vec<(Text<'a>, Value<'a>)>;

pub(crate) struct Machine<'a, 'b> {
    pub budget: &'b Budget,
    pub date: Date,
    pub namespaces: Vec<Namespace<'a>>,
    /// The variables. Read them through [`Self::variable`], so that a recording knows what an
    /// iteration depends on.
    pub slots: Vec<Value<'a>>,
    pub output: Tracked,
    /// Whether `output` is collecting the text of a macro or block, and not that of the template.
    pub is_capturing: bool,
    depth: usize,
    pub loop_number: u16,
    /// How often an attribute of a namespace has been set.
    pub num_writes: usize,
    pub loop_context: LoopContext,
    pub reads: ReadLog,
    /// An empty buffer that is reused, so that printing `a + b + c` does not allocate.
    pub spare_terms: Vec<Text<'a>>,
    pub recording: Option<&'b mut Recording<'a>>,
    pub earlier: Option<&'b Recording<'a>>,
}

#[derive(PartialEq)]
pub(crate) enum Flow {
    Next,
    Continue,
    Break,
}

impl<'a> Machine<'a, '_> {
    #[inline]
    pub(crate) fn variable(&self, slot: Slot) -> &Value<'a> {
        self.reads.note(slot);
        &self.slots[slot]
    }

    #[inline]
    pub(crate) fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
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

    pub(crate) fn enter(&mut self, scope: &'a Scope) -> Outcome<Flow> {
        self.budget.steps(1 + scope.inherited.len() / 4)?;
        for &(inner, outer) in &scope.inherited {
            self.slots[inner] = self.variable(outer).clone();
        }
        self.run(&scope.body)
    }

    fn capture(&mut self, scope: &'a Scope) -> Outcome<Tracked> {
        let outer = mem::take(&mut self.output);
        let was_capturing = mem::replace(&mut self.is_capturing, true);
        let flow = self.enter(scope);
        self.is_capturing = was_capturing;
        let captured = mem::replace(&mut self.output, outer);
        if flow? != Flow::Next {
            return Err(Fault::unsupported("`break` or `continue` out of a block of text"));
        }
        Ok(captured)
    }

    pub(crate) fn print(&mut self, text: &Text) -> Outcome<()> {
        self.budget.read(text.size())?;
        self.output.print(text, self.loop_context.turn);
        self.budget.fits(self.output.size())
    }

    fn act(&mut self, action: &'a Action) -> Outcome<Flow> {
        match action {
            Action::Raw(text) => {
                self.budget.read(text.len())?;
                self.output
                    .push(text, Origin { turn: self.loop_context.turn, ..Origin::default() });
                self.budget.fits(self.output.size())?;
            }
            Action::Print(sum @ Expr::Binary(BinOpKind::Add, _)) => self.print_sum(sum)?,
            Action::Print(expr) => {
                let text = to_text(self.evaluate(expr)?, self.budget)?;
                self.print(&text)?;
            }
            Action::If(condition, yes, no) => {
                let holds = self.holds(condition)?;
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

    pub(crate) fn assign(&mut self, target: &'a Target, mut value: Value<'a>) -> Outcome<()> {
        match target {
            Target::Variable(slot) => self.slots[*slot] = value,
            Target::Attribute(slot, name) => {
                let Value::Namespace(namespace) = *self.variable(*slot) else {
                    return Err(self.slots[*slot].is_not("a namespace"));
                };
                if let (Value::Str(Text::Shared(text)), Some(turn)) =
                    (&mut value, self.loop_context.turn)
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

    pub(crate) fn set_attribute(
        &mut self,
        of: usize,
        name: Text<'a>,
        value: Value<'a>,
    ) -> Outcome<()> {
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
    pub(crate) fn evaluate(&mut self, expr: &'a Expr) -> Outcome<Value<'a>> {
        match expr {
            Expr::Str(text) => Ok(text.as_str().into()),
            Expr::Int(number) => self.budget.steps(1).map(|()| Value::int(*number)),
            Expr::Binary(BinOpKind::Add | BinOpKind::Sub, _)
                if let Some((number, num_steps)) = self.index_value(expr) =>
            {
                self.budget.steps(num_steps).map(|()| Value::int(number))
            }
            _ if let Some(value) = self.borrow(expr) => Ok(value.clone()),
            _ => self.deeper(|this| this.evaluate_compound(expr)),
        }
    }

    fn evaluate_compound(&mut self, expr: &'a Expr) -> Outcome<Value<'a>> {
        Ok(match expr {
            Expr::Variable(_) | Expr::Str(_) | Expr::Int(_) => self.evaluate(expr)?,
            Expr::Undefined => Value::Undefined,
            Expr::None => Value::None,
            Expr::Bool(flag) => Value::Bool(*flag),
            Expr::Float(number) => Value::Float(*number),
            Expr::Attribute(of, name) => {
                let of = self.evaluate(of)?;
                self.attribute(&of, name)?
            }
            Expr::Field(slot, name) => self.attribute(self.variable(*slot), name)?,
            Expr::Length(slot) => filters::length(self, self.variable(*slot))?,
            Expr::Item(operands) => {
                let item = self.evaluate_item(operands)?;
                if let Expr::Variable(slot) = operands[1]
                    && self.loop_context.counter == Some(slot)
                {
                    self.begin_turn(&item);
                }
                item
            }
            Expr::Not(operand) => Value::Bool(!self.holds(operand)?),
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
                let holds = self.holds(&parts[0])?;
                self.evaluate(&parts[if holds { 1 } else { 2 }])?
            }
            Expr::Test(test, operand, arguments) => {
                let (operand, arguments) = (self.evaluate(operand)?, self.arguments(arguments)?);
                Value::Bool(test(&operand, arguments, self.budget)?)
            }
            _ => self.evaluate_rare(expr)?,
        })
    }

    #[inline(never)]
    fn evaluate_item(&mut self, [of, key]: &'a [Expr; 2]) -> Outcome<Value<'a>> {
        if let Expr::Variable(slot) = *of {
            let (of, key) = (self.slots[slot].clone(), self.evaluate(key)?);
            self.reads.note_item(slot, &of, &key);
            return self.item(&of, &key);
        }
        let (of, key) = (self.evaluate(of)?, self.evaluate(key)?);
        self.item(&of, &key)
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

    #[inline]
    fn arguments(&mut self, arguments: &'a [Argument]) -> Outcome<Arguments<'a>> {
        if arguments.is_empty() { Ok(Arguments::default()) } else { self.some_arguments(arguments) }
    }

    fn some_arguments(&mut self, arguments: &'a [Argument]) -> Outcome<Arguments<'a>> {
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
