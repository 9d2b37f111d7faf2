//! A framework-neutral description of a model's architecture.
//!
//! Every config is read into a [`Spec`] and written from one. A written config is read back and
//! compared with the spec, which detects any setting that the format cannot express.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

pub(crate) type Object = Map<String, Value>;

/// The fields that affect only training, and not the model's output at inference.
const TRAINING_ONLY: [&str; 5] = [
    "hidden_dropout",
    "attention_dropout",
    "init_method_std",
    "moe_aux_loss_coeff",
    "moe_input_jitter_eps",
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

/// The activation function, serialised under transformers' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Activation {
    #[serde(alias = "swish")]
    Silu,
    #[serde(alias = "gelu_python")]
    Gelu,
    /// The tanh approximation of GELU.
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    Relu,
    Relu2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Normalization {
    LayerNorm,
    #[serde(rename = "RMSNorm")]
    RmsNorm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Positions {
    LearnedAbsolute,
    Rope,
}

/// RoPE scaling, serialised in the form of transformers' `rope_scaling`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "rope_type", rename_all = "snake_case")]
pub(crate) enum RopeScaling {
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: u64,
    },
}

/// A model's architecture. Fields have Megatron's names and defaults where those exist. A size of 0
/// means that the config did not give it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Spec {
    pub stack: Stack,
    pub num_layers: u64,
    pub hidden_size: u64,
    pub ffn_hidden_size: u64,
    pub num_attention_heads: u64,
    pub num_query_groups: u64,
    pub kv_channels: u64,
    /// The size of the vocabulary, without padding.
    pub vocab_size: u64,
    pub seq_length: u64,
    pub normalization: Normalization,
    pub layernorm_epsilon: f64,
    pub activation: Activation,
    pub gated_linear_unit: bool,
    pub add_bias_linear: bool,
    /// Bias on QKV only. It is false when `add_bias_linear` gives every linear layer a bias.
    pub add_qkv_bias: bool,
    pub qk_layernorm: bool,
    pub share_embeddings_and_output_weights: bool,
    pub position_embedding_type: Positions,
    pub rotary_base: f64,
    pub rope_scaling: Option<RopeScaling>,
    /// The number of tokens that each token attends to, itself included.
    pub sliding_window: Option<u64>,
    /// Which layers use the sliding window. `None` means all of them.
    pub window_layers: Option<Vec<bool>>,
    pub num_moe_experts: u64,
    pub moe_ffn_hidden_size: u64,
    pub moe_router_topk: u64,
    pub moe_router_pre_softmax: bool,
    /// Which layers have experts. `None` means all of them.
    pub moe_layers: Option<Vec<bool>>,
    pub num_tokentypes: u64,
    pub add_pooler: bool,
    pub add_lm_head: bool,
    pub bert_binary_head: bool,
    pub hidden_dropout: f64,
    pub attention_dropout: f64,
    pub init_method_std: f64,
    pub moe_aux_loss_coeff: f64,
    pub moe_input_jitter_eps: f64,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            stack: Stack::Decoder,
            num_layers: 0,
            hidden_size: 0,
            ffn_hidden_size: 0,
            num_attention_heads: 0,
            num_query_groups: 0,
            kv_channels: 0,
            vocab_size: 0,
            seq_length: 0,
            normalization: Normalization::LayerNorm,
            layernorm_epsilon: 1e-5,
            activation: Activation::Gelu,
            gated_linear_unit: false,
            add_bias_linear: true,
            add_qkv_bias: false,
            qk_layernorm: false,
            share_embeddings_and_output_weights: true,
            position_embedding_type: Positions::LearnedAbsolute,
            rotary_base: 10_000.0,
            rope_scaling: None,
            sliding_window: None,
            window_layers: None,
            num_moe_experts: 0,
            moe_ffn_hidden_size: 0,
            moe_router_topk: 2,
            moe_router_pre_softmax: false,
            moe_layers: None,
            num_tokentypes: 0,
            add_pooler: false,
            add_lm_head: false,
            bert_binary_head: false,
            hidden_dropout: 0.1,
            attention_dropout: 0.1,
            init_method_std: 0.02,
            moe_aux_loss_coeff: 0.0,
            moe_input_jitter_eps: 0.0,
        }
    }
}

