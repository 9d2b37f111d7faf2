//! A message that is being assembled from content parts and neighbouring entries.

use serde_json::{Map, Value, json};
use trainio_core::{Error, Result};

/// A text, a piece of reasoning or a tool call.
pub(super) struct Piece<T> {
    pub value: T,
    pub is_trained: bool,
}

pub(super) struct Draft<'a> {
    pub role: &'a str,
    /// The index of the entry in which the message starts.
    pub index: usize,
    /// The message itself, if it needs no change.
    pub unchanged: Option<&'a Value>,
    pub is_trained: bool,
    pub texts: Vec<Piece<String>>,
    pub reasoning: Vec<Piece<String>>,
    pub reasoning_key: &'static str,
    pub calls: Vec<Piece<Value>>,
    /// The keys that are passed on as they are.
    pub fields: Map<String, Value>,
    /// Whether it is a Responses `reasoning` item, which belongs to the entry after it.
    pub awaits_reply: bool,
    /// Whether it is a tool result whose layout does not give both the name and id of its call.
    pub needs_link: bool,
}

impl<'a> Draft<'a> {
    pub(super) fn new(role: &'a str, index: usize, is_trained: bool) -> Self {
        Self {
            role,
            index,
            unchanged: None,
            is_trained,
            texts: Vec::new(),
            reasoning: Vec::new(),
            reasoning_key: "reasoning_content",
            calls: Vec::new(),
            fields: Map::new(),
            awaits_reply: false,
            needs_link: false,
        }
    }

    pub(super) fn has_pieces(&self) -> bool {
        self.flags().next().is_some()
    }

    /// For each piece that is not empty, whether it is trained.
    fn flags(&self) -> impl Iterator<Item = bool> {
        let texts = self.texts.iter().chain(&self.reasoning).filter(|it| !it.value.is_empty());
        texts.map(|it| it.is_trained).chain(self.calls.iter().map(|it| it.is_trained))
    }

    pub(super) fn add_reasoning(&mut self, value: String, is_trained: bool) {
        // Logs often have the same reasoning both in a key and in a part.
        if !value.is_empty() && self.reasoning.iter().all(|it| it.value != value) {
            self.reasoning.push(Piece { value, is_trained });
        }
    }

    /// Merges the next entry of the same reply into this one.
    pub(super) fn join(&mut self, later: Self) {
        if self.awaits_reply {
            self.reasoning.iter_mut().for_each(|it| it.is_trained &= later.is_trained);
        }
        self.unchanged = None;
        self.awaits_reply = later.awaits_reply;
        self.is_trained &= later.is_trained;
        self.texts.extend(later.texts);
        self.reasoning.extend(later.reasoning);
        self.calls.extend(later.calls);
        self.fields.extend(later.fields);
    }

    pub(super) fn finish(mut self) -> Result<Value> {
        if let Some(message) = self.unchanged {
            return Ok(message.clone());
        }
        let is_trained = self.flags().reduce(|a, b| a || b).unwrap_or(self.is_trained);
        if is_trained
            && (self.reasoning.iter().any(|it| !it.is_trained)
                || self.calls.iter().any(|it| !it.is_trained))
        {
            return Err(Error::bad_row(format!(
                "message {}: its reasoning or a tool call is switched off, but the rest is not",
                self.index + 1
            ))
            .with_hint("switch off the whole reply, or only parts of its text"));
        }
        let ranges = if is_trained { self.untrained_ranges() } else { Vec::new() };

        let mut message = Map::new();
        message.insert("role".into(), self.role.into());
        let texts = self.texts.into_iter().map(|it| it.value);
        match texts.len() {
            0 => {}
            // A template may insert text between parts, so partly trained text is joined instead.
            2.. if ranges.is_empty() => {
                let parts = texts.map(|text| json!({"type": "text", "text": text}));
                message.insert("content".into(), parts.collect());
            }
            _ => {
                message.insert("content".into(), texts.collect::<String>().into());
            }
        }
        if !self.reasoning.is_empty() {
            let texts: Vec<_> = self.reasoning.into_iter().map(|it| it.value).collect();
            self.fields.insert(self.reasoning_key.into(), texts.join("\n\n").into());
        }
        if !self.calls.is_empty() {
            message
                .insert("tool_calls".into(), self.calls.into_iter().map(|it| it.value).collect());
        }
        message.extend(self.fields);
        if !is_trained {
            message.insert("weight".into(), 0.into());
        } else if !ranges.is_empty() {
            message.insert("untrained_ranges".into(), json!(ranges));
        }
        Ok(message.into())
    }

    /// The byte ranges of the joined text that are switched off.
    fn untrained_ranges(&self) -> Vec<[usize; 2]> {
        let (mut ranges, mut start) = (Vec::<[usize; 2]>::new(), 0);
        for text in self.texts.iter().filter(|text| !text.value.is_empty()) {
            let end = start + text.value.len();
            match ranges.last_mut() {
                _ if text.is_trained => {}
                Some([_, last_end]) if *last_end == start => *last_end = end,
                _ => ranges.push([start, end]),
            }
            start = end;
        }
        ranges
    }
}
