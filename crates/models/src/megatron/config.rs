//! A [`Spec`] under the field names of megatron-core's `TransformerConfig` and its models.

use serde_json::{Value, json};
use trainio_checkpoint::Dtype;
use trainio_core::{Error, Result};

use super::class::ModelClass;
use super::layer_spec;
use super::python_names::reference;
use crate::block::mlp::Activation;
use crate::block::{self, BLOCKS, attention, experts, latent_attention};
use crate::positions::{RopeScaling, Scheme};
use crate::rule::{Conventions, Numbering};
use crate::settings::{Object, flag, from_fields, no_counterpart, object, require_all, setting};
use crate::spec::{Spec, Stack};

/// The fields that every config has, with the same name and meaning as in a [`Spec`].
const SAME: [&str; 20] = [
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "normalization",
    "layernorm_epsilon",
    "gated_linear_unit",
    "add_bias_linear",
    "add_qkv_bias",
    "qk_layernorm",
    "share_embeddings_and_output_weights",
    "position_embedding_type",
    "rotary_base",
    "hidden_dropout",
    "attention_dropout",
    "init_method_std",
    "seq_length",
    "vocab_size",
];
const SAME_FOR_EXPERTS: [&str; 5] = [
    "num_moe_experts",
    "moe_ffn_hidden_size",
    "moe_router_topk",
    "moe_router_pre_softmax",
    "moe_input_jitter_eps",
];

/// Settings that change the output and that no block has, each with the value that turns it off.
/// Any other value is refused.
const REFUSED: [(&str, &str); 15] = [
    ("apply_residual_connection_post_layernorm", "false"),
    ("heterogeneous_block_specs", "false"),
    ("heterogeneous_layers_config_path", "null"),
    ("heterogeneous_layers_config_encoded_json", "null"),
    ("hybrid_layer_config_list", "null"),
    ("attn_logit_softcapping", "null"),
    ("qk_l2_norm", "false"),
    ("activation_func_tanh_clamp_scale", "null"),
    ("activation_func_tanh_clamp_scale_linear", "null"),
    ("use_mup", "false"),
    ("enable_mhc_connections", "false"),
    ("wide_residual", "null"),
    ("wide_residual_num_streams", "null"),
    ("moe_mlp_glu_interleave_size", "null"),
    // ModelOpt's quantisation, pruning and draft models.
    ("transformations", "null"),
];
pub(crate) const PATTERN: &str = "hybrid_layer_pattern";
const MTP_PATTERN: &str = "mtp_hybrid_override_pattern";

/// A saved config, with the class whose fields it has.
#[derive(Clone)]
pub(crate) struct Config {
    pub fields: Object,
    pub class: &'static ModelClass,
}

/// Writes the fields that every framework has. `tanh_gelu` is the dotted name of the framework's
/// function for the tanh approximation of GELU.
pub(crate) fn write(
    spec: &Spec,
    conventions: Conventions,
    dtype: Dtype,
    tanh_gelu: &str,
) -> Result<Object> {
    let values = spec.fields();
    let names = SAME.iter().chain(SAME_FOR_EXPERTS.iter().filter(|_| spec.has(&experts::BLOCK)));
    let mut config: Object = names.map(|&name| (name.into(), values[name].clone())).collect();
    let linear = match spec.positions.rope_scaling {
        Some(RopeScaling::Linear { factor }) => Some(factor),
        _ => None,
    };
    let (mlp, window) = (&spec.mlp, spec.attention.sliding_window);
    config.extend(object(json!({
        "activation_func": reference(mlp.activation.function(tanh_gelu)),
        // Fusion is on only for SwiGLU, because fused GELU is the tanh approximation.
        "bias_activation_fusion": mlp.activation == Activation::Silu && mlp.gated_linear_unit,
        "window_size": window.map(|window| [window.saturating_sub(1), 0]),
        "seq_len_interpolation_factor": linear,
        "make_vocab_size_divisible_by": spec.vocab_multiple(),
        "params_dtype": reference(&format!("torch.{}", dtype.name())),
        "bf16": dtype == Dtype::BF16,
        "fp16": dtype == Dtype::F16,
    })));
    if spec.positions.rotary_base.fract() == 0.0 {
        config["rotary_base"] = (spec.positions.rotary_base as u64).into();
    }
    for block in BLOCKS.into_iter().filter(|block| spec.has(block)) {
        (block.write)(spec, conventions.numbering, &mut config)?;
    }
    if conventions.zero_centered_gamma {
        config.insert("layernorm_zero_centered_gamma".into(), true.into());
    }
    if spec.mtp_num_layers > 0 {
        config.insert("mtp_num_layers".into(), spec.mtp_num_layers.into());
    }
    if conventions.numbering == Numbering::Blocks {
        let head = format!("/{}", spec.mtp_blocks).repeat(spec.mtp_num_layers as usize);
        config["num_layers"] = spec.blocks.len().into();
        config.insert(PATTERN.into(), format!("{}{head}", spec.blocks).into());
        config.insert("is_hybrid_model".into(), true.into());
    }
    Ok(config)
}

/// Writes the fields that Megatron and Bridge have and NeMo lacks.
pub(crate) fn write_newer_fields(spec: &Spec, config: &mut Object) -> Result<()> {
    spec.positions.write_newer_fields(config, !spec.has(&latent_attention::BLOCK))?;
    attention::write_window_layers(spec, config);
    Ok(())
}

