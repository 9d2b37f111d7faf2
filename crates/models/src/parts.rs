//! The tensors that a [`Spec`] calls for, with the names and shapes that Megatron gives them.

use trainio_checkpoint::Tensor;
use trainio_core::{Error, Result};

use crate::spec::{self, Normalization, Spec, Stack};

/// A module with weights. Families give each one its Hugging Face names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Embedding,
    Positions,
    TokenTypes,
    EmbeddingNorm,
    AttentionNorm,
    /// Queries, keys and values.
    Qkv,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    MlpNorm,
    /// The MLP's up projection, fused with its gate projection if it has one.
    Up,
    Down,
    Router,
    ExpertUp,
    ExpertDown,
    FinalNorm,
    Head,
    Pooler,
    HeadDense,
    HeadNorm,
    BinaryHead,
}

impl Part {
    pub(crate) fn is_norm(self) -> bool {
        use Part::*;
        matches!(
            self,
            EmbeddingNorm | AttentionNorm | QueryNorm | KeyNorm | MlpNorm | FinalNorm | HeadNorm
        )
    }

    pub(crate) fn has_vocabulary_rows(self) -> bool {
        matches!(self, Self::Embedding | Self::Head)
    }

    pub(crate) fn is_layer_linear(self) -> bool {
        use Part::*;
        matches!(self, Qkv | AttentionOutput | Up | Down | ExpertUp | ExpertDown)
    }
}

/// One weight or bias tensor that the model must have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub part: Part,
    pub layer: Option<u64>,
    pub expert: Option<u64>,
    pub is_bias: bool,
    /// The shape in Megatron's layout, without vocabulary padding.
    pub shape: Vec<u64>,
}

/// Every tensor of a model, in Megatron's layout.
pub(crate) type Weights = Vec<(Slot, Tensor)>;

impl Slot {
    pub(crate) fn kind(&self) -> &'static str {
        if self.is_bias { "bias" } else { "weight" }
    }

    /// The axis that tensor parallelism splits, or `None` if the tensor is replicated.
    pub(crate) fn parallel_axis(&self) -> Option<usize> {
        use Part::*;
        match self.part {
            Embedding | Head | Qkv | Up | ExpertUp => Some(0),
            AttentionOutput | Down | ExpertDown if !self.is_bias => Some(1),
            _ => None,
        }
    }

    pub(crate) fn is_gated(&self, spec: &Spec) -> bool {
        spec.gated_linear_unit && matches!(self.part, Part::Up | Part::ExpertUp)
    }

    /// The *stem*: the part of Megatron's key after the layer or expert and before `weight` or
    /// `bias`. In `decoder.layers.0.mlp.linear_fc1.weight`, it is `mlp.linear_fc1.`.
    ///
    /// Transformer Engine fuses a norm into the next linear layer, and saved keys use the fused
    /// name. It cannot fuse the norm before a layer's experts, but Megatron's local layer spec
    /// still saves that norm under the fused name, so it has two stems.
    pub(crate) fn stems(&self, spec: &Spec) -> &'static [&'static str] {
        use Part::*;
        let (is_decoder, is_post_norm) =
            (spec.stack == Stack::Decoder, spec.stack == Stack::PostNormEncoder);
        match self.part {
            Embedding => &["embedding.word_embeddings."],
            Positions => &["embedding.position_embeddings."],
            TokenTypes => &["embedding.tokentype_embeddings."],
            EmbeddingNorm => &["encoder.initial_layernorm."],
            AttentionNorm if is_post_norm => &["post_att_layernorm."],
            AttentionNorm => &["self_attention.linear_qkv.layer_norm_"],
            Qkv => &["self_attention.linear_qkv."],
            QueryNorm => &["self_attention.q_layernorm."],
            KeyNorm => &["self_attention.k_layernorm."],
            AttentionOutput => &["self_attention.linear_proj."],
            MlpNorm if is_post_norm => &["post_mlp_layernorm."],
            MlpNorm if self.layer.is_some_and(|layer| spec.has_experts(layer)) => {
                &["pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"]
            }
            MlpNorm => &["mlp.linear_fc1.layer_norm_"],
            Up => &["mlp.linear_fc1."],
            Down => &["mlp.linear_fc2."],
            Router => &["mlp.router."],
            ExpertUp => &["linear_fc1."],
            ExpertDown => &["linear_fc2."],
            FinalNorm if is_decoder => &["decoder.final_layernorm."],
            FinalNorm => &["encoder.final_layernorm."],
            Head => &["output_layer."],
            Pooler => &["pooler.dense."],
            HeadDense => &["lm_head.dense."],
            HeadNorm => &["lm_head.layer_norm."],
            BinaryHead => &["binary_head."],
        }
    }

    /// Fails unless `tensor`, which is called `name`, is unquantised and has `shape`.
    pub(crate) fn check(name: &str, tensor: &Tensor, shape: &[u64]) -> Result<()> {
        if !tensor.dtype().is_wide_float() {
            return Err(quantised(&format!("`{name}` is {}", tensor.dtype())));
        } else if tensor.shape() != shape {
            return Err(Error::bad_input(format!(
                "the config disagrees with the weights: it makes `{name}` {shape:?}, which is {:?}",
                tensor.shape()
            ))
            .with_hint("check that the config is this model's own"));
        }
        Ok(())
    }
}