impl Spec {
    /// Builds a spec from `(key, field, value)` triples. `key` is the field's name in the user's
    /// file, and is used in error messages. A null value counts as missing.
    pub(crate) fn from_fields<'a>(
        fields: impl IntoIterator<Item = (&'a str, &'a str, &'a Value)>,
    ) -> Result<Self> {
        let mut all = Object::new();
        for (key, field, value) in fields.into_iter().filter(|(.., value)| !value.is_null()) {
            let one = Object::from_iter([(field.to_owned(), value.clone())]);
            if let Err(cause) = Self::deserialize(Value::from(one)) {
                let value = excerpt(&value.to_string());
                return Err(Error::unsupported(format!("`{key}` is {value}: {cause}")));
            }
            all.insert(field.to_owned(), value.clone());
        }
        let spec = Self::deserialize(Value::from(all));
        spec.map_err(|cause| Error::bad_input(cause.to_string()))?.normalized()
    }

    pub(crate) fn fields(&self) -> Object {
        object(serde_json::json!(self))
    }

    /// Validates the spec, fills in derived sizes, and resets settings that have no effect, so that
    /// equivalent specs compare equal.
    pub(crate) fn normalized(mut self) -> Result<Self> {
        let required = [
            ("layers", self.num_layers),
            ("hidden size", self.hidden_size),
            ("attention heads", self.num_attention_heads),
        ];
        if let Some((what, _)) = required.iter().find(|(_, size)| *size == 0) {
            return Err(Error::bad_input(format!("the config gives no {what}")));
        }
        let is_huge = |(_, value): &(String, Value)| value.as_u64().is_some_and(|it| it > MAX_SIZE);
        let num_mlps = self.num_layers.saturating_mul(self.num_moe_experts.max(1));
        if let Some((name, value)) = self.fields().into_iter().find(is_huge) {
            return Err(Error::bad_input(format!("`{name}` is {value}, which no model has")));
        } else if num_mlps > MAX_LAYERS_TIMES_EXPERTS {
            let message = format!("the config asks for {num_mlps} layers and experts in all");
            return Err(Error::bad_input(message));
        }

        if self.layernorm_epsilon < 0.0 {
            let message = format!("the norms' epsilon is {}, below 0", self.layernorm_epsilon);
            return Err(Error::bad_input(message));
        }

        let or = |size: u64, default: u64| if size == 0 { default } else { size };
        let heads = self.num_attention_heads;
        self.ffn_hidden_size = or(self.ffn_hidden_size, 4 * self.hidden_size);
        self.num_query_groups = or(self.num_query_groups, heads);
        self.kv_channels = or(self.kv_channels, self.hidden_size / heads);
        self.add_qkv_bias &= !self.add_bias_linear;
        if !heads.is_multiple_of(self.num_query_groups) || self.kv_channels == 0 {
            return Err(Error::bad_input(format!(
                "{heads} attention heads do not fit {} key and value heads and a width of {}",
                self.num_query_groups, self.hidden_size
            )));
        }
        for layers in [&mut self.window_layers, &mut self.moe_layers] {
            if layers.as_ref().is_some_and(|it| it.len() as u64 != self.num_layers) {
                let message = format!("a list in the config is not of {} layers", self.num_layers);
                return Err(Error::bad_input(message));
            }
            layers.take_if(|it| !it.contains(&false));
        }
        let is_nowhere = |it: &Option<Vec<bool>>| it.as_ref().is_some_and(|it| !it.contains(&true));
        let blank = Self::default();
        if self.sliding_window.is_none() || is_nowhere(&self.window_layers) {
            (self.sliding_window, self.window_layers) = (None, None);
        }
        if self.position_embedding_type != Positions::Rope {
            (self.rotary_base, self.rope_scaling) = (blank.rotary_base, None);
        }
        self.rope_scaling.take_if(|it| *it == RopeScaling::Linear { factor: 1.0 });
        if self.num_moe_experts == 0 || is_nowhere(&self.moe_layers) {
            (self.num_moe_experts, self.moe_ffn_hidden_size, self.moe_layers) = (0, 0, None);
            (self.moe_router_topk, self.moe_router_pre_softmax) = (blank.moe_router_topk, false);
        } else {
            self.moe_ffn_hidden_size = or(self.moe_ffn_hidden_size, self.ffn_hidden_size);
        }
        Ok(self)
    }

