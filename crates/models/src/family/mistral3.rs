//! Ministral 3 with its vision tower, which is transformers' own Pixtral in Bridge too.

use serde_json::{Value, json};

use super::Family;
use super::Field::Same;
use super::gemma3_vision::LANGUAGE_MODEL;
use super::ministral3::{CONFIG, MINISTRAL3, SIZES, query_scaling};
use super::shared::DECODER;
use crate::megatron::class::ModelClass;
use crate::rule::{Naming, Rules};
use crate::settings::{Object, setting};
use crate::tower::vision::{Sizes, Tower, copy};

pub(super) const MISTRAL3: Family = Family {
    name: "mistral3",
    architecture: "Mistral3ForConditionalGeneration",
    config: &[
        SIZES,
        DECODER,
        CONFIG,
        &[Same("tie_word_embeddings", "share_embeddings_and_output_weights", "true")],
    ],
    vision: Some((&TOWER, MINISTRAL3.name)),
    tensors: Naming { renames: &[LANGUAGE_MODEL], ..Naming::USUAL },
    base_prefix: "",
    limit_for_import: |_| None,
    bridge: &PROVIDER,
    classes: &["Ministral3"],
    ..MINISTRAL3
};

/// It takes the tower and the scaling of queries from transformers' whole config.
const PROVIDER: ModelClass = ModelClass {
    name: "ministral3.ministral3_provider.Ministral3ModelProvider",
    functions: &["ministral_layer_spec"],
    write: |spec, fields| {
        let mut config =
            Family::named("mistral3").map(|it| it.write_config(spec)).unwrap_or_default();
        config.insert("_target_".into(), "transformers.Mistral3Config".into());
        fields.insert("image_token_id".into(), config["image_token_index"].clone());
        fields.insert("hf_config".into(), config.into());
        // The provider has YaRN by default.
        fields.entry("yarn_rotary_scaling_factor").or_insert(Value::Null);
        Ok(())
    },
    read: |fields| {
        let config: Object = setting(fields, "hf_config")?.unwrap_or_default();
        let scaling = query_scaling(&super::text_config(&config))?;
        Ok(json!({"vision": TOWER.read(&config)?, "query_scaling": scaling}))
    },
    ..ModelClass::GPT_PROVIDER
};

const TOWER: Tower = Tower {
    name: "pixtral",
    settings: &[
        ("model_type", "pixtral"),
        ("hidden_size", "1024"),
        ("intermediate_size", "4096"),
        ("num_hidden_layers", "24"),
        ("num_attention_heads", "16"),
        ("num_channels", "3"),
        ("image_size", "1024"),
        ("patch_size", "16"),
        ("hidden_act", "gelu"),
        ("rope_theta", "10000.0"),
    ],
    fixed: &[("model_type", "pixtral")],
    outer_settings: &[
        ("image_token_index", "10"),
        ("projector_hidden_act", "gelu"),
        ("vision_feature_layer", "-1"),
        ("multimodal_projector_bias", "false"),
        ("spatial_merge_size", "2"),
    ],
    depth: "num_hidden_layers",
    unused_module: None,
    rules,
};

fn rules(sizes: &Sizes<'_>, rules: &mut Rules<'_>) {
    let [hidden, width, patch] =
        ["hidden_size", "intermediate_size", "patch_size"].map(|it| sizes.of(it));
    let mut add =
        |name: &str, shape: &[u64]| copy(rules, &format!("vision_tower.{name}"), shape, false);
    add("patch_conv", &[hidden, sizes.of("num_channels"), patch, patch]);
    add("ln_pre", &[hidden]);
    for layer in 0..sizes.of("num_hidden_layers") {
        let mut add =
            |name: &str, shape: &[u64]| add(&format!("transformer.layers.{layer}.{name}"), shape);
        add("attention_norm", &[hidden]);
        for name in ["q", "k", "v", "o"] {
            add(&format!("attention.{name}_proj"), &[hidden, hidden]);
        }
        add("ffn_norm", &[hidden]);
        add("feed_forward.gate_proj", &[width, hidden]);
        add("feed_forward.up_proj", &[width, hidden]);
        add("feed_forward.down_proj", &[hidden, width]);
    }
    let merged = hidden.saturating_mul(sizes.of("spatial_merge_size").pow(2));
    let (output, has_bias) =
        (sizes.language.hidden_size, sizes.value("multimodal_projector_bias") == true);
    copy(rules, "multi_modal_projector.norm", &[hidden], false);
    copy(rules, "multi_modal_projector.patch_merger.merging_layer", &[hidden, merged], false);
    copy(rules, "multi_modal_projector.linear_1", &[output, hidden], has_bias);
    copy(rules, "multi_modal_projector.linear_2", &[output, output], has_bias);
}