pub(crate) fn quantised(evidence: &str) -> Error {
    Error::unsupported(format!("the model is quantised: {evidence}"))
        .with_hint("convert the model that it was made from, or dequantise it first")
}

/// The slots of a model, in the order of its forward pass.
pub(crate) fn slots(spec: &Spec) -> Vec<Slot> {
    use Part::*;
    let Spec { hidden_size: hidden, kv_channels: head, vocab_size, add_bias_linear, .. } = *spec;
    let (queries, keys) = (spec.num_attention_heads * head, spec.num_query_groups * head);
    let norm_bias = spec.normalization == Normalization::LayerNorm;
    let gates = 1 + u64::from(spec.gated_linear_unit);

    let mut all = Vec::new();
    let mut add = |is_present: bool, part, (layer, expert), shape: &[u64], has_bias: bool| {
        let slot =
            |is_bias, shape: &[u64]| Slot { part, layer, expert, is_bias, shape: shape.into() };
        all.extend(is_present.then(|| slot(false, shape)));
        all.extend((is_present && has_bias).then(|| slot(true, &shape[..1])));
    };
    let (top, is_post_norm) = ((None, None), spec.stack == Stack::PostNormEncoder);
    let is_learned = spec.position_embedding_type == spec::Positions::LearnedAbsolute;
    add(true, Embedding, top, &[vocab_size, hidden], false);
    add(is_learned, Positions, top, &[spec.seq_length, hidden], false);
    add(spec.num_tokentypes > 0, TokenTypes, top, &[spec.num_tokentypes, hidden], false);
    add(is_post_norm, EmbeddingNorm, top, &[hidden], norm_bias);
    for layer in 0..spec.num_layers {
        let (here, is_sparse) = ((Some(layer), None), spec.has_experts(layer));
        add(true, AttentionNorm, here, &[hidden], norm_bias);
        add(true, Qkv, here, &[queries + 2 * keys, hidden], add_bias_linear || spec.add_qkv_bias);
        add(spec.qk_layernorm, QueryNorm, here, &[head], norm_bias);
        add(spec.qk_layernorm, KeyNorm, here, &[head], norm_bias);
        add(true, AttentionOutput, here, &[hidden, queries], add_bias_linear);
        add(true, MlpNorm, here, &[hidden], norm_bias);
        add(!is_sparse, Up, here, &[gates * spec.ffn_hidden_size, hidden], add_bias_linear);
        add(!is_sparse, Down, here, &[hidden, spec.ffn_hidden_size], add_bias_linear);
        add(is_sparse, Router, here, &[spec.num_moe_experts, hidden], false);
        for expert in 0..spec.num_moe_experts {
            let (here, width) = ((Some(layer), Some(expert)), spec.moe_ffn_hidden_size);
            add(is_sparse, ExpertUp, here, &[gates * width, hidden], add_bias_linear);
            add(is_sparse, ExpertDown, here, &[hidden, width], add_bias_linear);
        }
    }
    add(!is_post_norm, FinalNorm, top, &[hidden], norm_bias);
    add(spec.add_pooler, Pooler, top, &[hidden, hidden], true);
    add(spec.add_lm_head, HeadDense, top, &[hidden, hidden], true);
    add(spec.add_lm_head, HeadNorm, top, &[hidden], true);
    add(spec.bert_binary_head, BinaryHead, top, &[2, hidden], true);
    add(!spec.share_embeddings_and_output_weights, Head, top, &[vocab_size, hidden], false);
    all.extend(spec.add_lm_head.then(|| head_bias(spec)));
    all
}

/// The bias of BERT's masked-LM output layer, whose weight is tied to the embedding.
pub(crate) fn head_bias(spec: &Spec) -> Slot {
    let shape = vec![spec.vocab_size];
    Slot { part: Part::Head, layer: None, expert: None, is_bias: true, shape }
}
