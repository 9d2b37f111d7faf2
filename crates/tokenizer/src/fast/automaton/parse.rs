//! Reads a regular expression in Oniguruma's syntax, as far as an automaton can run it.
//!
//! We read only the structure. Whatever matches one character, such as `[^\s\p{L}]`, is kept as
//! source text, and Oniguruma itself later says which characters those are.

const MAX_DEPTH: usize = 32;
const MAX_COUNT: usize = 512;
/// Each set has a bit in a `u128`.
const MAX_SETS: usize = 128;

pub(super) enum Tree {
    /// One character of the set with this number.
    Char(usize),
    /// A lookahead of one character, which must be in the set if `is_in`, and otherwise must not.
    Look {
        set: usize,
        is_in: bool,
    },
    Sequence(Vec<Tree>),
    /// The first of these that leads to a match.
    Choice(Vec<Tree>),
    Repeat {
        body: Box<Tree>,
        min: usize,
        max: Option<usize>,
        is_lazy: bool,
    },
}

impl Tree {
    fn has_look(&self) -> bool {
        match self {
            Self::Char(_) => false,
            Self::Look { .. } => true,
            Self::Sequence(all) | Self::Choice(all) => all.iter().any(Self::has_look),
            Self::Repeat { body, .. } => body.has_look(),
        }
    }

    pub(super) fn can_be_empty(&self) -> bool {
        match self {
            Self::Char(_) => false,
            Self::Look { .. } => true,
            Self::Sequence(all) => all.iter().all(Self::can_be_empty),
            Self::Choice(all) => all.iter().any(Self::can_be_empty),
            Self::Repeat { min, .. } => *min == 0,
        }
    }
}

/// The structure of `source`, and the expression of each of its sets. `None` if it has anything
/// else, such as a lookbehind or a backreference.
pub(super) fn parse(source: &str) -> Option<(Tree, Vec<String>)> {
    let mut parser = Parser { rest: source, sets: Vec::new(), depth: 0, caseless_depth: None };
    let tree = parser.choice()?;
    // Oniguruma tries `.*` only at the starts of lines, even where a lookahead before it rules
    // those out.
    let has_shortcut = parser.sets.iter().any(|it| it == "." || it == "(?i:.)") && tree.has_look();
    (parser.rest.is_empty() && !has_shortcut).then_some((tree, parser.sets))
}

struct Parser<'a> {
    rest: &'a str,
    sets: Vec<String>,
    depth: usize,
    /// The depth just inside `(?i:`.
    caseless_depth: Option<usize>,
}

