//! Template source to a [`Program`].

use minijinja::machinery::{ast, parse};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;

use crate::program::{Action, Argument, Expr, ForLoop, Macro, Scope, Slot, Statement, Target};
use crate::scopes::{Scopes, names_in_target, names_set_by};
use crate::source::{GENERATION, prepare, syntax_fault};
use crate::{Fault, Outcome, Program, filters, methods, predicates};

const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 200;

/// Compiles a template with transformers' settings: `trim_blocks`, `lstrip_blocks`, `break` and
/// `continue`, and the `{% generation %}` tag.
pub fn compile(source: &str) -> Outcome<Program> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(Fault::limit("1 MiB of source"));
    }
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    let syntax = syntax.map_err(syntax_fault)?;
    let source = prepare(&source.replace("\r\n", "\n").replace('\r', "\n"), &syntax)?;
    let tree = parse(&source, "template", syntax).map_err(syntax_fault)?;
    let mut compiler = Compiler::default();
    let body = match &tree {
        ast::Stmt::Template(template) => compiler.statements(&template.children)?,
        other => vec![compiler.statement(other)?],
    };
    let Compiler { scopes, has_generation_tags, .. } = compiler;
    Ok(Program {
        body,
        num_slots: scopes.num_slots,
        globals: scopes.globals(),
        has_generation_tags,
    })
}

#[derive(Default)]
struct Compiler<'s> {
    scopes: Scopes<'s>,
    depth: usize,
    has_generation_tags: bool,
}

