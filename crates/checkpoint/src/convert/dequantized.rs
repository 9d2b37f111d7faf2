//! The first step of a conversion with `dequantize`, while tensors still have their stored names.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde_json::Value;
use trainio_core::display::{counted, names};
use trainio_core::{Error, Result};

use crate::dequantize::refuse_quantised;
use crate::formats::hugging_face;
use crate::tree::split_leaves;
use crate::{Checkpoint, Dequantized, Dtype, Format, Node, Quantisation, Tensor};

/// What dequantising changed.
#[derive(Default)]
pub(super) struct Dequantizing {
    /// The mended config.
    pub config: Option<Value>,
    pub notes: Vec<String>,
    pub left_out: Vec<String>,
    /// The identities of the dequantised tensors.
    made: HashSet<usize>,
}

impl Dequantizing {
    /// Replaces the tree of `source` with that of the unquantised model.
    pub(super) fn apply(
        source: &mut Checkpoint,
        to: Option<Dtype>,
        num_overflows: &Arc<AtomicU64>,
    ) -> Result<Self> {
        if ![Format::HuggingFace, Format::Safetensors].contains(&source.format) {
            let message = format!("it is {}, and not a Hugging Face folder", source.format);
            return Err(Error::usage(message).with_hint("leave out `--dequantize`"));
        }
        let (mut config, tensors) = (hugging_face::config(source)?, source.root.tensors()?);
        let Some(quantisation) = Quantisation::of(&config)? else {
            refuse_quantised(&tensors)?;
            return Ok(Self { notes: vec!["no weight is quantised".into()], ..Self::default() });
        };
        let stored: HashSet<_> = tensors.iter().map(|it| it.1.identity()).collect();
        let Dequantized { tensors, note, left_out } =
            quantisation.counting_overflows(num_overflows).dequantize(tensors, &mut config, to)?;
        let made = tensors.iter().map(|it| it.1.identity()).filter(|it| !stored.contains(it));
        let (made, mut notes) = (made.collect(), vec![note]);
        if !left_out.is_empty() {
            let (count, first) = (counted(left_out.len() as u64, "tensor"), names(&left_out[..1]));
            notes.push(format!(
                "left out, because they only serve to quantise activations: {count}, such as \
                 {first}"
            ));
        }
        let values = split_leaves(&source.root).1.into_iter().map(|(name, it)| (name, it.clone()));
        let tensors = tensors.into_iter().map(|(name, tensor)| (name, Node::Tensor(tensor)));
        source.root = Node::dict(tensors.chain(values));
        Ok(Self { config: Some(config), notes, left_out, made })
    }

    pub(super) fn has_made(&self, tensor: &Tensor) -> bool {
        self.made.contains(&tensor.identity())
    }
}
