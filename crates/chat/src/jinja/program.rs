//! A compiled template: its syntax tree, with every variable resolved to a numbered slot.

use minijinja::machinery::ast::{BinOpKind, CompareOpKind};

use super::filters::Filter;
use super::predicates::Predicate;

pub(super) type Slot = usize;

pub(crate) struct Program {
    pub(super) body: Vec<Statement>,
    pub(super) num_slots: usize,
    /// The top-level variables, which the caller may give values.
    pub(super) globals: Vec<Global>,
    pub has_generation_tags: bool,
}

impl Program {
    pub fn mentions(&self, variable: &str) -> bool {
        self.global_names().any(|name| name == variable)
    }

    pub fn global_names(&self) -> impl Iterator<Item = &str> {
        self.globals.iter().map(|global| global.name.as_str())
    }
}

pub(super) struct Global {
    pub name: String,
    pub slot: Slot,
    pub visibility: Visibility,
}

/// Whether Jinja2 would show the template the caller's value of a variable.
#[derive(Clone, Copy)]
pub(super) enum Visibility {
    Visible,
    Hidden,
    InDoubt,
}

/// Statements with variables of their own.
pub(super) struct Scope {
    /// Each variable set in the scope, and the outer variable whose value it starts with.
    pub inherited: Vec<(Slot, Slot)>,
    pub body: Vec<Statement>,
}

pub(super) struct Statement {
    pub line: u16,
    pub action: Action,
}

pub(super) enum Action {
    Raw(String),
    Print(Expr),
    If(Expr, Vec<Statement>, Vec<Statement>),
    For(Box<ForLoop>),
    Set(Target, Expr),
    With(Vec<(Target, Expr)>, Scope),
    Generation(Scope),
    Continue,
    Break,
}

pub(super) struct ForLoop {
    pub target: Target,
    pub items: Expr,
    pub condition: Option<Expr>,
    /// The slot of `loop`.
    pub state: Slot,
    pub scope: Scope,
    pub otherwise: Scope,
}

pub(super) enum Target {
    Variable(Slot),
    Attribute(Slot, String),
    Unpack(Vec<Target>),
}

pub(crate) struct Macro {
    pub(super) name: String,
    pub(super) parameters: Vec<(String, Slot, Option<Expr>)>,
    /// The slot of `caller`.
    pub(super) caller: Slot,
    pub(super) scope: Scope,
    /// All slots of the macro and its inner scopes, which a recursive call must put back.
    pub(super) slots: Vec<Slot>,
}

pub(super) enum Expr {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(String),
    Variable(Slot),
    List(Vec<Expr>),
    Tuple(Vec<Expr>),
    Dict(Vec<(Expr, Expr)>),
    Attribute(Box<Expr>, String),
    Item(Box<[Expr; 2]>),
    /// The value, then start, stop and step.
    Slice(Box<[Expr; 4]>),
    Not(Box<Expr>),
    Negate(Box<Expr>),
    Binary(BinOpKind, Box<[Expr; 2]>),
    Compare(Box<Expr>, Vec<(CompareOpKind, Expr)>),
    /// The condition, then both results.
    If(Box<[Expr; 3]>),
    Undefined,
    Filter(Filter, Box<Expr>, Vec<Argument>),
    Test(Predicate, Box<Expr>, Vec<Argument>),
    Method(Box<Expr>, String, Vec<Argument>),
    Call(Box<Expr>, Vec<Argument>),
    /// What these statements print.
    Capture(Scope),
    Macro(Box<Macro>),
    /// Fails if it is ever reached; many templates never reach their odd corners.
    Unsupported(String),
}

pub(super) enum Argument {
    Positional(Expr),
    Named(String, Expr),
    Spread(Expr),
    SpreadNamed(Expr),
}
