//! A framework-neutral description of a model's architecture.
//!
//! Every config is read into a [`Spec`] and written from one. A written config is read back and
//! compared with the spec, which detects any setting that the format cannot express.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::block::attention::Attention;
use crate::block::delta_net::DeltaNet;
use crate::block::experts::Experts;
use crate::block::latent_attention::LatentAttention;
use crate::block::mamba::Mamba;
use crate::block::mlp::Mlp;
use crate::block::{self, BLOCKS, Block, attention, experts, mlp};
use crate::positions::{Positions, Scheme};
use crate::rule::Numbering;
use crate::settings::{Object, fields_of, is_same};

/// The fields that do not affect the model's output at inference.
pub(crate) const WITHOUT_EFFECT: [&str; 6] = [
    "hidden_dropout",
    "attention_dropout",
    "init_method_std",
    "moe_aux_loss_coeff",
    "moe_input_jitter_eps",
    "rope_interleave",
];
const MAX_SIZE: u64 = 1 << 31;
const MAX_LAYERS_TIMES_EXPERTS: u64 = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stack {
    Decoder,
    PreNormEncoder,
    PostNormEncoder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Normalization {
    LayerNorm,
    #[serde(rename = "RMSNorm")]
    RmsNorm,
}

/// A model's architecture: a language tower, with a vision tower and an MTP head if it has them.
///
/// Fields have Megatron's names and defaults where those exist, and each block's fields count as
/// the spec's own. A size of 0 means that the config did not give it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Spec {
    pub stack: Stack,
    /// The number of pairs of a mixer and an MLP, or of blocks if they do not come in pairs.
    pub num_layers: u64,
    /// The [symbol](Block::symbol) of each block, such as `*-*E` for two layers of attention, the
    /// first with a dense MLP and the second with experts.
    pub blocks: String,
    pub hidden_size: u64,
    pub num_attention_heads: u64,
    /// The size of the vocabulary, without padding.
    pub vocab_size: u64,
    pub seq_length: u64,
    pub normalization: Normalization,
    pub layernorm_epsilon: f64,
    /// The epsilon of a second norm on the output of each block, if there is one.
    pub post_norm_epsilon: Option<f64>,
    pub add_bias_linear: bool,
    /// Whether embeddings are multiplied by the square root of the hidden size.
    pub scales_embeddings: bool,
    pub share_embeddings_and_output_weights: bool,
    #[serde(flatten)]
    pub positions: Positions,
    #[serde(flatten)]
    pub attention: Attention,
    #[serde(flatten)]
    pub latent_attention: LatentAttention,
    #[serde(flatten)]
    pub delta_net: DeltaNet,
    #[serde(flatten)]
    pub mamba: Mamba,
    #[serde(flatten)]
    pub mlp: Mlp,
    #[serde(flatten)]
    pub experts: Experts,
    /// The number of further tokens that the multi-token prediction (MTP) head predicts.
    pub mtp_num_layers: u64,
    /// The blocks of each layer of the MTP head.
    pub mtp_blocks: String,
    /// The vision tower's settings, as [`crate::tower::vision::Tower::read`] gives them.
    pub vision: Option<Object>,
    pub num_tokentypes: u64,
    pub add_pooler: bool,
    pub add_lm_head: bool,
    pub bert_binary_head: bool,
    pub hidden_dropout: f64,
    pub attention_dropout: f64,
    pub init_method_std: f64,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            stack: Stack::Decoder,
            num_layers: 0,
            blocks: String::new(),
            hidden_size: 0,
            num_attention_heads: 0,
            vocab_size: 0,
            seq_length: 0,
            normalization: Normalization::LayerNorm,
            layernorm_epsilon: 1e-5,
            post_norm_epsilon: None,
            add_bias_linear: true,
            scales_embeddings: false,
            share_embeddings_and_output_weights: true,
            positions: Positions::default(),
            attention: Attention::default(),
            latent_attention: LatentAttention::default(),
            delta_net: DeltaNet::default(),
            mamba: Mamba::default(),
            mlp: Mlp::default(),
            experts: Experts::default(),
            mtp_num_layers: 0,
            mtp_blocks: String::new(),
            vision: None,
            num_tokentypes: 0,
            add_pooler: false,
            add_lm_head: false,
            bert_binary_head: false,
            hidden_dropout: 0.1,
            attention_dropout: 0.1,
            init_method_std: 0.02,
        }
    }
}

impl Spec {
    pub(crate) fn fields(&self) -> Object {
        fields_of(self)
    }

    /// Validates the sizes. A spec that lists no blocks gets attention and an MLP in each layer.
    pub(crate) fn checked(mut self) -> Result<Self> {
        let required = [
            ("layers", self.num_layers),
            ("hidden size", self.hidden_size),
            ("attention heads", self.num_attention_heads),
        ];
        if let Some((what, _)) = required.iter().find(|(_, size)| *size == 0) {
            return Err(Error::bad_input(format!("the config gives no {what}")));
        }
        for (name, value) in self.fields() {
            check_size(&format!("`{name}`"), value.as_u64().unwrap_or(0))?;
        }
        let num_mtp_blocks = self.mtp_num_layers * self.mtp_blocks.len().max(1) as u64;
        let num_mlps = (self.num_layers.saturating_add(num_mtp_blocks))
            .saturating_mul(self.experts.num_moe_experts.max(1));
        if num_mlps > MAX_LAYERS_TIMES_EXPERTS {
            let message = format!("the config asks for {num_mlps} layers and experts in all");
            return Err(Error::bad_input(message));
        } else if self.layernorm_epsilon < 0.0 {
            let message = format!("the norms' epsilon is {}, below 0", self.layernorm_epsilon);
            return Err(Error::bad_input(message));
        }
        if self.blocks.is_empty() {
            let mlp = if self.experts.num_moe_experts > 0 { &experts::BLOCK } else { &mlp::BLOCK };
            let layer = String::from_iter([attention::BLOCK.symbol, mlp.symbol]);
            self.blocks = layer.repeat(self.num_layers as usize);
        }
        Ok(self)
    }