    pub(crate) fn has_experts(&self, layer: u64) -> bool {
        self.num_moe_experts > 0 && self.moe_layers.as_ref().is_none_or(|it| it[layer as usize])
    }

    /// The fields that make the two models compute different outputs, as `(name, ours, theirs)`.
    pub(crate) fn differences(&self, other: &Self) -> Vec<(String, Value, Value)> {
        let is_idle = |name: &str| match name {
            "seq_length" => self.position_embedding_type == Positions::Rope,
            "ffn_hidden_size" => self.num_moe_experts > 0 && self.moe_layers.is_none(),
            _ => TRAINING_ONLY.contains(&name),
        };
        let pairs = self.fields().into_iter().zip(other.fields().into_values());
        let all = pairs.map(|((name, ours), theirs)| (name, ours, theirs));
        all.filter(|(name, ours, theirs)| ours != theirs && !is_idle(name)).collect()
    }

    /// Fails unless `reread` is the same model as `self`. `reread` is the result of writing `self`
    /// as a config and reading it back, and `holder` names that config's format in the error.
    pub(crate) fn check_round_trip(&self, holder: &str, reread: &Self) -> Result<()> {
        let lost = self.differences(reread);
        if lost.is_empty() {
            return Ok(());
        }
        let lost: Vec<_> =
            lost.iter().map(|(name, ours, _)| format!("`{name}` = {ours}")).collect();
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

/// The entries of a JSON object. Any other value gives an empty map.
pub(crate) fn object(value: Value) -> Object {
    if let Value::Object(entries) = value { entries } else { Object::new() }
}

/// The value of a key, unless it is missing or null.
pub(crate) fn given<'a>(config: &'a Object, key: &str) -> Option<&'a Value> {
    config.get(key).filter(|value| !value.is_null())
}

/// The value of a key as a `T`, unless it is missing or null.
pub(crate) fn setting<T: serde::de::DeserializeOwned>(
    config: &Object,
    key: &str,
) -> Result<Option<T>> {
    let parse = |value: &Value| {
        let wrong = |cause| format!("`{key}` is {}: {cause}", excerpt(&value.to_string()));
        T::deserialize(value).map_err(|cause| Error::unsupported(wrong(cause)))
    };
    given(config, key).map(parse).transpose()
}

/// Parses a value from one of the constant tables. Text that is not JSON, such as `silu`, is taken
/// as a string.
pub(crate) fn literal(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// Fails if `key` is set to anything other than `only`.
pub(crate) fn require(config: &Object, key: &str, only: &Value) -> Result<()> {
    let is_same = |value: &&Value| match (value.as_f64(), only.as_f64()) {
        (Some(a), Some(b)) => a == b,
        _ => *value == only,
    };
    match given(config, key).filter(|value| !is_same(value)) {
        None => Ok(()),
        Some(value) => Err(Error::unsupported(format!(
            "`{key}` is {}, which has no counterpart on the other side",
            excerpt(&value.to_string())
        ))
        .with_hint(format!("only a model with `{key}` = {only} converts exactly"))),
    }
}

pub(crate) fn no_counterpart(key: &str, value: &str) -> Error {
    Error::unsupported(format!("`{key}` is `{}`, which no known family has", excerpt(value)))
}
