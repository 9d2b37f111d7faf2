//! The columns that `--columns` names for the parts of a chat.

use std::collections::BTreeMap;

use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::columns::is_among;

#[derive(Clone, Debug, Default)]
pub(crate) struct ColumnNames {
    pub messages: Option<String>,
    pub user: Option<String>,
    pub assistant: Option<String>,
    pub system: Option<String>,
    pub context: Option<String>,
    pub reasoning: Option<String>,
}

impl ColumnNames {
    pub fn parse(given: &BTreeMap<String, String>, ignored: &[String]) -> Result<Self> {
        let mut names = Self::default();
        for (part, column) in given {
            let name = match part.as_str() {
                "messages" => &mut names.messages,
                "user" => &mut names.user,
                "assistant" => &mut names.assistant,
                "system" => &mut names.system,
                "context" => &mut names.context,
                "reasoning" => &mut names.reasoning,
                _ => {
                    let message = format!("--columns has the unknown part `{}`", excerpt(part));
                    return Err(Error::usage(message).with_hint(
                        "the parts are user, assistant, system, context, reasoning and messages; \
                         the part comes first, as in `user=problem`",
                    ));
                }
            };
            if column.is_empty() {
                return Err(Error::usage(format!("--columns names no column for `{part}`")));
            }
            if is_among(column, ignored) {
                let column = excerpt(column);
                return Err(Error::usage(format!(
                    "both --columns and --ignore-columns name `{column}`"
                )));
            }
            *name = Some(column.clone());
        }
        if names.messages.is_some() && names.user.is_some() {
            return Err(Error::usage("--columns takes `messages` or `user`, but not both"));
        }
        Ok(names)
    }

    /// The named columns that a row may lack.
    pub fn optional(&self) -> impl Iterator<Item = &str> {
        [&self.system, &self.context, &self.reasoning].into_iter().filter_map(Option::as_deref)
    }
}
