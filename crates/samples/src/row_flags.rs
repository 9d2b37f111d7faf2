//! Training flags in a row's columns: one for the whole row, or a list of them.

use serde_json::Value;
use trainio_core::display::{counted, excerpt};
use trainio_core::{Error, Result};

use crate::Shape;
use crate::columns::{Columns, as_list};
use crate::flags::{
    Flag, as_bool, as_number, is_switch_word, looks_like_flag, trains_a_prompt, unknown_flag,
};
use crate::messages::{Rules, is_reply, role_name};

/// A column such as `loss_mask` that holds a list of flags.
pub(crate) struct FlagList<'a> {
    pub name: &'a str,
    flag: Flag,
    /// For each entry, whether it is trained.
    pub trains: Vec<bool>,
}

/// The unused columns that are lists of flags. They count as used from here on.
pub(crate) fn flag_lists<'a>(columns: &Columns<'a>) -> Result<Vec<FlagList<'a>>> {
    let mut lists = Vec::new();
    for (name, value) in columns.unused() {
        let is_list = value.is_array() || value.as_str().is_some_and(|it| it.starts_with('['));
        let Some(flag) = Flag::named(name).filter(|_| is_list) else {
            continue;
        };
        let trains =
            as_list(name, value)?.iter().map(|it| flag.trains(name, it)).collect::<Result<_>>()?;
        columns.get(name);
        lists.push(FlagList { name, flag, trains });
    }
    Ok(lists)
}

impl FlagList<'_> {
    /// Applies a list that has one flag for each of `messages`, as the row gives them.
    pub(crate) fn apply_to_messages<'m>(
        &self,
        messages: impl Iterator<Item = &'m mut Value>,
        rules: Rules,
    ) -> Result<()> {
        for (message, &trains) in messages.zip(&self.trains) {
            if !trains {
                rules.switch_off(message);
            } else if self.flag.can_train_prompts && !rules.trains_all && !is_reply(message) {
                return Err(trains_a_prompt(self.name, role_name(message)));
            }
        }
        Ok(())
    }

    /// Applies a list that has one flag for each reply.
    pub(crate) fn apply_to_replies<'m>(
        &self,
        messages: impl Iterator<Item = &'m mut Value>,
        num_entries: usize,
    ) -> Result<()> {
        let replies: Vec<_> = messages.filter(|it| is_reply(it)).collect();
        let num_replies = replies.len();
        if num_replies != self.trains.len() {
            return Err(Error::bad_row(format!(
                "`{}` has {}, but needs one for each message ({num_entries}) or for each reply \
                 ({num_replies})",
                excerpt(self.name),
                counted(self.trains.len() as u64, "flag"),
            )));
        }
        let replies = replies.into_iter().zip(&self.trains);
        replies.filter(|(_, trains)| !**trains).for_each(|(reply, _)| reply["weight"] = 0.into());
        Ok(())
    }
}

/// Whether the flags among the unused columns leave the row trained. A column that only looks like
/// a flag is refused.
pub(crate) fn is_row_trained(columns: &Columns, shape: Shape) -> Result<bool> {
    let mut is_trained = true;
    for (name, value) in columns.unused() {
        let flag = Flag::named(name);
        if flag.is_none() && !looks_like_flag(name, value) {
            continue;
        }
        let may_describe = shape == Shape::Text
            || shape == Shape::PromptTemplate && value.is_string() && as_number(value).is_none();
        if may_describe && is_measurement(name, value, flag) {
            continue;
        }
        is_trained &= flag.ok_or_else(|| unknown_flag(name))?.trains(name, value)?;
        columns.get(name);
    }
    Ok(is_trained)
}

/// Whether a flag-like column only describes the data, such as a filter model's `loss`, a
/// `molecular_weight` or a parcel's `"weight": "5 kg"`.
fn is_measurement(name: &str, value: &Value, flag: Option<Flag>) -> bool {
    match (value, as_number(value)) {
        (_, Some(_)) if name.eq_ignore_ascii_case("loss") => true,
        (_, Some(_)) => {
            let has_point = value.is_f64() || value.as_str().is_some_and(|it| it.contains('.'));
            flag.is_none() && (has_point || as_bool(value).is_none())
        }
        (Value::String(text), _) => {
            as_bool(value).is_none()
                && !is_switch_word(value)
                && !(flag.is_some() && text.starts_with('['))
        }
        (Value::Array(items), _) => items.iter().all(Value::is_string),
        _ => flag.is_none() && !value.is_boolean(),
    }
}
