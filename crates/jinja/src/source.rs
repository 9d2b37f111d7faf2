//! Rewrites a template's source so that minijinja's parser reads it as Jinja2 does.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::{Fault, Outcome};

/// The parser has no `generation` tag, so the tag is rewritten as a filter block of this name.
pub(crate) const GENERATION: &str = "__generation";
/// The parser builds a chain like `a + b + c` as a tree as deep as the chain is long.
const MAX_TOKENS_PER_TAG: usize = 4000;
const MAX_BRANCHES: usize = 200;

pub(crate) fn syntax_fault(error: minijinja::Error) -> Fault {
    let fault = Fault::failed(error.detail().map_or_else(|| error.kind().to_string(), Into::into));
    match error.line() {
        Some(line) => fault.on_line(line as u16),
        None => fault,
    }
}

/// Rewrites the tokens that minijinja would reject, or read differently from Jinja2.
pub(crate) fn prepare(source: &str, syntax: &SyntaxConfig) -> Outcome<String> {
    let mut prepared = String::with_capacity(source.len());
    let (mut copied, mut tokens_in_tag, mut in_block) = (0, 0, false);
    let mut open_branches: Vec<usize> = Vec::new();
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
            // The parser reads a chain of `elif` by recursion, and sets no limit on it.
            Token::Ident(name @ ("if" | "elif" | "endif")) if names_block => {
                match name {
                    "if" => open_branches.push(open_branches.last().unwrap_or(&0) + 1),
                    "elif" => open_branches.last_mut().into_iter().for_each(|count| *count += 1),
                    _ => drop(open_branches.pop()),
                }
                if open_branches.last() > Some(&MAX_BRANCHES) {
                    return Err(
                        Fault::limit("200 levels of `if` and `elif`").on_line(span.start_line)
                    );
                }
                continue;
            }
            Token::String(_) => with_python_escapes(&source[range.clone()])
                .map_err(|fault| fault.on_line(span.start_line))?,
            // Jinja2 keeps the line break after `raw`.
            Token::TemplateData(text) if ends_with_raw_line(&source[..range.start]) => {
                format!("\n{text}")
            }
            _ => continue,
        };
        prepared.push_str(&source[copied..range.start]);
        prepared.push_str(&replacement);
        copied = range.end;
    }
    prepared.push_str(&source[copied..]);
    Ok(prepared)
}

fn ends_with_raw_line(source: &str) -> bool {
    let name = source.strip_suffix("%}\n").and_then(|tag| tag.trim_end().strip_suffix("raw"));
    name.is_some_and(|rest| rest.trim_end().trim_end_matches(['-', '+']).ends_with("{%"))
}

fn with_python_escapes(literal: &str) -> Outcome<String> {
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
            (Some(c @ ('N' | '\u{80}'..)), _) => {
                return Err(Fault::unsupported(format_args!("the escape `\\{c}`")));
            }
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
    Ok(rewritten + rest)
}
