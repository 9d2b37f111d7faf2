//! A cache that makes repeated renders of one chat cheap.

use trainio_jinja::{Outcome, Recording, Value};

use crate::input::Form;

/// The first render of a chat in each form that the template accepted.
#[derive(Default)]
pub(crate) struct RenderCache<'a>(pub Vec<FirstRender<'a>>);

pub(crate) struct FirstRender<'a> {
    pub form: Form,
    /// The number of messages.
    pub len: usize,
    /// The value of each of the template's globals.
    pub globals: Vec<Option<Value<'a>>>,
    pub recording: Recording<'a>,
}

impl<'a> FirstRender<'a> {
    /// A global's value in a render of the first `len` messages. It reuses the first render's
    /// objects for the messages and tools, so that a replay can tell by a pointer comparison that
    /// they are unchanged.
    pub(crate) fn global(
        &self,
        number: usize,
        name: &str,
        len: usize,
        prompt: bool,
    ) -> Outcome<Option<Value<'a>>> {
        match (name, &self.globals[number]) {
            ("messages", Some(Value::Sequence(all))) => {
                Value::list(all.items[..len].to_vec()).map(Some)
            }
            ("add_generation_prompt", _) => Ok(Some(Value::Bool(prompt))),
            (_, value) => Ok(value.clone()),
        }
    }
}