impl Parser<'_> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn is_at_sequence_end(&self) -> bool {
        self.rest.is_empty() || self.rest.starts_with(['|', ')'])
    }

    fn choice(&mut self) -> Option<Tree> {
        let mut choices = Vec::new();
        loop {
            let mut sequence = Vec::new();
            while !self.is_at_sequence_end() {
                let item = self.item()?;
                sequence.push(self.repeated(item)?);
            }
            choices.push(Tree::Sequence(sequence));
            if !self.eat("|") {
                return Some(Tree::Choice(choices));
            }
        }
    }

    fn item(&mut self) -> Option<Tree> {
        if self.eat("$") {
            return Some(Tree::Look { set: self.number_of(r"[^\n]".into())?, is_in: false });
        }
        let is_in = self.eat("(?=");
        if is_in || self.eat("(?!") {
            let set = self.set()?;
            return self.eat(")").then_some(Tree::Look { set, is_in });
        }
        if !self.eat("(") {
            return self.set().map(Tree::Char);
        }
        let outer = self.caseless_depth;
        self.depth += 1;
        if self.eat("?i:") {
            self.caseless_depth = Some(self.depth);
        } else {
            self.eat("?:");
        }
        let inside = (self.depth <= MAX_DEPTH).then(|| self.choice())??;
        (self.depth, self.caseless_depth) = (self.depth - 1, outer);
        self.eat(")").then_some(inside)
    }

    /// `item` with the quantifier that follows it, if one does.
    fn repeated(&mut self, item: Tree) -> Option<Tree> {
        let signs = [("?", (0, Some(1))), ("*", (0, None)), ("+", (1, None))];
        let sign = signs.into_iter().find(|(sign, _)| self.eat(sign)).map(|(_, counts)| counts);
        let (min, max) = match sign {
            Some(counts) => counts,
            None if self.eat("{") => self.counts()?,
            None => return Some(item),
        };
        // After `{n,m}`, a `?` or `+` means something else. It is left for the next item to refuse.
        let is_lazy = sign.is_some() && self.eat("?");
        let is_possessive = sign.is_some() && !is_lazy && self.eat("+");
        let repeat = |body| Tree::Repeat { body: Box::new(body), min, max, is_lazy };
        if !is_possessive {
            return (!item.can_be_empty()).then(|| repeat(item));
        }
        // A possessive quantifier never backtracks, so it stops only at its maximum or before a
        // character that is not in the set.
        let Tree::Char(set) = item else { return None };
        let stop = Tree::Look { set, is_in: false };
        Some(match max {
            Some(_) => Tree::Choice(vec![item, stop]),
            None => Tree::Sequence(vec![repeat(item), stop]),
        })
    }

    /// Parses `{3}`, `{3,}` or `{1,3}`, after the opening brace.
    fn counts(&mut self) -> Option<(usize, Option<usize>)> {
        let (inside, rest) = self.rest.split_once('}')?;
        self.rest = rest;
        let count = |digits: &str| {
            digits.parse().ok().filter(|&count| count <= MAX_COUNT && !digits.starts_with('+'))
        };
        let (min, max) = inside.split_once(',').unwrap_or((inside, inside));
        let (min, max) = (count(min)?, if max.is_empty() { None } else { Some(count(max)?) });
        max.is_none_or(|max| min <= max).then_some((min, max))
    }

    fn set(&mut self) -> Option<usize> {
        let len = match self.rest.chars().next()? {
            '[' => brackets_len(self.rest)?,
            '\\' => escape_len(self.rest)?,
            '(' | ')' | '|' | '?' | '*' | '+' | '{' | '^' | '$' => return None,
            c => c.len_utf8(),
        };
        let (source, rest) = self.rest.split_at_checked(len)?;
        self.rest = rest;
        let Some(depth) = self.caseless_depth else { return self.number_of(source.into()) };
        // Without regard to case, `ss` also matches the one character `ß`, `fi` matches `ﬁ`, and a
        // set with `ß` matches two characters. Plain ASCII is safe unless more follows an `s` or an
        // `f`.
        let is_plain = source.is_ascii() && !source.contains(['\\', '^', ':']);
        let ends_text = self.depth == depth
            && self.is_at_sequence_end()
            && !self.rest.strip_prefix(')').is_some_and(|it| it.starts_with(['{', '+', '*']));
        let may_go_on = matches!(source, "s" | "S" | "f" | "F") && !ends_text;
        (is_plain && !may_go_on).then(|| self.number_of(format!("(?i:{source})")))?
    }

    fn number_of(&mut self, set: String) -> Option<usize> {
        if !self.sets.contains(&set) {
            self.sets.push(set.clone());
        }
        self.sets.iter().take(MAX_SETS).position(|it| *it == set)
    }
}

/// The length of the escape at the start of `source`, if it stands for one character.
fn escape_len(source: &str) -> Option<usize> {
    match source.as_bytes() {
        [_, b'p' | b'P' | b'x', b'{', ..] => {
            source.find('}').filter(|&end| !source[..end].contains(' ')).map(|end| end + 1)
        }
        [_, b'u', ..] => Some(6),
        [_, b'x', b'0'..=b'7', digit, ..] if digit.is_ascii_hexdigit() => Some(4),
        [_, letter, ..] if b"sSdDwWhHrntfv ".contains(letter) || letter.is_ascii_punctuation() => {
            Some(2)
        }
        _ => None,
    }
}

/// The length of the set in brackets at the start of `source`.
fn brackets_len(source: &str) -> Option<usize> {
    let (bytes, mut at, mut depth) = (source.as_bytes(), 0, 0);
    loop {
        match bytes.get(at..)? {
            // A `]` at the start of a set is a member or an error, depending on what follows.
            [] | [b'[', b']', ..] | [b'[', b'^', b']', ..] => return None,
            [b'\\', ..] => at += escape_len(source.get(at..)?)? - 1,
            [b'[', ..] => depth += 1,
            [b']', ..] if depth == 1 => return Some(at + 1),
            [b']', ..] => depth -= 1,
            _ => {}
        }
        at += 1;
    }
}
