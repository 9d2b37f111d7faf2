//! The character classes of the split patterns, as the reference's regular expressions see them.

use std::sync::LazyLock;

use tokenizers::utils::SysRegex;

use crate::char_table::CharTable;

/// One bit for each character, so that a set of classes is a mask. The end of the text has none.
pub type Class = u8;

pub const UPPER: Class = 1;
pub const LOWER: Class = 1 << 1;
pub const CASELESS: Class = 1 << 2;
pub const MARK: Class = 1 << 3;
pub const NUMBER: Class = 1 << 4;
pub const SPACE: Class = 1 << 5;
pub const OTHER: Class = 1 << 6;
/// What the `Digits` step has cut out before the pattern runs.
pub const LONE_DIGIT: Class = 1 << 7;

pub const LETTER: Class = UPPER | LOWER | CASELESS;
pub const SYMBOL: Class = MARK | OTHER;

pub struct Classes {
    ascii: [Class; 128],
    table: CharTable<Class>,
}

impl Classes {
    pub fn new(has_lone_digits: bool) -> Self {
        Self::by(move |c| match c {
            _ if has_lone_digits && c.is_numeric() => LONE_DIGIT,
            'A'..='Z' => UPPER,
            'a'..='z' => LOWER,
            '0'..='9' => NUMBER,
            '\t'..='\r' | ' ' => SPACE,
            '\0'..='\x7f' => OTHER,
            _ => ask_reference(c),
        })
    }

    pub fn by(ask: impl Fn(char) -> Class + Send + Sync + 'static) -> Self {
        Self {
            ascii: std::array::from_fn(|byte| ask(byte as u8 as char)),
            table: CharTable::new(ask),
        }
    }

    /// The class of the character at `at`, and where the next one starts.
    #[inline(always)]
    pub fn at(&self, text: &str, at: usize) -> (Class, usize) {
        match text.as_bytes().get(at) {
            None => (0, at),
            Some(&byte @ ..128) => (self.ascii[byte as usize], at + 1),
            Some(_) => {
                let c = text[at..].chars().next().unwrap_or_default();
                (*self.table.get(c), at + c.len_utf8())
            }
        }
    }

    /// The end of the run of `wanted` classes that starts at `at`.
    #[inline(always)]
    pub fn skip(&self, text: &str, mut at: usize, wanted: Class) -> usize {
        loop {
            match self.at(text, at) {
                (class, next) if class & wanted != 0 => at = next,
                _ => return at,
            }
        }
    }
}

fn ask_reference(c: char) -> Class {
    static EXPRESSIONS: LazyLock<[(SysRegex, Class); 6]> = LazyLock::new(|| {
        [
            (r"[\p{Lm}\p{Lo}]", CASELESS),
            (r"\p{Ll}", LOWER),
            (r"[\p{Lu}\p{Lt}]", UPPER),
            (r"\p{M}", MARK),
            (r"\p{N}", NUMBER),
            (r"\s", SPACE),
        ]
        .map(|(source, class)| (SysRegex::new(source).expect("a valid expression"), class))
    });
    let mut buffer = [0; 4];
    let text = c.encode_utf8(&mut buffer);
    let found =
        EXPRESSIONS.iter().find(|(expression, _)| expression.find_iter(text).next().is_some());
    found.map_or(OTHER, |&(_, class)| class)
}
