//! Escapes characters that are invisible, or that change how others are displayed.

use minijinja::HtmlEscape;
use trainio_core::display::{is_unprintable, redacted};

/// The most characters of a name or a message that a page shows.
const MAX_LABEL_CHARS: usize = 400;

/// Joiners and variation selectors are left alone: emoji and many scripts are spelled with them.
fn is_hidden(c: char) -> bool {
    let has_no_width = matches!(c, '\u{ad}' | '\u{200b}' | '\u{2060}'..='\u{206f}' | '\u{feff}');
    let is_annotation = matches!(c, '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}');
    is_unprintable(c) || has_no_width || is_annotation
}

/// A name or a message as one line of plain text, cut in the middle if it is very long.
///
/// Pages get shared, so credentials are removed from URLs.
pub(super) fn label(text: &str) -> String {
    let text = redacted(text);
    let num_cut = text.chars().count().saturating_sub(MAX_LABEL_CHARS);
    let cut = MAX_LABEL_CHARS / 2..MAX_LABEL_CHARS / 2 + num_cut;
    let mut shown = String::new();
    for (position, c) in text.chars().enumerate() {
        if cut.contains(&position) {
            shown.extend((position == cut.start).then_some('…'));
        } else if is_hidden(c) || c == '\n' || c == '\t' {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The HTML of a sample's text. Each hidden character becomes a box that text cannot imitate.
pub(super) fn marked(text: &str) -> String {
    let mut html = String::new();
    for piece in text.split_inclusive(|c| is_hidden(c) || c == '\n') {
        let last = piece.chars().next_back().filter(|&c| is_hidden(c) || c == '\n');
        html += &HtmlEscape(&piece[..piece.len() - last.map_or(0, char::len_utf8)]).to_string();
        match last {
            Some('\n') => html += "<i>\n</i>",
            Some(c) => html += &format!("<kbd>U+{:04X}</kbd>", u32::from(c)),
            None => {}
        }
    }
    html
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_one_visible_line_of_bounded_length() {
        assert_eq!(label("a\n\u{202e}\u{200b}é\"\0"), "a\\n\\u{202e}\\u{200b}é\"\\u{0}");
        assert_eq!(label("https://me:secret@host/a?sig=1"), "https://host/a");
        let long = |count| "é".repeat(count);
        assert_eq!(label(&long(400)), long(400));
        assert_eq!(label(&(long(400) + "z")), format!("{}…{}z", long(200), long(199)));
    }

    #[test]
    fn only_our_own_marks_are_markup() {
        let html = marked("<kbd>\u{1b}\n\u{e0041}&\u{200d}");
        assert_eq!(html, "&lt;kbd&gt;<kbd>U+001B</kbd><i>\n</i><kbd>U+E0041</kbd>&amp;\u{200d}");
    }
}
