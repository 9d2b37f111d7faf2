//! Template source to a [`Program`].

use std::collections::BTreeMap;

use minijinja::machinery::{Token, ast, parse, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;

use super::program::{Action, Argument, Expr, ForLoop, Macro, Scope, Slot, Statement, Target};
use super::{Fault, Outcome, Program, filters, predicates};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// The parser builds a chain like `a + b + c` as a tree as deep as the chain is long.
const MAX_TOKENS_PER_TAG: usize = 4000;
const MAX_DEPTH: usize = 200;
/// The parser knows no `generation` tag, so it is shown a filter block of this name.
const GENERATION: &str = "__generation";

pub(crate) fn compile(source: &str) -> Outcome<Program> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(Fault::limit("1 MiB of source"));
    }
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    let syntax = syntax.map_err(syntax_fault)?;
    let source = prepare(&source.replace("\r\n", "\n").replace('\r', "\n"), &syntax)?;
    let tree = parse(&source, "template", syntax).map_err(syntax_fault)?;
    let mut compiler = Compiler { scopes: vec![BTreeMap::new()], ..Compiler::default() };
    let body = match &tree {
        ast::Stmt::Template(template) => compiler.statements(&template.children)?,
        other => vec![compiler.statement(other)?],
    };
    let Compiler { scopes, num_slots, has_generation_tags, .. } = compiler;
    let globals = scopes.into_iter().flatten().map(|(name, slot)| (name.into(), slot)).collect();
    Ok(Program { body, num_slots, globals, has_generation_tags })
}

fn syntax_fault(error: minijinja::Error) -> Fault {
    let fault = Fault::failed(error.detail().map_or_else(|| error.kind().to_string(), Into::into));
    match error.line() {
        Some(line) => fault.on_line(line as u16),
        None => fault,
    }
}

/// Rewrites the tokens that minijinja would reject, or read differently from Jinja2.
fn prepare(source: &str, syntax: &SyntaxConfig) -> Outcome<String> {
    let mut prepared = String::with_capacity(source.len());
    let (mut copied, mut tokens_in_tag, mut in_block) = (0, 0, false);
    for token in tokenize(source, false, syntax.clone()) {
        let (token, span) = token.map_err(syntax_fault)?;
        let range = span.start_offset as usize..span.end_offset as usize;
        tokens_in_tag += 1;
        if tokens_in_tag > MAX_TOKENS_PER_TAG {
            return Err(Fault::limit("4,000 words and signs in one tag").on_line(span.start_line));
        }
        let names_block = in_block && tokens_in_tag == 1;
        let replacement = match token {
            Token::BlockStart | Token::VariableStart => {
                (tokens_in_tag, in_block) = (0, matches!(token, Token::BlockStart));
                continue;
            }
            Token::Ident("generation") if names_block => format!("filter {GENERATION}"),
            Token::Ident("endgeneration") if names_block => "endfilter".into(),
            Token::String(_) => with_python_escapes(&source[range.clone()]),
            _ => continue,
        };
        prepared.push_str(&source[copied..range.start]);
        prepared.push_str(&replacement);
        copied = range.end;
    }
    prepared.push_str(&source[copied..]);
    Ok(prepared)
}

fn with_python_escapes(literal: &str) -> String {
    let mut rewritten = String::new();
    let mut rest = literal;
    while let Some((before, after)) = rest.split_once('\\') {
        rewritten.push_str(before);
        let mut chars = after.chars();
        let escape = chars.next();
        rest = chars.as_str();
        let wide = || char::from_u32(u32::from_str_radix(rest.get(..8)?, 16).ok()?);
        match (escape, wide()) {
            (Some('/'), _) => rewritten.push_str(r"\\/"),
            (Some('a'), _) => rewritten.push('\x07'),
            (Some('v'), _) => rewritten.push('\x0b'),
            (Some('\n'), _) => {}
            (Some('U'), Some(wide)) => {
                for unit in wide.encode_utf16(&mut [0; 2]) {
                    rewritten.push_str(&format!("\\u{unit:04x}"));
                }
                rest = &rest[8..];
            }
            _ => rewritten.extend(['\\'].into_iter().chain(escape)),
        }
    }
    rewritten + rest
}

#[derive(Default)]
struct Compiler<'s> {
    scopes: Vec<BTreeMap<&'s str, Slot>>,
    num_slots: usize,
    local_slots: Vec<Slot>,
    depth: usize,
    has_generation_tags: bool,
}

impl<'s> Compiler<'s> {
    fn new_slot(&mut self) -> Slot {
        self.num_slots += 1;
        self.num_slots - 1
    }

