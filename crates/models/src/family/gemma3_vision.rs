//! Gemma 3 with its vision tower, which is transformers' own SigLIP in Bridge too.

use serde_json::json;

use super::gemma3::GEMMA3_TEXT;
use super::{Family, gemma3_bridge};
use crate::megatron::class::{ModelClass, in_bridge};
use crate::rule::{Naming, Renames, Role, Rules};
use crate::settings::object;
use crate::tower::vision::{self, Sizes, Tower, copy};

/// The names that LLaVA introduced.
pub(super) const LANGUAGE_MODEL: Renames =
    &[("^model.", "language_model.model."), ("^lm_head.", "language_model.lm_head.")];
/// The published models have `vision_model` in their names, and transformers 5 saves none.
const TOWER_NAME: (&str, &str) = ("^vision_tower.", "vision_tower.vision_model.");

pub(super) const GEMMA3: Family = Family {
    name: "gemma3",
    architecture: "Gemma3ForConditionalGeneration",
    vision: Some((&TOWER, GEMMA3_TEXT.name)),
    tensors: Naming { renames: &[LANGUAGE_MODEL], ..GEMMA3_TEXT.tensors },
    spellings: &[TOWER_NAME],
    follows_original: true,
    base_prefix: "",
    buffers: &[".rotary_emb.inv_freq", ".embeddings.position_ids"],
    bridge: &PROVIDER,
    classes: &["Gemma3VL"],
    ..GEMMA3_TEXT
};

const TOWER: Tower = Tower {
    name: "siglip",
    settings: &[
        ("model_type", "siglip_vision_model"),
        ("hidden_size", "768"),
        ("intermediate_size", "3072"),
        ("num_hidden_layers", "12"),
        ("num_attention_heads", "12"),
        ("num_channels", "3"),
        ("image_size", "224"),
        ("patch_size", "16"),
        ("hidden_act", "gelu_pytorch_tanh"),
        ("layer_norm_eps", "1e-6"),
        ("vision_use_head", "true"),
    ],
    fixed: &[("model_type", "siglip_vision_model")],
    outer_settings: &[
        ("mm_tokens_per_image", "256"),
        ("boi_token_index", "255999"),
        ("eoi_token_index", "256000"),
        ("image_token_index", "262144"),
    ],
    depth: "num_hidden_layers",
    unused_module: Some(("vision_use_head", ".head.probe")),
    rules,
};

/// transformers' keys for the special tokens, and Bridge's.
const TOKENS: [(&str, &str); 3] = [
    ("boi_token_index", "vision_start_token_id"),
    ("eoi_token_index", "vision_end_token_id"),
    ("image_token_index", "image_token_id"),
];

const PROVIDER: ModelClass = ModelClass {
    name: "gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider",
    write: |spec, fields| {
        let mut settings = Tower::write_for_bridge(spec, "SiglipVisionConfig");
        for (theirs, ours) in TOKENS {
            fields.extend(settings.shift_remove(theirs).map(|id| (ours.into(), id)));
        }
        let tower = &settings[vision::CONFIG];
        fields.extend(object(json!({"vision_projector_config": {
            "_target_": in_bridge("gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig"),
            "input_size": tower["hidden_size"],
            "hidden_size": spec.hidden_size,
            "num_attention_heads": 1,
            "image_size": tower["image_size"],
            "patch_dim": tower["patch_size"],
            "tokens_per_image": settings["mm_tokens_per_image"],
            "layernorm_epsilon": tower["layer_norm_eps"],
        }})));
        fields.extend(settings);
        gemma3_bridge::write(spec, fields)
    },
    read: |fields| {
        for (theirs, ours) in TOKENS {
            fields.extend(fields.get(ours).cloned().map(|id| (theirs.into(), id)));
        }
        let mut of_class = gemma3_bridge::read(fields)?;
        of_class["vision"] = TOWER.read(fields)?.into();
        Ok(of_class)
    },
    ..gemma3_bridge::PROVIDER
};

fn rules(sizes: &Sizes<'_>, rules: &mut Rules<'_>) {
    let [hidden, width, patch] =
        ["hidden_size", "intermediate_size", "patch_size"].map(|it| sizes.of(it));
    rules.naming.renames = &[&[TOWER_NAME]];
    let mut add =
        |name: &str, shape: &[u64]| copy(rules, &format!("vision_tower.{name}"), shape, true);
    add("embeddings.patch_embedding", &[hidden, sizes.of("num_channels"), patch, patch]);
    for layer in 0..sizes.of("num_hidden_layers") {
        let mut add =
            |name: &str, shape: &[u64]| add(&format!("encoder.layers.{layer}.{name}"), shape);
        add("layer_norm1", &[hidden]);
        for name in ["q", "k", "v", "out"] {
            add(&format!("self_attn.{name}_proj"), &[hidden, hidden]);
        }
        add("layer_norm2", &[hidden]);
        add("mlp.fc1", &[width, hidden]);
        add("mlp.fc2", &[hidden, width]);
    }
    add("post_layernorm", &[hidden]);
    if sizes.value("vision_use_head") == true {
        add("head.attention.out_proj", &[hidden, hidden]);
        add("head.layernorm", &[hidden]);
        add("head.mlp.fc1", &[width, hidden]);
        add("head.mlp.fc2", &[hidden, width]);
        let others: [(_, &[u64]); 3] = [
            ("vision_tower.head.probe", &[1, 1, hidden]),
            ("vision_tower.head.attention.in_proj_weight", &[3 * hidden, hidden]),
            ("vision_tower.head.attention.in_proj_bias", &[3 * hidden]),
        ];
        for (name, shape) in others {
            rules.tensor(name, name, shape);
        }
    }
    let num_patches = (sizes.of("image_size") / patch).pow(2);
    copy(rules, "vision_tower.embeddings.position_embedding", &[num_patches, hidden], false);

    let norm = [("multi_modal_projector.mm_soft_emb_norm", hidden)];
    rules
        .module(&norm, &["multi_modal_projector.mm_soft_embed_norm."], &[], false)
        .role(Role::Norm);
    let (source, shape) =
        ("multi_modal_projector.mm_input_projection_weight", [sizes.language.hidden_size, hidden]);
    (rules.tensor(source, "multi_modal_projector.proj.weight", &shape))
        .transposed()
        .beside_stateful(&["multi_modal_projector.proj."]);
}
