//! Text to the token ids of tokenizers 0.23, fast.
//!
//! A [`Tokenizer`] is loaded once and shared. Each thread takes an [`Encoder`] from it, which
//! holds that thread's caches. Common pipelines run on an engine of our own and all others on the
//! `tokenizers` crate, "the reference"; [`Tokenizer::engine`] says which.
//!
//! ```
//! use trainio_tokenizer::Tokenizer;
//!
//! let tokenizer = Tokenizer::load("../../examples/tokenizer")?;
//! let mut ids = Vec::new();
//! tokenizer.encoder().encode("Hello, world", &mut ids)?;
//! assert_eq!(tokenizer.decode(&ids)?, "Hello, world");
//! # Ok::<(), trainio_core::Error>(())
//! ```

mod char_table;
mod charsmap;
mod chat_templates;
mod config;
mod definition;
mod encoder;
mod engine;
mod fast;
mod files;
mod formats;
mod guard;
mod losses;
mod options;
mod patterns;
mod plain;
mod reference;
mod special;
mod tokenizer;
mod vocabulary;

pub use chat_templates::read_chat_templates;
pub use encoder::Encoder;
pub use files::Files;
pub use formats::tiktoken::TiktokenOptions;
pub use losses::Losses;
pub use options::{TokenizerOptions, TokenizerType};
pub use special::{Special, SpecialTokens};
pub use tokenizer::Tokenizer;
