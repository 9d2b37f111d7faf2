//! Chat templates rendered as transformers renders them, with assistant masks.
//!
//! A [`ChatEncoder`] renders a whole [`Chat`] once. Its Jinja evaluator records, beside the text,
//! which message each byte was copied from and which message the template's loop was at when it
//! printed it. The replies, their headers and stop tokens, and everything that the template left
//! out are read from that record, so no text is searched for and no message can fool the mask.
//! Where the record leaves doubt, the chat is refused.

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
mod renderer;
mod report;
mod segment;
mod stops;

pub use encoder::ChatEncoder;
pub use json_text::parse_json;
pub use options::{Chat, ChatOptions, DEFAULT_DATE, SpecialTokensInText, TrainOn, Turns};
pub use report::{ChatCounts, ChatInfo, MaskMethod};
