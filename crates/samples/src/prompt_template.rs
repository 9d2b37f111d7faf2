//! Templates such as `Q: {question}\nA: {answer}`, which place any columns in one text.

use trainio_core::display::names;
use trainio_core::{Error, Result};

use crate::columns::Columns;
use crate::plain_text::PlainText;

pub(crate) const DEFAULT_TEMPLATE: &str = "{input} {output}";
pub(crate) const DEFAULT_LABEL: &str = "output";

#[derive(Debug, PartialEq)]
enum Piece {
    Literal(String),
    Column(String),
}

#[derive(Debug)]
pub(crate) struct PromptTemplate {
    pieces: Vec<Piece>,
    /// The piece at which the trained text starts.
    label_piece: usize,
}

impl PromptTemplate {
    /// Without a `label_key`, the label is `output` if the template has it, else its last column.
    pub(crate) fn parse(template: &str, label_key: Option<&str>) -> Result<Self> {
        let pieces = split(template)?;
        let columns = || {
            pieces.iter().enumerate().filter_map(|(index, piece)| match piece {
                Piece::Column(name) => Some((index, name)),
                Piece::Literal(_) => None,
            })
        };
        let label = label_key.unwrap_or(DEFAULT_LABEL);
        let named = columns().rfind(|(_, name)| *name == label);
        let Some((label_piece, _)) =
            named.or(columns().next_back().filter(|_| label_key.is_none()))
        else {
            let found = names(columns().map(|(_, name)| name));
            return Err(Error::usage(format!(
                "the prompt template has no `{{{label}}}`; it has {found}"
            ))
            .with_hint(
                "put the column to train on in the template, and name it with `--label-key`",
            ));
        };
        Ok(Self { pieces, label_piece })
    }

    pub(crate) fn fill(&self, columns: &Columns) -> Result<PlainText> {
        let mut filled = PlainText::default();
        for (index, piece) in self.pieces.iter().enumerate() {
            if index == self.label_piece {
                filled.start_label();
            }
            match piece {
                Piece::Literal(literal) => filled.text.push_str(literal),
                Piece::Column(name) => filled.push_value(&columns.text(name)?),
            }
        }
        Ok(filled)
    }
}

fn split(template: &str) -> Result<Vec<Piece>> {
    // Shells pass `\n` through as two characters.
    const ESCAPES: [(&str, char); 6] =
        [("{{", '{'), ("}}", '}'), ("\\n", '\n'), ("\\t", '\t'), ("\\r", '\r'), ("\\\\", '\\')];
    let (mut pieces, mut literal, mut rest) = (Vec::new(), String::new(), template);
    while let Some(next) = rest.chars().next() {
        if let Some((escape, meaning)) = ESCAPES.iter().find(|(escape, _)| rest.starts_with(escape))
        {
            literal.push(*meaning);
            rest = &rest[escape.len()..];
        } else if next == '{' {
            let Some((name, after)) =
                rest[1..].split_once('}').filter(|(name, _)| !name.is_empty())
            else {
                return Err(Error::usage("a `{` in the prompt template opens no `{column}`")
                    .with_hint("write `{{` for a brace"));
            };
            pieces
                .extend([Piece::Literal(std::mem::take(&mut literal)), Piece::Column(name.into())]);
            rest = after;
        } else {
            literal.push(next);
            rest = &rest[next.len_utf8()..];
        }
    }
    pieces.push(Piece::Literal(literal));
    Ok(pieces)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(template: &str, label_key: Option<&str>) -> Result<(String, String)> {
        let row = serde_json::from_str(r#"{"Q": "é?", "a": 4, "output": "{Q}"}"#).unwrap();
        let row = crate::columns::ParsedRow { row, inexact: Vec::new() };
        let filled = PromptTemplate::parse(template, label_key)?.fill(&Columns::new(&row, &[]))?;
        let (prompt, label) = filled.text.split_at(filled.label_start.unwrap());
        Ok((prompt.to_owned(), label.to_owned()))
    }

    #[test]
    fn escapes_are_expanded_in_the_template_and_never_in_values() {
        let expected = ("{é} é?\n\\n".to_owned(), "{Q} 4.".to_owned());
        assert_eq!(fill(r"{{é}} {q}\n\\n{output} {a}.", None), Ok(expected));
    }

    #[test]
    fn the_label_defaults_to_the_last_column() {
        assert_eq!(fill("{Q} {a}", None), Ok(("é? ".to_owned(), "4".to_owned())));
    }

    #[test]
    fn mistakes_are_named() {
        let message = |template, label| fill(template, label).unwrap_err().message().to_owned();
        assert_eq!(
            message("{Q} {a}", Some("b")),
            "the prompt template has no `{b}`; it has `Q`, `a`"
        );
        assert_eq!(message("{Q} {b}", None), "there is no key `b`; found `Q`, `a`, `output`");
        assert_eq!(message("{Q", None), "a `{` in the prompt template opens no `{column}`");
    }
}
