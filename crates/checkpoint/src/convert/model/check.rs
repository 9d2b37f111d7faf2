//! Checks that a config describes the weights that it is to be stored with.
//!
//! For any model, that covers the vocabulary, the width, the number of layers and the head. For the
//! model types listed here, it also covers each layer's attention and MLP.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;
use trainio_core::display::names;

use super::{class_of, text_config, ties};
use crate::Tensor;
use crate::tree::is_under;

/// Model types with Llama's attention and no norms of queries and keys.
const PLAIN: [&str; 13] = [
    "llama",
    "mistral",
    "ministral3",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "gemma",
    "gemma2",
    "granite",
    "smollm3",
    "gpt_oss",
];
/// Those with the same attention, and with such norms.
const NORMED: [&str; 7] =
    ["qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text", "gemma3_text", "olmo2", "olmo3"];
/// Those whose attention differs, but whose MLPs have the sizes that the usual settings give.
const OTHERS: [&str; 8] = [
    "deepseek_v3",
    "glm4",
    "glm4_moe",
    "nemotron",
    "phi3",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
];

/// The error is a clause that says what does not fit.
type Verdict<T = ()> = Result<T, String>;

/// `tensors` have the names of the live model. Those in `excluded` may be absent. Returns a note if
/// there are tensors that the model has no place for.
pub(super) fn fit(
    tensors: &[(String, Tensor)],
    config: &Value,
    excluded: &[String],
) -> Verdict<Option<String>> {
    let text = text_config(config);
    let model = Model {
        shapes: tensors.iter().map(|(name, it)| (name.as_str(), it.shape())).collect(),
        text,
        kind: text["model_type"].as_str().unwrap_or_default(),
        excluded,
        is_quantised: !config["quantization_config"].is_null(),
    };
    let is_listed = [&PLAIN[..], &NORMED, &OTHERS].iter().any(|it| it.contains(&model.kind));
    let Some((embedding, _)) = ties::embedding(tensors) else {
        let is_expected = is_listed
            && !excluded.iter().any(|it| ties::is_embedding(it) || it.ends_with("embed_tokens"));
        return if is_expected {
            Err("they have no `model.embed_tokens.weight`".into())
        } else {
            Ok(None)
        };
    };
    let tower =
        embedding.rfind("embed").or(embedding.rfind("wte")).map_or("", |at| &embedding[..at]);
    let tower = tower.split("embeddings.").next().unwrap_or(tower);
    if is_listed && !["", "model.", "language_model.", "model.language_model."].contains(&tower) {
        return Err(format!("`{embedding}` is not a name of a `{}` model", model.kind));
    }
    let head = ties::head(tensors).map(|it| it.0.as_str());
    // Some models have further rows in the embedding, for tokens that they never predict.
    let rows = |name: &str| model.shapes[name].first().copied();
    let may_have_more = !is_listed && head.is_some_and(|it| rows(it) != rows(embedding));
    let is_surplus = may_have_more && rows(embedding) > model.number("vocab_size");
    if !is_surplus && config["is_encoder_decoder"] != true {
        for name in [embedding.as_str()].into_iter().chain(head) {
            model.axis(name, 0, &["vocab_size"])?;
        }
    }
    let width = if text["n_embd"].is_null() { "hidden_size" } else { "n_embd" };
    for norm in ["norm", "ln_f", "final_norm", "encoder.layer.0.output.LayerNorm"] {
        model.axis(&format!("{tower}{norm}.weight"), 0, &[width])?;
    }
    let generates =
        ["ForCausalLM", "ForConditionalGeneration"].iter().any(|it| class_of(config).ends_with(it));
    if generates && is_listed && ties::setting(config) == Some(false) {
        model.require("lm_head.weight")?;
    }
    if config["is_encoder_decoder"] != true {
        for layer in model.layers(tower)?.iter().filter(|_| is_listed) {
            model.layer(layer)?;
        }
    }
    if is_listed {
        model.require(&format!("{tower}norm.weight"))?;
    }
    let parts = tensors.iter().filter_map(|it| it.0.split('.').next());
    let odd: BTreeSet<_> = parts.filter(|it| !["model", "lm_head"].contains(it)).collect();
    Ok((generates && is_listed && tower.starts_with("model.") && !odd.is_empty()).then(|| {
        format!(
            "`{}` has no place for {}, which `--exclude` leaves out",
            class_of(config),
            names(odd)
        )
    }))
}

struct Model<'a> {
    shapes: HashMap<&'a str, &'a [u64]>,
    text: &'a Value,
    kind: &'a str,
    excluded: &'a [String],
    is_quantised: bool,
}