    /// Validates the spec, fills in derived sizes, and resets settings that have no effect, so that
    /// equivalent specs compare equal.
    pub(crate) fn normalized(mut self) -> Result<Self> {
        if !self.blocks.is_empty() {
            self.num_layers = self.blocks.len() as u64 / if self.has_pairs() { 2 } else { 1 };
        }
        self = self.checked()?;
        if self.mtp_blocks.is_empty() {
            self.mtp_blocks = self.blocks[self.blocks.len().saturating_sub(2)..].into();
        }
        BLOCKS.iter().try_for_each(|block| (block.normalize)(&mut self))?;
        self.positions.normalize()?;
        Ok(self)
    }

    /// Whether the language tower or the MTP head has a block of this kind.
    pub(crate) fn has(&self, block: &Block) -> bool {
        self.blocks.contains(block.symbol)
            || self.mtp_num_layers > 0 && self.mtp_blocks.contains(block.symbol)
    }

    /// Whether the blocks come in pairs of a mixer and an MLP, as in a plain transformer.
    pub(crate) fn has_pairs(&self) -> bool {
        self.blocks.len().is_multiple_of(2)
            && block::all(&self.blocks).enumerate().all(|(at, it)| it.is_mixer == (at % 2 == 0))
    }

    /// For each pair of blocks, whether it has a block of this kind.
    pub(crate) fn layers_with(&self, block: &Block) -> impl Iterator<Item = bool> {
        Numbering::Layers.layers_with(self, block)
    }

    /// Makes `block` the mixer, or the MLP, of each pair of blocks whose index `is_chosen` accepts.
    pub(crate) fn place(&mut self, block: &Block, is_chosen: impl Fn(u64) -> bool) {
        let is_replaced = |at: u64| block.is_mixer == at.is_multiple_of(2) && is_chosen(at / 2);
        let symbols = (0..).zip(self.blocks.chars());
        self.blocks =
            symbols.map(|(at, old)| if is_replaced(at) { block.symbol } else { old }).collect();
    }

    /// The fields that make the two models compute different outputs, as `(name, ours, theirs)`.
    pub(crate) fn differences(&self, other: &Self) -> Vec<(String, Value, Value)> {
        let is_idle = |name: &str| match name {
            "seq_length" => self.positions.position_embedding_type != Scheme::LearnedAbsolute,
            "ffn_hidden_size" => !self.has(&mlp::BLOCK),
            "mtp_blocks" => self.mtp_num_layers == 0,
            _ => WITHOUT_EFFECT.contains(&name),
        };
        let pairs = self.fields().into_iter().zip(other.fields().into_values());
        let all = pairs.map(|((name, ours), theirs)| (name, ours, theirs));
        all.filter(|(name, ours, theirs)| !is_same(ours, theirs) && !is_idle(name)).collect()
    }

    /// Fails unless `reread` is the same model as `self`. `reread` is the result of writing `self`
    /// as a config and reading it back, and `holder` names that config's format in the error.
    pub(crate) fn check_round_trip(&self, holder: &str, reread: &Self) -> Result<()> {
        let describe = |(name, ours, _): (String, Value, Value)| match name.as_str() {
            "vision" if self.vision.is_some() => "this vision tower".into(),
            _ => format!("`{name}` = {}", excerpt(&ours.to_string())),
        };
        let lost: Vec<_> = self.differences(reread).into_iter().map(describe).collect();
        if lost.is_empty() {
            return Ok(());
        }
        Err(Error::unsupported(format!("{holder} has no counterpart for {}", lost.join(", "))))
    }

    /// The value for Megatron's `make_vocab_size_divisible_by`. A vocabulary that is divisible by 8
    /// gets a divisor that adds no padding. Any other is padded to a multiple of 128.
    pub(crate) fn vocab_multiple(&self) -> u64 {
        match self.vocab_size.trailing_zeros() {
            zeros @ 3..7 => 1 << zeros,
            _ => 128,
        }
    }

    pub(crate) fn padded_vocab_size(&self) -> u64 {
        self.vocab_size.next_multiple_of(self.vocab_multiple())
    }
}

/// Fails if `size` is larger than in any model. Sums of a few sizes that pass cannot overflow, and
/// neither can a product of two.
pub(crate) fn check_size(what: &str, size: u64) -> Result<()> {
    match size <= MAX_SIZE {
        true => Ok(()),
        false => Err(Error::bad_input(format!("{what} is {size}, which no model has"))),
    }
}

/// Fails if one of a block's sizes, given by name, is 0.
pub(crate) fn check_given(sizes: &[(&str, u64)]) -> Result<()> {
    match sizes.iter().find(|(_, size)| *size == 0) {
        Some((name, _)) => Err(Error::bad_input(format!("the config gives no `{name}`"))),
        None => Ok(()),
    }
}
