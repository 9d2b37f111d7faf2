//! The vision tower of Qwen3-VL and Qwen3.5, which Bridge rebuilds from Megatron's blocks.

use serde_json::json;
use trainio_core::Result;

use super::{Custom, Field, rope};
use crate::block::{attention, mlp};
use crate::rule::{Level, Naming, Renames, Role, Rules};
use crate::settings::Object;
use crate::spec::Spec;
use crate::tower::vision::{self, Sizes, Table, Tower};

pub(super) const LANGUAGE_MODEL: Renames = &[("^model.", "model.language_model.")];
const DEEPSTACK: &str = "deepstack_visual_indexes";

/// Says that the sections of RoPE take turns channel by channel. transformers knows that from the
/// family, and serving engines from this key.
pub(super) const INTERLEAVED: Field = Field::Custom(Custom {
    keys: &[],
    read: |_, _| Ok(()),
    write: |spec| {
        let mut scaling = rope::with_type(rope::scaling(spec));
        scaling["mrope_interleaved"] = true.into();
        json!({"rope_scaling": scaling})
    },
});

const SETTINGS: Table = &[
    ("depth", "27"),
    ("hidden_size", "1152"),
    ("intermediate_size", "4304"),
    ("num_heads", "16"),
    ("in_channels", "3"),
    ("patch_size", "16"),
    ("spatial_merge_size", "2"),
    ("temporal_patch_size", "2"),
    ("out_hidden_size", "3584"),
    ("num_position_embeddings", "2304"),
    (DEEPSTACK, "[8, 16, 24]"),
];

pub(super) const QWEN3_VL_TOWER: Tower = Tower {
    name: "qwen3_vl",
    settings: SETTINGS,
    fixed: &[("hidden_act", "gelu_pytorch_tanh"), ("rope_theta", "10000")],
    outer_settings: &[
        ("image_token_id", "151655"),
        ("video_token_id", "151656"),
        ("vision_start_token_id", "151652"),
        ("vision_end_token_id", "151653"),
    ],
    depth: "depth",
    unused_module: None,
    rules,
};

/// The same tower, without the mergers that feed the language tower's first layers.
pub(super) const QWEN3_5_TOWER: Tower = Tower {
    name: "qwen3_5",
    settings: SETTINGS.split_at(SETTINGS.len() - 1).0,
    outer_settings: &[
        ("image_token_id", "248056"),
        ("video_token_id", "248057"),
        ("vision_start_token_id", "248053"),
        ("vision_end_token_id", "248054"),
    ],
    ..QWEN3_VL_TOWER
};

/// The fields that [`write_for_bridge`] writes, other than those of a `transformer`.
pub(super) const OWN_FIELDS: &[&str] = &[
    vision::CONFIG,
    "image_token_id",
    "video_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
    "patch_size",
    "temporal_patch_size",
];

/// Writes the tower's settings, with the `class` of its config in transformers.
pub(super) fn write_for_bridge(spec: &Spec, class: &str, fields: &mut Object) -> Result<()> {
    let settings = Tower::write_for_bridge(spec, class);
    // Bridge repeats these outside the tower's config, and counts an image's tokens by them.
    for key in ["patch_size", "temporal_patch_size", "spatial_merge_size"] {
        fields.insert(key.into(), settings[vision::CONFIG][key].clone());
    }
    fields.extend(settings);
    Ok(())
}

fn rules(sizes: &Sizes<'_>, rules: &mut Rules<'_>) {
    const BLOCK_NAMES: Renames = &[
        ("input_layernorm", "norm1"),
        ("post_attention_layernorm", "norm2"),
        ("self_attn.q_proj", "attn.qkv"),
        ("self_attn.k_proj", "attn.qkv"),
        ("self_attn.v_proj", "attn.qkv"),
        ("self_attn.o_proj", "attn.proj"),
        ("up_proj", "linear_fc1"),
        ("down_proj", "linear_fc2"),
    ];
    let [hidden, heads, patch] = ["hidden_size", "num_heads", "patch_size"].map(|it| sizes.of(it));
    let mut spec = Spec { hidden_size: hidden, num_attention_heads: heads, ..Spec::default() };
    spec.blocks = String::from_iter([attention::BLOCK.symbol, mlp::BLOCK.symbol])
        .repeat(sizes.of("depth") as usize);
    (spec.attention.num_query_groups, spec.attention.kv_channels) = (heads, hidden / heads);
    spec.mlp.ffn_hidden_size = sizes.of("intermediate_size");
    let rules = &mut Rules::new(&spec, rules.all);
    (rules.place.root, rules.module) = ("vision_model.", "model.visual.".into());
    rules.naming = Naming { renames: &[BLOCK_NAMES], ..Naming::USUAL };

    let kernel = [hidden, sizes.of("in_channels"), sizes.of("temporal_patch_size"), patch, patch];
    vision::copy(rules, "patch_embed.proj", &kernel, true);
    vision::copy(rules, "pos_embed", &[sizes.of("num_position_embeddings"), hidden], false);
    crate::tower::add_layers(rules, "decoder.layers.", "blocks.");

    let merged = hidden * sizes.of("spatial_merge_size").pow(2);
    let add_merger = |rules: &mut Rules<'_>, module: &str, norm_width: u64| {
        let [norm, stem, first, second] =
            ["norm", "patch_norm.", "linear_fc1", "linear_fc2"].map(|it| [module, it].concat());
        rules.norm(&norm, &[&stem], norm_width);
        for (name, rows) in [(first, merged), (second, sizes.of("out_hidden_size"))] {
            rules
                .module(&[(&name, rows)], &[&format!("{name}.")], &[merged], true)
                .role(Role::Linear);
        }
    };
    add_merger(rules, "merger.", hidden);
    let count = sizes.value(DEEPSTACK).as_array().map_or(0, |it| it.len() as u64);
    for index in 0..count {
        let level =
            Level { name: "decoder.deepstack_merger_list.", index, count, is_stacked: true };
        add_merger(
            &mut rules.within(level, &format!("deepstack_merger_list.{index}.")),
            "",
            merged,
        );
    }
}