impl Model<'_> {
    fn number(&self, key: &str) -> Option<u64> {
        let derived = || match key {
            // These types have a default of their own.
            "head_dim" if self.kind.starts_with("gemma") || self.kind.starts_with("qwen3") => None,
            "head_dim" => {
                self.number("hidden_size")?.checked_div(self.number("num_attention_heads")?)
            }
            _ => None,
        };
        self.text[key].as_u64().or_else(derived)
    }

    /// Checks that one axis of a tensor is the product of some settings, if all of those exist.
    fn axis(&self, name: &str, axis: usize, settings: &[&str]) -> Verdict {
        let values: Option<Vec<_>> = settings.iter().map(|it| self.number(it)).collect();
        let (Some(shape), Some(values), false) = (self.shapes.get(name), values, self.is_quantised)
        else {
            return Ok(());
        };
        if shape.get(axis).copied() == values.iter().try_fold(1_u64, |all, it| all.checked_mul(*it))
        {
            return Ok(());
        }
        let said: Vec<_> =
            settings.iter().zip(values).map(|(key, it)| format!("`{key}` is {it}")).collect();
        Err(format!("{}, but `{name}` has the shape {shape:?}", said.join(" and ")))
    }

    fn is_excluded(&self, name: &str) -> bool {
        // An excluded name may still have had a wrapper's prefix.
        let inner = format!(".{name}.");
        self.excluded.iter().any(|it| is_under(name, it) || format!(".{it}.").contains(&inner))
    }

    fn require(&self, name: &str) -> Verdict {
        match self.shapes.contains_key(name) || self.is_quantised || self.is_excluded(name) {
            true => Ok(()),
            false => Err(format!("they have no `{name}`")),
        }
    }

    /// The prefix of each layer, after checking their number.
    fn layers(&self, tower: &str) -> Verdict<Vec<String>> {
        for list in ["layers", "h", "encoder.layer"] {
            let prefix = format!("{tower}{list}.");
            let index = |name: &&str| name.strip_prefix(&prefix)?.split('.').next()?.parse().ok();
            let found: BTreeSet<u64> = self.shapes.keys().filter_map(index).collect();
            let key = if self.text["n_layer"].is_null() { "num_hidden_layers" } else { "n_layer" };
            // In LongCat and Dory, the config counts attention and MLP blocks instead of layers.
            let counts_layers = self.text["num_layers"].is_null() && self.kind != "dory";
            let count = self.number(key).filter(|_| counts_layers);
            let (Some(&last), Some(count)) = (found.last(), count) else { continue };
            // Layers that predict further tokens come after the model's own.
            let allowed =
                count.saturating_add(self.number("num_nextn_predict_layers").unwrap_or(0));
            let is_missing =
                |at: &u64| !found.contains(at) && !self.is_excluded(&format!("{prefix}{at}"));
            if last >= allowed {
                return Err(format!("`{key}` is {count}, but they have `{prefix}{last}`"));
            } else if let Some(at) = (0..count).find(is_missing) {
                return Err(format!("`{key}` is {count}, but they have no `{prefix}{at}`"));
            }
            return Ok(found.range(..count).map(|at| format!("{prefix}{at}.")).collect());
        }
        Ok(Vec::new())
    }

    fn layer(&self, layer: &str) -> Verdict {
        let name = |rest: &str| format!("{layer}{rest}");
        let has = |rest: &str| self.shapes.contains_key(name(rest).as_str());
        self.axis(&name("mlp.down_proj.weight"), 1, &["intermediate_size"])?;
        let has_own_width = !self.text["moe_intermediate_size"].is_null();
        let width = if has_own_width { "moe_intermediate_size" } else { "intermediate_size" };
        let is_transposed = ["gpt_oss", "qwen3_vl_moe_text"].contains(&self.kind);
        if !is_transposed {
            self.axis(&name("mlp.experts.down_proj"), 2, &[width])?;
        }
        for count in ["num_experts", "num_local_experts", "n_routed_experts"] {
            self.axis(&name("mlp.experts.down_proj"), 0, &[count])?;
        }
        if OTHERS.contains(&self.kind) {
            return Ok(());
        }
        for (part, heads) in [
            ("q", "num_attention_heads"),
            ("k", "num_key_value_heads"),
            ("v", "num_key_value_heads"),
        ] {
            let weight = name(&format!("self_attn.{part}_proj.weight"));
            self.require(&weight)?;
            self.axis(&weight, 0, &[heads, "head_dim"])?;
        }
        self.require(&name("self_attn.o_proj.weight"))?;
        let is_sparse = self.kind.contains("moe") || ["mixtral", "gpt_oss"].contains(&self.kind);
        if !is_sparse {
            ["gate", "up", "down"]
                .iter()
                .try_for_each(|it| self.require(&name(&format!("mlp.{it}_proj.weight"))))?;
        }
        let has_bias = match self.kind {
            "mistral" | "mixtral" | "ministral3" => Some(false),
            "qwen2" | "qwen2_vl_text" | "qwen2_5_vl_text" => Some(true),
            "qwen2_moe" => self.text["qkv_bias"].as_bool(),
            _ => self.text["attention_bias"].as_bool(),
        };
        let optional = [
            ("self_attn.q_norm.weight", Some(NORMED.contains(&self.kind))),
            ("self_attn.q_proj.bias", has_bias),
        ];
        for (rest, is_expected) in optional {
            match is_expected {
                Some(true) => self.require(&name(rest))?,
                Some(false) if has(rest) => {
                    return Err(format!(
                        "this `{}` model has no place for `{}`",
                        self.kind,
                        name(rest)
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }
}