/// The layer pattern of a `HybridModel`'s config.
pub(crate) fn pattern(config: &Object) -> Result<Option<String>> {
    Ok(setting(config, PATTERN)?.or(setting(config, "hybrid_override_pattern")?))
}

impl Config {
    /// The config of one of megatron-core's own models.
    pub(crate) fn plain(fields: Object) -> Self {
        Self { fields, class: &ModelClass::GPT_PROVIDER }
    }

    /// Reads the model. The config does not say whether it is an encoder or a decoder, or which
    /// output heads it has. Those are inferred from the tensors later.
    pub(crate) fn read(&self) -> Result<(Spec, Conventions)> {
        let mut config = self.fields.clone();
        let of_class = object((self.class.read)(&mut config)?);
        let config = &config;
        let names = SAME.iter().chain(&["num_moe_experts", "mtp_num_layers"]);
        let fields = names.filter_map(|&name| Some((name, name, config.get(name)?)));
        let of_class = of_class.iter().map(|(name, value)| (name.as_str(), name.as_str(), value));
        let mut spec: Spec = from_fields(fields.chain(of_class))?;
        require_all(config, &REFUSED)?;
        let numbering = read_pattern(config, &mut spec)?;
        let mut spec = spec.checked()?;
        spec.positions.read(config, spec.num_layers)?;
        BLOCKS.iter().try_for_each(|block| (block.read)(config, &mut spec, numbering))?;
        layer_spec::check(config, self.class)?;
        if let Some(longest) = setting::<u64>(config, "max_position_embeddings")? {
            spec.seq_length = match spec.positions.position_embedding_type {
                Scheme::LearnedAbsolute => longest,
                _ => longest.max(spec.seq_length),
            };
        }
        let conventions = Conventions {
            rotary_interleaved: spec.positions.is_rope() && flag(config, "rotary_interleaved")?,
            zero_centered_gamma: flag(config, "layernorm_zero_centered_gamma")?,
            numbering,
        };
        if conventions.rotary_interleaved && spec.positions.mrope_section.is_some() {
            return Err(no_counterpart("rotary_interleaved", "set beside `mrope`"));
        }
        Ok((spec.normalized()?, conventions))
    }

    /// Fails unless reading the config back gives `spec`. `holder` names the target framework in
    /// the error.
    pub(crate) fn check_holds(&self, holder: &str, spec: &Spec) -> Result<()> {
        let Spec {
            stack,
            vocab_size,
            num_tokentypes,
            add_pooler,
            add_lm_head,
            bert_binary_head,
            ..
        } = *spec;
        let (rest, _) = self.read()?;
        let reread = Spec {
            stack,
            vocab_size,
            num_tokentypes,
            add_pooler,
            add_lm_head,
            bert_binary_head,
            ..rest
        };
        spec.check_round_trip(holder, &reread)
    }
}

/// Takes the blocks from a hybrid pattern such as `G-G-|*-/*-`, if there is one. A `|` stands
/// between pipeline stages, and a `/` before each layer of the MTP head.
fn read_pattern(config: &Object, spec: &mut Spec) -> Result<Numbering> {
    let Some(pattern) = pattern(config)? else {
        require_all(config, &[("is_hybrid_model", "false")])?;
        return Ok(Numbering::Layers);
    };
    let mut sections = pattern.split('/').filter(|it| !it.is_empty());
    spec.blocks = sections.next().unwrap_or_default().replace('|', "");
    let head: Vec<_> = sections.collect();
    spec.mtp_num_layers = spec.mtp_num_layers.max(head.len() as u64);
    spec.mtp_blocks = match head.first() {
        Some(first) => (*first).into(),
        None => setting(config, MTP_PATTERN)?.unwrap_or_default(),
    };
    let mut symbols = spec.blocks.chars().chain(spec.mtp_blocks.chars());
    if symbols.any(|it| block::find(it).is_none()) || head.iter().any(|it| *it != spec.mtp_blocks) {
        return Err(no_counterpart(PATTERN, &pattern));
    }
    spec.num_layers = spec.blocks.len() as u64;
    Ok(Numbering::Blocks)
}

/// Fails unless megatron-core's own `BertModel` or `GPTModel` can express this model.
pub(crate) fn check_core_model(holder: &str, spec: &Spec) -> Result<()> {
    let lacks = match spec.stack {
        Stack::PostNormEncoder => "a BERT that normalises after each residual",
        Stack::PreNormEncoder if !spec.add_lm_head => "a BERT without its prediction head",
        Stack::PreNormEncoder if spec.add_pooler != spec.bert_binary_head => {
            "a BERT with a pooler and no next-sentence head"
        }
        _ => return Ok(()),
    };
    Err(Error::unsupported(format!("{holder} has no counterpart for {lacks}")))
}

/// Copies the entries of `more` whose keys start with `prefix` and that `config` lacks.
pub(crate) fn fill_in(config: &mut Object, more: &Object, prefix: &str) {
    for (key, value) in more.iter().filter(|(key, _)| key.starts_with(prefix)) {
        if config.get(key).is_none_or(Value::is_null) {
            config.insert(key.clone(), value.clone());
        }
    }
}
