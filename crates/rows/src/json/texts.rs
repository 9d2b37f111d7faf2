//! The texts under one key, found in one pass that builds no tree.
//!
//! The pass checks all that the full parse checks, but produces no error messages. On anything
//! unusual it gives up, and the full parse then reports the error or handles the rare case.

use std::ops::Range;

use trainio_json::{Cause, Cursor, Step};

/// Buffers that [`RawRow::visit_texts`](crate::RawRow::visit_texts) reuses from row to row.
#[derive(Debug, Default)]
pub struct TextBuffer {
    pub(crate) unescaped: String,
    texts: Vec<Span>,
    /// The keys of every object that is open.
    keys: Vec<Range<usize>>,
}

#[derive(Debug)]
enum Span {
    InRow(Range<usize>),
    Unescaped(Range<usize>),
}

/// The string, or the strings of the list, under exactly `key` in a valid row.
pub(crate) fn find_texts<'a>(
    bytes: &'a [u8],
    key: &str,
    buffer: &'a mut TextBuffer,
) -> Option<impl Iterator<Item = &'a str> + use<'a>> {
    let row = simdutf8::basic::from_utf8(bytes).ok()?;
    buffer.unescaped.clear();
    buffer.texts.clear();
    buffer.keys.clear();
    let mut cursor = Cursor::new(row);
    let is_found = cursor.peek() == Some(b'{') && buffer.object(&mut cursor, Some(key)).ok()?;
    let TextBuffer { unescaped, texts, .. } = &*buffer;
    (is_found && cursor.finish().is_ok()).then(|| {
        texts.iter().map(move |span| match span {
            Span::InRow(span) => &row[span.clone()],
            Span::Unescaped(span) => &unescaped[span.clone()],
        })
    })
}

fn give_up<T>(cursor: &Cursor<'_>) -> Step<T> {
    cursor.fault(Cause::Expected("a plainer row"))
}

impl TextBuffer {
    /// Scans one object, and returns whether it has the key `wanted`.
    fn object(&mut self, cursor: &mut Cursor<'_>, wanted: Option<&str>) -> Step<bool> {
        let (first_key, mut is_found) = (self.keys.len(), false);
        cursor.items(b'}', |cursor| {
            let Some(key) = cursor.key(&mut self.unescaped)? else { return give_up(cursor) };
            self.keys.push(key.clone());
            if wanted != Some(&cursor.text[key]) {
                return self.skip(cursor);
            }
            is_found = true;
            match cursor.peek() {
                Some(b'[') => cursor.items(b']', |cursor| self.text(cursor)),
                _ => self.text(cursor),
            }
        })?;
        let name = |key: &Range<usize>| (key.len(), &cursor.text.as_bytes()[key.clone()]);
        let keys = &mut self.keys[first_key..];
        keys.sort_unstable_by_key(name);
        if keys.windows(2).any(|pair| name(&pair[0]) == name(&pair[1])) {
            return give_up(cursor);
        }
        self.keys.truncate(first_key);
        Ok(is_found)
    }

    fn text(&mut self, cursor: &mut Cursor<'_>) -> Step<()> {
        if cursor.peek() != Some(b'"') {
            return give_up(cursor);
        }
        let start = self.unescaped.len();
        let span = cursor.string(&mut self.unescaped)?;
        self.texts.push(span.map_or(Span::Unescaped(start..self.unescaped.len()), Span::InRow));
        Ok(())
    }

    fn skip(&mut self, cursor: &mut Cursor<'_>) -> Step<()> {
        match cursor.peek() {
            Some(b'{') => self.object(cursor, None).map(drop),
            Some(b'[') => cursor.items(b']', |cursor| self.skip(cursor)),
            Some(b'"') => {
                let num_kept = self.unescaped.len();
                cursor.string(&mut self.unescaped).map(|_| self.unescaped.truncate(num_kept))
            }
            _ => cursor.scalar().map(drop),
        }
    }
}
