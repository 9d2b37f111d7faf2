//! The command line that makes Megatron-LM build an imported model and load it.
//!
//! `--use-checkpoint-args` restores only some of the saved `args`. It drops RoPE scaling, the
//! norms' epsilon, `qk_layernorm`, the attention window, the choice of GELU, BERT's head and the
//! router's jitter, and Megatron then silently trains a different model. So these flags state
//! everything, and give the same model with or without that option.

use serde_json::{Value, json};
use trainio_core::{Error, Result};
use trainio_store::Location;

use super::RELEASE;
use super::namespace::saved_args;
use crate::block::BLOCKS;
use crate::settings::{Object, given, literal};

/// The `args` that are set by a flag of the same name, each with its default. The flag is omitted
/// if the value is the default.
const VALUES: [(&str, &str); 37] = [
    ("num_layers", "null"),
    ("hidden_size", "null"),
    ("ffn_hidden_size", "null"),
    ("num_attention_heads", "null"),
    ("num_query_groups", "null"),
    ("kv_channels", "null"),
    ("max_position_embeddings", "null"),
    ("position_embedding_type", "null"),
    ("rotary_base", "10000"),
    ("rope_scaling_factor", "null"),
    ("rotary_seq_len_interpolation_factor", "null"),
    ("rotary_percent", "1.0"),
    ("no_rope_freq", "null"),
    ("rotary_scaling_factor", "null"),
    ("mscale", "null"),
    ("mscale_all_dim", "null"),
    ("yarn_original_max_position_embeddings", "null"),
    ("yarn_beta_fast", "null"),
    ("yarn_beta_slow", "null"),
    ("hybrid_layer_pattern", "null"),
    ("spec", "null"),
    ("mtp_num_layers", "null"),
    ("window_size", "null"),
    ("window_attn_skip_freq", "null"),
    ("normalization", "null"),
    ("norm_epsilon", "null"),
    ("num_experts", "null"),
    ("moe_layer_freq", "1"),
    ("moe_ffn_hidden_size", "null"),
    ("moe_router_topk", "null"),
    ("moe_aux_loss_coeff", "null"),
    ("moe_input_jitter_eps", "null"),
    ("hidden_dropout", "null"),
    ("attention_dropout", "null"),
    ("init_method_std", "0.02"),
    // Megatron only records this size, so that an export knows which rows are padding.
    ("vocab_size", "null"),
    // Without this one, Megatron sizes the embedding by the tokenizer and drops the other rows.
    ("padded_vocab_size", "null"),
];

/// The `args` that are true if a flag of the same name is there.
const SWITCHES: [&str; 10] = [
    "group_query_attention",
    "use_rope_scaling",
    "swiglu",
    "squared_relu",
    "quick_geglu",
    "apply_layernorm_1p",
    "add_qkv_bias",
    "qk_layernorm",
    "untie_embeddings_and_output_weights",
    "moe_router_pre_softmax",
];

/// A tokenizer that transformers can load has one of these files.
const VOCABULARIES: [&str; 4] = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"];

/// The flags for the import in `folder`. They come from its files, so a cached one has them too.
pub(crate) fn for_import(folder: &Location) -> Result<Vec<String>> {
    let folder = folder.absolute()?;
    let (release, mut is_bert) = (folder.join(RELEASE), false);
    let opened = trainio_checkpoint::open_torch_dist(&release, &mut |key| {
        is_bert |= key.starts_with("encoder.");
        false
    })?;
    let args = saved_args(&opened.root).ok_or_else(|| {
        Error::bad_input(format!("`{release}` has no `args`"))
            .with_hint("pass `--overwrite` to convert again")
    })?;

    let mut flags = vec!["--pretrained-checkpoint".into(), folder.to_string()];
    flags.extend(for_args(&args)?);
    if is_bert && args.get("bert_binary_head").is_some_and(|it| it == false) {
        flags.push("--bert-no-binary-head".into());
    }
    let tokenizer = release.join("tokenizer");
    for name in VOCABULARIES {
        if tokenizer.join(name).try_exists()? {
            flags.extend(["--tokenizer-type", "HuggingFaceTokenizer"].map(String::from));
            flags.extend(["--tokenizer-model".into(), tokenizer.to_string()]);
            break;
        }
    }
    Ok(flags)
}

/// The flags that set these `args`. Fails if Megatron-LM's command line cannot express one.
pub(super) fn for_args(args: &Object) -> Result<Vec<String>> {
    let is = |key: &str, state: bool| args.get(key).is_some_and(|it| it == state);
    let flag = |key: &str| format!("--{}", key.replace('_', "-"));
    let mut flags = Vec::new();
    let of_blocks = BLOCKS.iter().flat_map(|block| block.flags).map(|key| (*key, "false"));
    for (key, default) in VALUES.into_iter().chain(of_blocks) {
        let Some(value) = given(args, key).filter(|it| **it != literal(default)) else { continue };
        let whole =
            value.as_f64().filter(|it| it.fract() == 0.0 && *it >= 0.0).map(|it| json!(it as u64));
        let text = match (key, value) {
            ("num_query_groups", _) if !is("group_query_attention", true) => continue,
            // The flag takes only integers, but `--use-checkpoint-args` restores a fractional
            // value.
            ("rotary_base", _) if whole.is_none() => {
                flags.push("--use-checkpoint-args".into());
                continue;
            }
            ("rotary_seq_len_interpolation_factor", _) if whole.is_none() => {
                return Err(Error::unsupported(format!(
                    "the `linear` RoPE scaling has a factor of {value}, and Megatron-LM's `{}` \
                     takes whole numbers only",
                    flag(key)
                ))
                .with_hint("import it with `--to bridge` or `--to nemo`"));
            }
            (_, Value::Bool(_)) => {
                flags.push(flag(key));
                continue;
            }
            ("spec", Value::Array(words)) => {
                flags.push(flag(key));
                flags.extend(words.iter().filter_map(Value::as_str).map(String::from));
                continue;
            }
            // A value that starts with a dash would be taken for a flag.
            (_, Value::String(text)) if text.starts_with('-') => {
                flags.push(format!("{}={text}", flag(key)));
                continue;
            }
            ("window_size", _) => value.to_string().trim_matches(['[', ']']).into(),
            (_, Value::String(text)) => text.clone(),
            _ => whole.as_ref().unwrap_or(value).to_string(),
        };
        flags.extend([flag(key), text]);
    }
    flags.extend(SWITCHES.into_iter().filter(|key| is(key, true)).map(flag));
    if is("yarn_correction_range_round_to_int", false) {
        flags.push("--no-yarn-correction-range-round-to-int".into());
    }
    if is("apply_rope_fusion", false) {
        flags.push("--no-rope-fusion".into());
    }
    if is("add_bias_linear", false) {
        flags.push("--disable-bias-linear".into());
    }
    // The fused GELU kernel computes the tanh approximation, so exact GELU needs it turned off.
    if is("bias_gelu_fusion", false) && is("swiglu", false) {
        flags.push("--no-bias-gelu-fusion".into());
    }
    Ok(flags)
}
