//! A compiled template: its syntax tree, with every variable resolved to a numbered slot.

use minijinja::machinery::ast::{BinOpKind, CompareOpKind};

use crate::filters::Filter;
use crate::predicates::Predicate;

pub(crate) type Slot = usize;

/// A compiled template, which [`render`](crate::render) runs.
pub struct Program {
    pub(crate) body: Vec<Statement>,
    pub(crate) num_slots: usize,
    /// The top-level variables, which the caller may give values.
    pub(crate) globals: Vec<Global>,
    /// Whether the template has a `{% generation %}` block.
    pub has_generation_tags: bool,
}

impl Program {
    /// Whether the template reads or sets a global variable of this name.
    pub fn mentions(&self, variable: &str) -> bool {
        self.global_names().any(|name| name == variable)
    }

    /// The names of the global variables, in the order in which a render asks for their values.
    pub fn global_names(&self) -> impl Iterator<Item = &str> {
        self.globals.iter().map(|global| global.name.as_str())
    }
}

pub(crate) struct Global {
    pub name: String,
    pub slot: Slot,
    pub visibility: Visibility,
}

/// Whether the template would see the caller's value of a variable under Jinja2.
#[derive(Clone, Copy)]
pub(crate) enum Visibility {
    Visible,
    Hidden,
    Uncertain,
}

/// Statements with variables of their own.
pub(crate) struct Scope {
    /// Each variable set in the scope, and the outer variable whose value it starts with.
    pub inherited: Vec<(Slot, Slot)>,
    pub body: Vec<Statement>,
}

pub(crate) struct Statement {
    pub line: u16,
    pub action: Action,
}

pub(crate) enum Action {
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

pub(crate) struct ForLoop {
    pub target: Target,
    pub items: Expr,
    pub condition: Option<Expr>,
    /// The slot of `loop`.
    pub state: Slot,
    pub scope: Scope,
    pub otherwise: Scope,
}

pub(crate) enum Target {
    Variable(Slot),
    Attribute(Slot, String),
    Unpack(Vec<Target>),
}

/// A compiled `{% macro %}`, or the body of a `{% call %}` block.
pub struct Macro {
    pub(crate) name: String,
    pub(crate) parameters: Vec<(String, Slot, Option<Expr>)>,
    /// The slot of `caller`.
    pub(crate) caller: Slot,
    pub(crate) scope: Scope,
    /// All slots of the macro and its inner scopes, which a recursive call must save and restore.
    pub(crate) slots: Vec<Slot>,
}

pub(crate) enum Expr {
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
    /// `variable.name`, where `name` is not the name of a dict method.
    Field(Slot, String),
    /// `variable|length`.
    Length(Slot),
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
    /// The text that these statements print, as in `{% set x %}...{% endset %}`.
    Capture(Scope),
    Macro(Box<Macro>),
    /// A construct that is not implemented. It fails only when it is evaluated, because many
    /// templates have such constructs in branches that never run.
    Unsupported(String),
}

pub(crate) enum Argument {
    Positional(Expr),
    Named(String, Expr),
    Spread(Expr),
    SpreadNamed(Expr),
}
