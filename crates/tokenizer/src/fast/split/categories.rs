//! The classes of characters that the well-known split patterns tell apart. Each is one bit, so a
//! set of them is a mask.

use std::sync::LazyLock;

use tokenizers::utils::SysRegex;

use crate::fast::classes::Class;

pub(crate) const UPPER: Class = 1;
pub(crate) const LOWER: Class = 1 << 1;
pub(crate) const CASELESS: Class = 1 << 2;
pub(crate) const MARK: Class = 1 << 3;
pub(crate) const NUMBER: Class = 1 << 4;
pub(crate) const SPACE: Class = 1 << 5;
pub(crate) const OTHER: Class = 1 << 6;
/// Characters that a pattern splits off before anything else, such as Han characters for Kimi.
pub(crate) const APART: Class = 1 << 7;

pub(crate) const LETTER: Class = UPPER | LOWER | CASELESS;
pub(crate) const SYMBOL: Class = MARK | OTHER;

/// The class of `c` according to the reference's regular expressions. It is never [`APART`].
pub(crate) fn category(c: char) -> Class {
    static EXPRESSIONS: LazyLock<[(SysRegex, Class); 6]> = LazyLock::new(|| {
        [
            (r"[\p{Lm}\p{Lo}]", CASELESS),
            (r"\p{Ll}", LOWER),
            (r"[\p{Lu}\p{Lt}]", UPPER),
            (r"\p{M}", MARK),
            (r"\p{N}", NUMBER),
            (r"\s", SPACE),
        ]
        .map(|(source, class)| (compile(source), class))
    });
    match c {
        'A'..='Z' => UPPER,
        'a'..='z' => LOWER,
        '0'..='9' => NUMBER,
        '\t'..='\r' | ' ' => SPACE,
        '\0'..='\x7f' => OTHER,
        _ => EXPRESSIONS.iter().find(|it| matches(&it.0, c)).map_or(OTHER, |it| it.1),
    }
}

/// Compiles an expression of our own.
pub(crate) fn compile(source: &str) -> SysRegex {
    SysRegex::new(source).expect("a valid expression")
}

pub(crate) fn matches(expression: &SysRegex, c: char) -> bool {
    expression.find_iter(c.encode_utf8(&mut [0; 4])).next().is_some()
}