    fn resolve(&mut self, name: &'s str) -> Slot {
        if let Some(&slot) = self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            return slot;
        }
        let slot = self.new_slot();
        self.scopes[0].insert(name, slot);
        slot
    }

    /// Compiles `body` as a scope that binds `bound` itself. `inside` runs in that scope first.
    fn scope<T>(
        &mut self,
        bound: &[&'s str],
        body: &[ast::Stmt<'s>],
        inside: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<(Scope, T)> {
        let mut names = bound.to_vec();
        names_set_by(body, &mut names);
        let (mut variables, mut inherited) = (BTreeMap::new(), Vec::new());
        for name in names {
            if !variables.contains_key(name) {
                let slot = self.new_slot();
                self.local_slots.push(slot);
                variables.insert(name, slot);
                if !bound.contains(&name) {
                    inherited.push((slot, self.resolve(name)));
                }
            }
        }
        self.scopes.push(variables);
        let extra = inside(self)?;
        let body = self.statements(body)?;
        self.scopes.pop();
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
                let (yes, no) = (self.statements(&s.true_body)?, self.statements(&s.false_body)?);
                (s.span(), Action::If(condition, yes, no))
            }
            S::ForLoop(s) => (s.span(), self.for_loop(s)?),
            S::Set(s) => (s.span(), Action::Set(self.target(&s.target)?, self.expr(&s.expr)?)),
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
                let target = Target::Variable(self.resolve(s.name));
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
            Ok((this.target(&source.target)?, this.resolve("loop")))
        })?;
        // The condition sees the loop's target, but not `loop` or what the body sets.
        let mut slots = Vec::new();
        target.collect_slots(&mut slots);
        self.scopes.push(bound[1..].iter().copied().zip(slots).collect());
        let condition = source.filter_expr.as_ref().map(|e| self.expr(e)).transpose()?;
        self.scopes.pop();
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
        let first_slot = self.local_slots.len();
        let num_required = source.args.len().saturating_sub(source.defaults.len());
        let (scope, (parameters, caller)) = self.scope(&bound, &source.body, |this| {
            let mut parameters = Vec::new();
            for (i, &name) in bound[1..].iter().enumerate() {
                let default = i.checked_sub(num_required).and_then(|i| source.defaults.get(i));
                let default = default.map(|default| this.expr(default)).transpose()?;
                parameters.push((name.to_owned(), this.resolve(name), default));
            }
            Ok((parameters, this.resolve("caller")))
        })?;
        let (name, slots) = (source.name.into(), self.local_slots[first_slot..].to_vec());
        Ok(Expr::Macro(Box::new(Macro { name, parameters, caller, scope, slots })))
    }

    /// A block's text, passed through a chain of filters whose innermost has no operand.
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
            ast::Expr::Var(variable) => Ok(Target::Variable(self.resolve(variable.id))),
            ast::Expr::GetAttr(get) if let ast::Expr::Var(variable) = &get.expr => {
                Ok(Target::Attribute(self.resolve(variable.id), get.name.into()))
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
            E::Var(e) if matches!(e.id, "varargs" | "kwargs") && self.scopes.len() > 1 => {
                match self.scopes.iter().rev().find_map(|scope| scope.get(e.id)) {
                    Some(&slot) => Expr::Variable(slot),
                    None => Expr::Unsupported(format!("a macro's `{}`", e.id)),
                }
            }
            E::Var(e) => Expr::Variable(self.resolve(e.id)),
            E::Const(e) => constant(&e.value),
            E::List(e) => Expr::List(self.exprs(&e.items)?),
            E::Tuple(e) => Expr::Tuple(self.exprs(&e.items)?),
            E::Map(e) => {
                Expr::Dict(self.exprs(&e.keys)?.into_iter().zip(self.exprs(&e.values)?).collect())
            }
            E::GetAttr(e) => Expr::Attribute(self.boxed(&e.expr)?, e.name.into()),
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

fn names_in_target<'s>(target: &ast::Expr<'s>, names: &mut Vec<&'s str>) {
    match target {
        ast::Expr::Var(variable) => names.push(variable.id),
        ast::Expr::List(list) => list.items.iter().for_each(|item| names_in_target(item, names)),
        ast::Expr::Tuple(all) => all.items.iter().for_each(|item| names_in_target(item, names)),
        _ => {}
    }
}

/// The variables that `body` sets in its own scope; `if` opens none.
fn names_set_by<'s>(body: &[ast::Stmt<'s>], names: &mut Vec<&'s str>) {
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
