//! Qwen2.5-VL. Bridge runs transformers' own vision tower, so its tensors are copied.

use serde_json::json;

use super::Field::{self, Always, Same};
use super::llama::PLAIN;
use super::qwen2::{WINDOW_KEYS, read_last_layers_window, write_windowed_layers};
use super::qwen3_vision::QWEN3_VL_TOWER;
use super::rope::ROPE;
use super::shared::{DECODER, SILU, sizes};
use super::{Custom, Family};
use crate::megatron::class::ModelClass;
use crate::rule::Rules;
use crate::tower::vision::{Sizes, Tower, copy};

pub(super) const QWEN2_5_VL: Family = Family {
    name: "qwen2_5_vl",
    architecture: "Qwen2_5_VLForConditionalGeneration",
    config: &[
        sizes!(vocabulary 152064, hidden 8192, layers 80, heads 64, length 32768),
        DECODER,
        &[
            SILU,
            Always("rotary_base", "1e6"),
            Always("mrope_section", "[16, 24, 24]"),
            ROPE,
            Always("add_qkv_bias", "true"),
            Same("num_key_value_heads", "num_query_groups", "8"),
            Same("intermediate_size", "ffn_hidden_size", "29568"),
            Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
            Field::Custom(Custom {
                keys: WINDOW_KEYS,
                read: |config, spec| read_last_layers_window(config, spec, 80),
                write: write_windowed_layers,
            }),
        ],
    ],
    vision: Some((&TOWER, "qwen2_5_vl_text")),
    bridge: &ModelClass {
        name: "qwen_vl.qwen25_vl_provider.Qwen25VLModelProvider",
        write: |spec, fields| {
            fields.extend(Tower::write_for_bridge(spec, "Qwen2_5_VLVisionConfig"));
            Ok(())
        },
        read: |fields| Ok(json!({"vision": TOWER.read(fields)?})),
        ..ModelClass::GPT_PROVIDER
    },
    classes: &["Qwen25VL"],
    ..PLAIN
};

const TOWER: Tower = Tower {
    name: "qwen2_5_vl",
    settings: &[
        ("depth", "32"),
        ("hidden_size", "3584"),
        ("hidden_act", "silu"),
        ("intermediate_size", "3420"),
        ("num_heads", "16"),
        ("in_channels", "3"),
        ("patch_size", "14"),
        ("spatial_merge_size", "2"),
        ("temporal_patch_size", "2"),
        ("tokens_per_second", "4"),
        ("window_size", "112"),
        ("out_hidden_size", "3584"),
        ("fullatt_block_indexes", "[7, 15, 23, 31]"),
    ],
    fixed: &[("rope_theta", "10000")],
    rules,
    ..QWEN3_VL_TOWER
};

fn rules(sizes: &Sizes<'_>, rules: &mut Rules<'_>) {
    let [hidden, width, patch] =
        ["hidden_size", "intermediate_size", "patch_size"].map(|it| sizes.of(it));
    let kernel = [hidden, sizes.of("in_channels"), sizes.of("temporal_patch_size"), patch, patch];
    copy(rules, "visual.patch_embed.proj", &kernel, false);
    for layer in 0..sizes.of("depth") {
        let mut add = |name, shape: &[u64]| {
            copy(rules, &format!("visual.blocks.{layer}.{name}"), shape, shape.len() > 1);
        };
        add("norm1", &[hidden]);
        add("attn.qkv", &[3 * hidden, hidden]);
        add("attn.proj", &[hidden, hidden]);
        add("norm2", &[hidden]);
        add("mlp.gate_proj", &[width, hidden]);
        add("mlp.up_proj", &[width, hidden]);
        add("mlp.down_proj", &[hidden, width]);
    }
    let merged = hidden * sizes.of("spatial_merge_size").pow(2);
    copy(rules, "visual.merger.ln_q", &[hidden], false);
    copy(rules, "visual.merger.mlp.0", &[merged, merged], true);
    copy(rules, "visual.merger.mlp.2", &[sizes.of("out_hidden_size"), merged], true);
}
