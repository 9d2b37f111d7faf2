//! Config keys and tensor names that several families have.

use serde_json::{Value, json};
use trainio_core::{Error, Result};

use super::Custom;
use super::Field::{self, Always, Only, Same};
use crate::block::{experts, mlp};
use crate::settings::{Object, check_length, flag, setting};
use crate::spec::Spec;
use crate::tower::mtp;

/// What all decoders after Llama have, unless a later line of their table says otherwise.
pub(super) const DECODER: &[Field] = &[
    Same("initializer_range", "init_method_std", "0.02"),
    Same("tie_word_embeddings", "share_embeddings_and_output_weights", "false"),
    Same("attention_dropout", "attention_dropout", "0"),
    Always("normalization", "RMSNorm"),
    Always("gated_linear_unit", "true"),
    Always("add_bias_linear", "false"),
    Always("position_embedding_type", "rope"),
    Always("hidden_dropout", "0"),
    Only("is_causal", "true"),
];
pub(super) const SILU: Field = Same("hidden_act", "activation", "silu");

/// The keys for a decoder's main sizes, with a family's defaults for them.
macro_rules! sizes {
    (vocabulary $vocabulary:tt, hidden $hidden:tt, layers $layers:tt, heads $heads:tt,
     length $length:tt) => {
        &[
            $crate::family::Field::Same("vocab_size", "vocab_size", stringify!($vocabulary)),
            $crate::family::Field::Same("hidden_size", "hidden_size", stringify!($hidden)),
            $crate::family::Field::Same("num_hidden_layers", "num_layers", stringify!($layers)),
            $crate::family::Field::Same(
                "num_attention_heads",
                "num_attention_heads",
                stringify!($heads),
            ),
            $crate::family::Field::Same(
                "max_position_embeddings",
                "seq_length",
                stringify!($length),
            ),
        ]
    };
}
pub(super) use sizes;

/// Megatron has one switch for the biases of all linear layers.
pub(super) const BIASES: Field = Field::Custom(Custom {
    keys: &["attention_bias", "mlp_bias"],
    read: |config, spec| {
        spec.add_bias_linear = flag(config, "attention_bias")?;
        if flag(config, "mlp_bias")? == spec.add_bias_linear {
            return Ok(());
        }
        Err(Error::unsupported(
            "`attention_bias` differs from `mlp_bias`, and Megatron has one switch for both",
        ))
    },
    write: |spec| json!({"attention_bias": spec.add_bias_linear, "mlp_bias": spec.add_bias_linear}),
});

/// For each layer, whether the list `key` has the first of these two `kinds` or the second.
pub(super) fn layer_kinds(
    config: &Object,
    key: &str,
    kinds: [&str; 2],
    num_layers: u64,
) -> Result<Option<Vec<bool>>> {
    let Some(listed) = setting::<Vec<String>>(config, key)? else { return Ok(None) };
    check_length(key, listed.len(), num_layers)?;
    let is_first = |kind: &String| match kinds.contains(&kind.as_str()) {
        true => Ok(kind == kinds[0]),
        false => Err(Error::unsupported(format!("`{key}` has `{kind}`, which Megatron lacks"))),
    };
    listed.iter().map(is_first).collect::<Result<_>>().map(Some)
}

pub(super) fn as_kinds(flags: impl IntoIterator<Item = bool>, kinds: [&str; 2]) -> Value {
    flags.into_iter().map(|is_first| kinds[usize::from(!is_first)]).collect()
}

pub(super) const WINDOW_KINDS: [&str; 2] = ["sliding_attention", "full_attention"];

/// Reads which layers have the sliding window from `layer_types`, or else asks `by_default`.
pub(super) fn read_layer_types(
    config: &Object,
    spec: &mut Spec,
    by_default: impl Fn(u64) -> bool,
) -> Result<()> {
    let listed = layer_kinds(config, "layer_types", WINDOW_KINDS, spec.num_layers)?;
    spec.attention.window_layers =
        listed.or_else(|| Some((0..spec.num_layers).map(by_default).collect()));
    Ok(())
}

pub(super) fn layer_types(spec: &Spec) -> Value {
    as_kinds(spec.attention.windowed_layers(spec.num_layers), WINDOW_KINDS)
}

