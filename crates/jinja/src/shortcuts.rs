//! Fast paths to evaluate what chat templates mostly consist of: conditions, arithmetic on the
//! positions of messages, and sums of strings that are printed.
//!
//! They avoid building values that are needed only for a moment. Each gives the result that
//! [`Machine::evaluate`] would give, and falls back on it for anything unusual.

use minijinja::machinery::ast::BinOpKind;

use crate::arguments::Arguments;
use crate::machine::Machine;
use crate::origin::Text;
use crate::print::to_text;
use crate::program::Expr;
use crate::value::Kind;
use crate::{Outcome, Value, operators};

impl<'a> Machine<'a, '_> {
    /// Whether `condition` is true.
    pub(crate) fn holds(&mut self, condition: &'a Expr) -> Outcome<bool> {
        match condition {
            Expr::Not(operand) => self.deeper(|this| Ok(!this.holds(operand)?)),
            Expr::Binary(BinOpKind::ScAnd, both) => {
                self.deeper(|this| Ok(this.holds(&both[0])? && this.holds(&both[1])?))
            }
            Expr::Binary(BinOpKind::ScOr, both) => {
                self.deeper(|this| Ok(this.holds(&both[0])? || this.holds(&both[1])?))
            }
            Expr::Binary(operator @ (BinOpKind::Eq | BinOpKind::Ne), both)
                if let Expr::Str(text) = &both[1]
                    && let Some(value) = self.borrow(&both[0]) =>
            {
                self.budget.steps(1)?;
                self.budget.read(value.size().min(text.len()))?;
                Ok(value.is_word(text) == matches!(operator, BinOpKind::Eq))
            }
            Expr::Test(test, operand, arguments)
                if arguments.is_empty()
                    && let Some(value) = self.borrow(operand) =>
            {
                self.budget.steps(1)?;
                test(value, Arguments::default(), self.budget)
            }
            _ if let Some(value) = self.borrow(condition) => Ok(value.is_true()),
            _ => self.evaluate(condition).map(|value| value.is_true()),
        }
    }

    /// A reference to the value of a variable, or of a field of a dict or namespace. For any other
    /// expression it returns `None` and charges no step.
    #[inline]
    pub(crate) fn borrow(&self, expr: &Expr) -> Option<&Value<'a>> {
        let (found, num_fields) = match expr {
            Expr::Variable(slot) => return Some(self.variable(*slot)),
            Expr::Field(slot, name) => match self.variable(*slot) {
                Value::Dict(dict) => (dict.field(name), dict.entries.len()),
                Value::Namespace(namespace) => {
                    let all = &self.namespaces[*namespace];
                    let found = all.iter().find(|(key, _)| key.as_str() == name);
                    (found.map(|(_, value)| value), all.len())
                }
                _ => return None,
            },
            _ => return None,
        };
        self.budget.steps(1 + num_fields / 8).ok()?;
        Some(found.unwrap_or(&Value::Undefined))
    }

    /// The value of an expression such as `messages|length - 1 - loop.index0`, and the steps that
    /// it takes. It has no side effects, so on `None` the caller can still evaluate the expression
    /// in the usual way.
    pub(crate) fn index_value(&self, expr: &Expr) -> Option<(i64, usize)> {
        let number = match expr {
            Expr::Int(number) => *number,
            Expr::Variable(slot) => match self.variable(*slot) {
                Value::Int(number) => return Some((number.get().try_into().ok()?, 0)),
                _ => return None,
            },
            Expr::Field(slot, name) => match (self.variable(*slot), name.as_str()) {
                (Value::Loop(state), "index0") => state.index.get() as i64,
                (Value::Loop(state), "index") => state.index.get() as i64 + 1,
                _ => return None,
            },
            Expr::Length(slot) => match self.variable(*slot) {
                Value::Sequence(all) if all.kind == Kind::List => all.items.len() as i64,
                _ => return None,
            },
            Expr::Binary(operator @ (BinOpKind::Add | BinOpKind::Sub), both) => {
                let (right, left) = (self.index_value(&both[1])?, self.index_value(&both[0])?);
                let number = match operator {
                    BinOpKind::Add => left.0.checked_add(right.0),
                    _ => left.0.checked_sub(right.0),
                };
                return Some((number?, 1 + left.1 + right.1));
            }
            _ => return None,
        };
        Some((number, 1))
    }

    /// Prints `a + b + ...`. Strings are printed one by one, in place of being joined first.
    #[inline(never)]
    pub(crate) fn print_sum(&mut self, sum: &'a Expr) -> Outcome<()> {
        let mut terms = std::mem::take(&mut self.spare_terms);
        match self.collect_terms(sum, &mut terms)? {
            Some(value) => self.print(&to_text(value, self.budget)?)?,
            None => terms.drain(..).try_for_each(|text| self.print(&text))?,
        }
        self.spare_terms = terms;
        Ok(())
    }

    /// Puts the terms in `terms` if all are plain strings. Otherwise it returns their sum.
    fn collect_terms(
        &mut self,
        sum: &'a Expr,
        terms: &mut Vec<Text<'a>>,
    ) -> Outcome<Option<Value<'a>>> {
        let (left, right) = match sum {
            Expr::Binary(BinOpKind::Add, both) => self.deeper(|this| {
                Ok((this.collect_terms(&both[0], terms)?, this.evaluate(&both[1])?))
            })?,
            first => (None, self.evaluate(first)?),
        };
        let add = |left, right| operators::add(left, right, self.budget);
        match (left, right) {
            (None, Value::Str(text)) => {
                terms.push(text);
                Ok(None)
            }
            (Some(left), right) => add(left, right).map(Some),
            (None, right) => {
                let mut all = terms.drain(..).map(Value::Str).chain([right]);
                all.next().map(|first| all.try_fold(first, add)).transpose()
            }
        }
    }
}
