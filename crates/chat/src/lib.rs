//! Chat templates rendered as transformers renders them, with assistant masks.
//!
//! A [`ChatEncoder`] turns a [`Chat`] into samples. Each reply is trained from the end of the
//! generation prompt through the token on which generation stops, in the text that the template
//! prints when that reply ends the chat.
//!
//! The Jinja evaluator tracks the origin of each byte: the message that it was copied from. The
//! origins show where the replies are and what the template left out, so a message that quotes a
//! header cannot move the mask. If they are ambiguous, the chat is refused.
//!
//! In this crate, a reply is an assistant message. Chat data is text that was copied from the chat,
//! as opposed to the template's own text. A marker is an added token such as `<|im_end|>`.

mod blank;
mod conversation;
mod encoder;
mod input;
mod json_text;
mod mask;
mod omissions;
mod options;
mod printed;
mod profile;
mod profiling;
mod prompt;
mod render_cache;
mod renderer;
mod reply;
mod report;
mod rerenders;
mod rules;
mod samples;
mod sources;
mod special;
mod stops;
mod tokens;
mod trials;
mod unmatched;

pub use encoder::ChatEncoder;
pub use json_text::parse_json;
pub use options::{Chat, ChatOptions, DEFAULT_DATE, SpecialTokensInText, TrainOn, Turns};
pub use report::{ChatCounts, ChatInfo, MaskMethod};
pub use sources::read_template;
