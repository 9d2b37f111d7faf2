//! The columns that `--columns` names for the parts of a chat.

use std::collections::BTreeMap;

use trainio_core::display::{excerpt, shell_quoted};
use trainio_core::{Error, Result};

use crate::columns::is_among;

/// The option that leaves out these columns or keys, for a hint.
pub(crate) fn ignore_option(names: &[&str]) -> String {
    let names = Vec::from_iter(names.iter().map(|name| shell_quoted(&excerpt(name))));
    format!("`--ignore-columns {}`", names.join(" "))
}

/// The option that gives columns their parts, as in `user=title`, for a hint.
pub(crate) fn columns_option(pairs: &str) -> String {
    format!("`--columns {}`", shell_quoted(pairs))
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ColumnNames {
    pub messages: Option<String>,
    pub user: Option<String>,
    pub assistant: Option<String>,
    pub system: Option<String>,
    pub context: Option<String>,
    pub reasoning: Option<String>,
    pub chosen: Option<String>,
    pub rejected: Option<String>,
    pub label: Option<String>,
}

impl ColumnNames {
    pub(crate) fn parse(given: &BTreeMap<String, String>, ignored: &[String]) -> Result<Self> {
        let mut names = Self::default();
        for (part, column) in given {
            let name = match part.as_str() {
                "messages" => &mut names.messages,
                "user" => &mut names.user,
                "assistant" => &mut names.assistant,
                "system" => &mut names.system,
                "context" => &mut names.context,
                "reasoning" => &mut names.reasoning,
                "chosen" => &mut names.chosen,
                "rejected" => &mut names.rejected,
                "label" => &mut names.label,
                _ => {
                    let message = format!("`--columns` has the unknown part `{}`", excerpt(part));
                    return Err(Error::usage(message).with_hint(
                        "the parts are user, assistant, system, context, reasoning, messages, \
                         chosen, rejected and label; the part comes first, as in `user=problem`",
                    ));
                }
            };
            if column.is_empty() {
                return Err(Error::usage(format!("`--columns` names no column for `{part}`")));
            }
            if is_among(column, ignored) {
                let column = excerpt(column);
                return Err(Error::usage(format!(
                    "both `--columns` and `--ignore-columns` name `{column}`"
                )));
            }
            *name = Some(column.clone());
        }
        if names.messages.is_some() && names.user.is_some() {
            return Err(Error::usage("`--columns` takes `messages` or `user`, but not both"));
        }
        if names.chosen.is_some() && names.chosen == names.rejected {
            return Err(Error::usage(
                "`--columns` names one column as both `chosen` and `rejected`",
            ));
        }
        Ok(names)
    }

    /// Whether a part is named that only a chat has, so that no row is read as plain text.
    pub(crate) fn makes_chat(&self) -> bool {
        [&self.messages, &self.user, &self.assistant].into_iter().any(Option::is_some)
            || self.optional().next().is_some()
    }

    /// The named columns that a row may lack.
    pub(crate) fn optional(&self) -> impl Iterator<Item = &str> {
        [&self.system, &self.context, &self.reasoning].into_iter().filter_map(Option::as_deref)
    }
}
