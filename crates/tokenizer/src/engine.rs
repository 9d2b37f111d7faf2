//! Chooses the engine for a tokenizer: ours if it covers the pipeline and passes the check in
//! [`guard`], and otherwise the `tokenizers` crate.

use std::sync::Arc;

use trainio_core::{Result, catch_panic};

use crate::definition::Definition;
use crate::reference::Reference;
use crate::{fast, guard};

pub(crate) enum Engine {
    Fast(Box<fast::Engine>),
    Reference(Box<Reference>),
}

impl Engine {
    pub(crate) fn new(definition: &Arc<Definition>) -> Result<Self> {
        if let Some(settings) = &definition.sentencepiece {
            return Ok(Self::Fast(Box::new(fast::Engine::of_sentencepiece(definition, settings)?)));
        }
        Ok(
            match fast::Engine::new(definition)
                .filter(|engine| catch_panic(|| guard::agrees(engine, definition)) == Some(true))
            {
                Some(engine) => Self::Fast(Box::new(engine)),
                None => Self::Reference(Box::new(Reference::new(definition)?)),
            },
        )
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Fast(engine) => engine.name,
            Self::Reference(_) => "tokenizers 0.23",
        }
    }
}