impl<'s> Compiler<'s> {
    /// Compiles `body` in a new scope that defines the names in `bound`, such as a loop's target.
    /// `inside` is called in that scope before the body is compiled.
    fn scope<T>(
        &mut self,
        bound: &[&'s str],
        body: &[ast::Stmt<'s>],
        inside: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<(Scope, T)> {
        let mut names = Vec::new();
        names_set_by(body, &mut names);
        let inherited = self.scopes.open(bound, &names);
        let extra = inside(self)?;
        let body = self.statements(body)?;
        self.scopes.close();
        Ok((Scope { inherited, body }, extra))
    }

    fn plain_scope(&mut self, body: &[ast::Stmt<'s>]) -> Outcome<Scope> {
        Ok(self.scope(&[], body, |_| Ok(()))?.0)
    }

    fn statements(&mut self, body: &[ast::Stmt<'s>]) -> Outcome<Vec<Statement>> {
        body.iter().map(|statement| self.statement(statement)).collect()
    }

    fn statement(&mut self, statement: &ast::Stmt<'s>) -> Outcome<Statement> {
        use ast::Stmt as S;
        let (span, action) = match statement {
            S::EmitRaw(s) => (s.span(), Action::Raw(s.raw.into())),
            S::EmitExpr(s) => (s.span(), Action::Print(self.expr(&s.expr)?)),
            S::IfCond(s) => {
                let condition = self.expr(&s.expr)?;
                self.scopes.open_if();
                let (yes, no) = (self.statements(&s.true_body)?, self.statements(&s.false_body)?);
                self.scopes.close_if();
                (s.span(), Action::If(condition, yes, no))
            }
            S::ForLoop(s) => (s.span(), self.for_loop(s)?),
            S::Set(s) => {
                let value = self.expr(&s.expr)?;
                (s.span(), Action::Set(self.target(&s.target)?, value))
            }
            S::SetBlock(s) => {
                let value = self.filtered_capture(s.filter.as_ref(), &s.body)?;
                (s.span(), Action::Set(self.target(&s.target)?, value))
            }
            S::WithBlock(s) => (s.span(), self.with_block(s)?),
            S::FilterBlock(s) => match &s.filter {
                ast::Expr::Filter(filter) if filter.name == GENERATION => {
                    self.has_generation_tags = true;
                    (s.span(), Action::Generation(self.plain_scope(&s.body)?))
                }
                filter => (s.span(), Action::Print(self.filtered_capture(Some(filter), &s.body)?)),
            },
            S::Macro(s) => {
                let target = Target::Variable(self.scopes.resolve_to_set(s.name));
                (s.span(), Action::Set(target, self.macro_definition(s)?))
            }
            S::CallBlock(s) => {
                let caller = self.macro_definition(&s.macro_decl)?;
                let mut arguments = self.arguments(&s.call.args)?;
                arguments.push(Argument::Named("caller".into(), caller));
                (s.span(), Action::Print(Expr::Call(self.boxed(&s.call.expr)?, arguments)))
            }
            S::Continue(s) => (s.span(), Action::Continue),
            S::Break(s) => (s.span(), Action::Break),
            _ => {
                let tags = "`block`, `extends`, `include`, `import`, `do` or `autoescape`";
                return Err(Fault::unsupported(format_args!("a tag such as {tags}")));
            }
        };
        Ok(Statement { line: span.start_line, action })
    }

    fn for_loop(&mut self, source: &ast::ForLoop<'s>) -> Outcome<Action> {
        if source.recursive {
            return Ok(Action::Print(Expr::Unsupported("a recursive loop".into())));
        }
        let items = self.expr(&source.iter)?;
        let mut bound = vec!["loop"];
        names_in_target(&source.target, &mut bound);
        let (scope, (target, state)) = self.scope(&bound, &source.body, |this| {
            Ok((this.target(&source.target)?, this.scopes.resolve("loop")))
        })?;
        // The condition sees the loop's target, but not `loop` or what the body sets.
        let mut slots = Vec::new();
        target.collect_slots(&mut slots);
        self.scopes.reopen(bound[1..].iter().copied().zip(slots));
        let condition = source.filter_expr.as_ref().map(|e| self.expr(e)).transpose()?;
        self.scopes.close();
        let otherwise = self.plain_scope(&source.else_body)?;
        Ok(Action::For(Box::new(ForLoop { target, items, condition, state, scope, otherwise })))
    }

    fn with_block(&mut self, source: &ast::WithBlock<'s>) -> Outcome<Action> {
        let mut bound = Vec::new();
        source.assignments.iter().for_each(|(target, _)| names_in_target(target, &mut bound));
        let values = self.exprs(source.assignments.iter().map(|(_, value)| value))?;
        let (scope, targets) = self.scope(&bound, &source.body, |this| {
            source.assignments.iter().map(|(to, _)| this.target(to)).collect::<Outcome<Vec<_>>>()
        })?;
        Ok(Action::With(targets.into_iter().zip(values).collect(), scope))
    }

    fn macro_definition(&mut self, source: &ast::Macro<'s>) -> Outcome<Expr> {
        let mut bound = vec!["caller"];
        source.args.iter().for_each(|argument| names_in_target(argument, &mut bound));
        let first_slot = self.scopes.local_slots.len();
        let num_required = source.args.len().saturating_sub(source.defaults.len());
        let (scope, (parameters, caller)) = self.scope(&bound, &source.body, |this| {
            let mut parameters = Vec::new();
            for (i, &name) in bound[1..].iter().enumerate() {
                let default = i.checked_sub(num_required).and_then(|i| source.defaults.get(i));
                let default = default.map(|default| this.expr(default)).transpose()?;
                parameters.push((name.to_owned(), this.scopes.resolve(name), default));
            }
            Ok((parameters, this.scopes.resolve("caller")))
        })?;
        let (name, slots) = (source.name.into(), self.scopes.local_slots[first_slot..].to_vec());
        Ok(Expr::Macro(Box::new(Macro { name, parameters, caller, scope, slots })))
    }

    /// Compiles a block whose output goes through a chain of filters, as in
    /// `{% filter trim|upper %}`. The innermost filter has no operand in the syntax tree, and gets
    /// the block's output.
    fn filtered_capture(
        &mut self,
        filter: Option<&ast::Expr<'s>>,
        body: &[ast::Stmt<'s>],
    ) -> Outcome<Expr> {
        match filter {
            Some(ast::Expr::Filter(filter)) => self.deeper(|this| {
                let operand = this.filtered_capture(filter.expr.as_ref(), body)?;
                this.filter(filter, operand)
            }),
            _ => Ok(Expr::Capture(self.plain_scope(body)?)),
        }
    }

    fn filter(&mut self, source: &ast::Filter<'s>, operand: Expr) -> Outcome<Expr> {
        if let (Expr::Variable(slot), "length", []) = (&operand, source.name, &source.args[..]) {
            return Ok(Expr::Length(*slot));
        }
        Ok(match filters::named(source.name) {
            Some(filter) => Expr::Filter(filter, operand.into(), self.arguments(&source.args)?),
            None => Expr::Unsupported(format!("the filter `{}`", source.name)),
        })
    }

    fn target(&mut self, target: &ast::Expr<'s>) -> Outcome<Target> {
        let mut unpack = |items: &[ast::Expr<'s>]| {
            items.iter().map(|item| self.target(item)).collect::<Outcome<_>>().map(Target::Unpack)
        };
        match target {
            ast::Expr::List(list) => unpack(&list.items),
            ast::Expr::Tuple(tuple) => unpack(&tuple.items),
            ast::Expr::Var(variable) => {
                Ok(Target::Variable(self.scopes.resolve_to_set(variable.id)))
            }
            ast::Expr::GetAttr(get) if let ast::Expr::Var(variable) = &get.expr => {
                Ok(Target::Attribute(self.scopes.resolve(variable.id), get.name.into()))
            }
            _ => Err(Fault::failed("cannot assign to this").on_line(target.span().start_line)),
        }
    }

    fn arguments(&mut self, arguments: &[ast::CallArg<'s>]) -> Outcome<Vec<Argument>> {
        let compile = |argument: &ast::CallArg<'s>| {
            Ok(match argument {
                ast::CallArg::Pos(value) => Argument::Positional(self.expr(value)?),
                ast::CallArg::Kwarg(name, value) => {
                    Argument::Named((*name).into(), self.expr(value)?)
                }
                ast::CallArg::PosSplat(value) => Argument::Spread(self.expr(value)?),
                ast::CallArg::KwargSplat(value) => Argument::SpreadNamed(self.expr(value)?),
            })
        };
        arguments.iter().map(compile).collect()
    }

    fn deeper(&mut self, compile: impl FnOnce(&mut Self) -> Outcome<Expr>) -> Outcome<Expr> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Fault::limit("200 levels in one expression"));
        }
        let compiled = compile(self);
        self.depth -= 1;
        compiled
    }

    fn exprs<'e>(&mut self, all: impl IntoIterator<Item = &'e ast::Expr<'s>>) -> Outcome<Vec<Expr>>
    where
        's: 'e,
    {
        all.into_iter().map(|expr| self.expr(expr)).collect()
    }

    fn boxed(&mut self, expr: &ast::Expr<'s>) -> Outcome<Box<Expr>> {
        self.expr(expr).map(Box::new)
    }

    fn expr_or(&mut self, expr: &Option<ast::Expr<'s>>, absent: Expr) -> Outcome<Expr> {
        expr.as_ref().map_or(Ok(absent), |expr| self.expr(expr))
    }

    fn expr(&mut self, expr: &ast::Expr<'s>) -> Outcome<Expr> {
        self.deeper(|this| this.expr_here(expr)).map_err(|f| f.on_line(expr.span().start_line))
    }

    fn expr_here(&mut self, expr: &ast::Expr<'s>) -> Outcome<Expr> {
        use ast::Expr as E;
        Ok(match expr {
            E::Var(e)
                if matches!(e.id, "varargs" | "kwargs")
                    && !self.scopes.is_at_top()
                    && !self.scopes.is_local(e.id) =>
            {
                Expr::Unsupported(format!("a macro's `{}`", e.id))
            }
            E::Var(e) if e.id == "self" && !self.scopes.is_local(e.id) => {
                Expr::Unsupported("the variable `self`".into())
            }
            E::Var(e) => Expr::Variable(self.scopes.resolve(e.id)),
            E::Const(e) => constant(&e.value),
            E::List(e) => Expr::List(self.exprs(&e.items)?),
            E::Tuple(e) => Expr::Tuple(self.exprs(&e.items)?),
            E::Map(e) => {
                Expr::Dict(self.exprs(&e.keys)?.into_iter().zip(self.exprs(&e.values)?).collect())
            }
            E::GetAttr(e) => match self.expr(&e.expr)? {
                Expr::Variable(slot) if !methods::is_of_dict(e.name) => {
                    Expr::Field(slot, e.name.into())
                }
                of => Expr::Attribute(of.into(), e.name.into()),
            },
            E::GetItem(e) => {
                Expr::Item([self.expr(&e.expr)?, self.expr(&e.subscript_expr)?].into())
            }
            E::Slice(e) => Expr::Slice(Box::new([
                self.expr(&e.expr)?,
                self.expr_or(&e.start, Expr::None)?,
                self.expr_or(&e.stop, Expr::None)?,
                self.expr_or(&e.step, Expr::None)?,
            ])),
            E::UnaryOp(e) => match e.op {
                ast::UnaryOpKind::Not => Expr::Not(self.boxed(&e.expr)?),
                ast::UnaryOpKind::Neg => Expr::Negate(self.boxed(&e.expr)?),
            },
            E::BinOp(e) => Expr::Binary(e.op, [self.expr(&e.left)?, self.expr(&e.right)?].into()),
            E::Compare(e) => {
                let operands = self.exprs(e.ops.iter().map(|step| &step.expr))?;
                let steps = e.ops.iter().map(|step| step.op).zip(operands).collect();
                Expr::Compare(self.boxed(&e.expr)?, steps)
            }
            E::IfExpr(e) => Expr::If(Box::new([
                self.expr(&e.test_expr)?,
                self.expr(&e.true_expr)?,
                self.expr_or(&e.false_expr, Expr::Undefined)?,
            ])),
            E::Filter(e) => {
                let operand = self.expr_or(&e.expr, Expr::Undefined)?;
                self.filter(e, operand)?
            }
            E::Test(e) => match predicates::named(e.name) {
                Some(test) => Expr::Test(test, self.boxed(&e.expr)?, self.arguments(&e.args)?),
                None => Expr::Unsupported(format!("the test `{}`", e.name)),
            },
            E::Call(e) => match &e.expr {
                E::GetAttr(get) => {
                    Expr::Method(self.boxed(&get.expr)?, get.name.into(), self.arguments(&e.args)?)
                }
                callee => Expr::Call(self.boxed(callee)?, self.arguments(&e.args)?),
            },
        })
    }
}

impl Target {
    fn collect_slots(&self, slots: &mut Vec<Slot>) {
        match self {
            Self::Variable(slot) => slots.push(*slot),
            Self::Unpack(targets) => targets.iter().for_each(|target| target.collect_slots(slots)),
            Self::Attribute(..) => {}
        }
    }
}

fn constant(value: &minijinja::Value) -> Expr {
    let known = match value.kind() {
        ValueKind::None => Some(Expr::None),
        ValueKind::Bool => Some(Expr::Bool(value.is_true())),
        ValueKind::Number if value.is_integer() => value.as_i64().map(Expr::Int),
        ValueKind::Number => f64::try_from(value.clone()).ok().map(Expr::Float),
        _ => value.as_str().map(|text| Expr::Str(text.into())),
    };
    known.unwrap_or_else(|| Expr::Unsupported(format!("the constant `{value}`")))
}
