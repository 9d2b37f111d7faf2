//! Chat templates rendered as transformers renders them, with assistant masks.
//!
//! A [`ChatEncoder`] turns a [`Chat`] into samples. Each reply is trained from the end of the
//! generation prompt through the token on which generation stops, in the text that the template
//! prints when that reply ends the chat.
//!
//! The Jinja evaluator records, beside the text, which message each byte was copied from. Replies,
//! and everything that the template left out, are read from that record, so a message that quotes
//! a header cannot move the mask. Where the record leaves doubt, the chat is refused.

mod conversation;
mod encoder;
mod input;
mod jinja;
mod json_text;
mod mask;
mod omissions;
mod options;
mod origin;
mod profile;
mod prompt;
mod renderer;
mod reply;
mod report;
mod rerenders;
mod samples;
mod sources;
mod special;
mod stops;
mod tokens;
mod trials;

pub use encoder::ChatEncoder;
pub use json_text::parse_json;
pub use options::{Chat, ChatOptions, DEFAULT_DATE, SpecialTokensInText, TrainOn, Turns};
pub use report::{ChatCounts, ChatInfo, MaskMethod};
pub use sources::read_template;