/// `norm_topk_prob`. A family sets `moe_router_pre_softmax` before it if its default is false.
pub(super) const NORM_TOPK_PROB: Field = Field::Custom(Custom {
    keys: &["norm_topk_prob"],
    read: |config, spec| {
        // A null is false to transformers, and not the default.
        if config.contains_key("norm_topk_prob") {
            spec.experts.moe_router_pre_softmax = !flag(config, "norm_topk_prob")?;
        }
        Ok(())
    },
    write: |spec| json!({"norm_topk_prob": !spec.experts.moe_router_pre_softmax}),
});

/// For a family with no dense MLP, whose `intermediate_size` is the experts' hidden size.
pub(super) const EXPERT_WIDTH: Field = Field::Custom(Custom {
    keys: &[],
    read: |_, _| Ok(()),
    write: |spec| json!({"intermediate_size": spec.experts.moe_ffn_hidden_size}),
});

/// Qwen's keys for the layers that have a dense MLP in place of experts.
pub(super) const DENSE_LAYERS: Field = Field::Custom(Custom {
    keys: &["decoder_sparse_step", "mlp_only_layers"],
    read: |config, spec| {
        let step: u64 = setting(config, "decoder_sparse_step")?.unwrap_or(1);
        let dense: Vec<u64> = setting(config, "mlp_only_layers")?.unwrap_or_default();
        spec.place(&mlp::BLOCK, |layer| {
            dense.contains(&layer) || !(layer + 1).is_multiple_of(step)
        });
        Ok(())
    },
    write: |spec| {
        let dense = (0..).zip(spec.layers_with(&experts::BLOCK)).filter(|it| !it.1);
        json!({"decoder_sparse_step": 1, "mlp_only_layers": dense.map(|it| it.0).collect::<Vec<u64>>()})
    },
});

/// The router that DeepSeek-V3 introduced: sigmoid scores, a bias, and groups of experts. A family
/// sets the defaults of `moe_router_num_groups` and `moe_router_group_topk` before it.
pub(super) const SIGMOID_ROUTER: &[Field] = &[
    Always("moe_router_score_function", "sigmoid"),
    Always("moe_router_enable_expert_bias", "true"),
    NORM_TOPK_PROB,
    Field::Custom(Custom {
        keys: &["n_group", "topk_group"],
        read: |config, spec| {
            let own = &mut spec.experts;
            own.moe_router_num_groups =
                setting(config, "n_group")?.unwrap_or(own.moe_router_num_groups);
            own.moe_router_group_topk =
                setting(config, "topk_group")?.unwrap_or(own.moe_router_group_topk);
            Ok(())
        },
        write: |spec| {
            json!({
                "n_group": spec.experts.moe_router_num_groups.max(1),
                "topk_group": spec.experts.moe_router_group_topk.max(1),
            })
        },
    }),
];

/// `n_shared_experts`, each of which is as wide as a routed expert.
pub(super) const SHARED_EXPERTS: Field = Field::Custom(Custom {
    keys: &["n_shared_experts"],
    read: |config, spec| {
        let count: u32 = setting(config, "n_shared_experts")?.unwrap_or(1);
        let own = &mut spec.experts;
        own.moe_shared_expert_intermediate_size = u64::from(count) * own.moe_ffn_hidden_size;
        Ok(())
    },
    write: |spec| {
        let own = &spec.experts;
        json!({"n_shared_experts": own.moe_shared_expert_intermediate_size / own.moe_ffn_hidden_size.max(1)})
    },
});

/// Gives the first `first_k_dense_replace` layers a dense MLP.
pub(super) fn read_first_dense(config: &Object, spec: &mut Spec, default: u64) -> Result<()> {
    let count = setting(config, "first_k_dense_replace")?.unwrap_or(default);
    spec.place(&mlp::BLOCK, |layer| layer < count);
    Ok(())
}

pub(super) fn write_first_dense(spec: &Spec) -> Value {
    json!({"first_k_dense_replace": spec.layers_with(&mlp::BLOCK).take_while(|it| *it).count()})
}

/// An MTP head whose layers are numbered on from the model's last, as DeepSeek-V3's are.
pub(super) fn mtp_after_layers(spec: &Spec, index: u64) -> Option<mtp::Names> {
    let name = |module: &str| format!("model.layers.{}.{module}", spec.num_layers + index);
    Some(mtp::Names {
        embedding_norm: name("enorm"),
        hidden_norm: name("hnorm"),
        projection: name("eh_proj"),
        final_norm: name("shared_head.norm"),
        blocks: vec![name(""); 2],
        copies: Some(["embed_tokens.weight", "shared_head.head.weight"].map(name)),
    })
}
