//! torchtitan's Llama and Qwen3, under transformers' names.
//!
//! Its names have changed between releases: 0.2 has `attention.wq` and `output`, 0.3 has
//! `attention.qkv_linear.wq` and `lm_head`, and 0.4 fuses projections into `wqkv` and `w13`.

use serde_json::Value;
use trainio_core::display::names;
use trainio_core::{Error, Result};

use crate::Tensor;
use crate::tree::Named;

/// Buffers that count tokens or that transformers computes itself.
const CACHES: [&str; 5] =
    ["freqs_cis", "rope_cache", "freqs", "tokens_per_expert", "tokens_per_expert_E"];
const PROJECTIONS: [(&str, &str); 3] =
    [("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")];

pub(super) fn is_in(tensors: &[(String, Tensor)]) -> bool {
    tensors.iter().any(|it| it.0.starts_with("layers.") && it.0.ends_with(".attention_norm.weight"))
}

pub(super) fn rename(
    tensors: Named<Tensor>,
    config: &Value,
    notes: &mut Vec<String>,
) -> Result<Named<Tensor>> {
    let (mut model, mut left_out) = (Renamed::new(config)?, Vec::new());
    for (name, tensor) in tensors {
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_bias = last.starts_with("expert_bias") && tensor.shape().len() == 1;
        if is_bias && tensor.values()?.iter().any(|it| *it != 0.0) {
            return Err(Error::unsupported(format!(
                "`{name}` shifts the router's choice of experts, and transformers' Qwen3 has no such bias"
            ))
            .with_hint("to accept a model that routes differently, `--exclude` that name with `*` for the layer"));
        } else if is_bias || CACHES.contains(&last) || name.starts_with("ema.") {
            left_out.push(name);
        } else if !model.add(&name, &tensor).map_err(|it| it.at(format!("`{name}`")))? {
            return Err(Error::unsupported(format!(
                "`{name}` is not a weight of torchtitan's Llama or Qwen3"
            ))
            .with_hint("if the model does not need it, `--exclude` it"));
        }
    }
    if !left_out.is_empty() {
        notes.push(format!(
            "left out, because transformers has no use for them: {}",
            names(left_out)
        ));
    }
    Ok(model.tensors)
}

struct Renamed {
    is_llama: bool,
    num_heads: u64,
    num_kv_heads: u64,
    head_dim: u64,
    tensors: Named<Tensor>,
}

impl Renamed {
    fn new(config: &Value) -> Result<Self> {
        let kind = config["model_type"].as_str().unwrap_or_default();
        if !["llama", "qwen3", "qwen3_moe"].contains(&kind) {
            return Err(Error::unsupported(format!(
                "it has torchtitan's names, which are known for Llama and Qwen3, and the config is of `{kind}`"
            ))
            .with_hint("convert other models with torchtitan's `convert_to_hf.py`"));
        }
        let number = |key: &str| config[key].as_u64().filter(|it| (1..1 << 20).contains(it));
        let needed = |key: &str| {
            number(key).ok_or_else(|| Error::bad_input(format!("the config has no valid `{key}`")))
        };
        let (num_heads, is_llama) = (needed("num_attention_heads")?, kind == "llama");
        let head_dim = match number("head_dim") {
            None if kind == "qwen3" => 128,
            None => (needed("hidden_size")? / num_heads).max(1),
            Some(given) => given,
        };
        let num_kv_heads = number("num_key_value_heads").unwrap_or(num_heads);
        Ok(Self { is_llama, num_heads, num_kv_heads, head_dim, tensors: Vec::new() })
    }

    /// Returns false for an unknown name.
    fn add(&mut self, name: &str, tensor: &Tensor) -> Result<bool> {
        let outer = match name {
            "tok_embeddings.weight" => "model.embed_tokens.weight",
            "norm.weight" => "model.norm.weight",
            "output.weight" | "lm_head.weight" => "lm_head.weight",
            _ => "",
        };
        if !outer.is_empty() {
            self.tensors.push((outer.into(), tensor.clone()));
            return Ok(true);
        }
        let Some((index, rest)) = name.strip_prefix("layers.").and_then(|it| it.split_once('.'))
        else {
            return Ok(false);
        };
        let is_kept = |part: &&str| !["qkv_linear", "inner_experts", "weight"].contains(part);
        let parts: Vec<_> = rest.split('.').filter(is_kept).collect();
        let one = |name: &str| vec![(name.to_owned(), tensor.clone())];
        let modules = match parts[..] {
            ["attention_norm"] => one("input_layernorm"),
            ["ffn_norm"] => one("post_attention_layernorm"),
            ["attention", "wo"] => one("self_attn.o_proj"),
            ["attention", norm @ ("q_norm" | "k_norm")] => one(&format!("self_attn.{norm}")),
            ["attention", fused @ ("wq" | "wk" | "wv" | "wqkv")] => {
                self.attention(&fused[1..], tensor)?
            }
            ["moe" | "feed_forward", "router", "gate"] => one("mlp.gate"),
            ["feed_forward", weight] => mlp("mlp", weight, tensor)?,
            ["moe" | "feed_forward", "experts" | "routed_experts", weight]
                if tensor.shape().len() > 2 =>
            {
                // The name may end in the letters of its axes, as `w1_EFD` does.
                let weight = weight.split('_').next().unwrap_or(weight);
                let count = if tensor.num_bytes() == 0 { 0 } else { tensor.shape()[0] };
                let experts =
                    (0..count).map(|at| mlp(&format!("mlp.experts.{at}"), weight, &tensor.at(at)?));
                experts.collect::<Result<Vec<_>>>()?.concat()
            }
            _ => Vec::new(),
        };
        let is_known = !modules.is_empty();
        let named = |(module, tensor)| (format!("model.layers.{index}.{module}.weight"), tensor);
        self.tensors.extend(modules.into_iter().map(named));
        Ok(is_known)
    }

    /// Splits and reorders the rows of a tensor that holds the projections `parts`, such as `qkv`.
    ///
    /// The rows come in one group for each key head: its query heads, the key, then the value.
    /// torchtitan's Llama rotates adjacent rows of a head together, and transformers pairs each row
    /// of the first half with one of the second.
    fn attention(&self, parts: &str, tensor: &Tensor) -> Result<Named<Tensor>> {
        let Self { is_llama, num_heads, num_kv_heads, head_dim, .. } = *self;
        let heads_in_group = |part| if part == 'q' { num_heads / num_kv_heads } else { 1 };
        let group: u64 = parts.chars().map(heads_in_group).sum();
        let fits = matches!(*tensor.shape(), [rows, columns] if rows == num_kv_heads * group * head_dim && columns > 0);
        if !fits || num_heads % num_kv_heads != 0 || head_dim % 2 != 0 {
            return Err(Error::bad_input(format!(
                "its shape is {:?}, but in the config `num_attention_heads` is {num_heads}, \
                 `num_key_value_heads` is {num_kv_heads} and `head_dim` is {head_dim}",
                tensor.shape()
            ))
            .with_hint("give `--config` the config of the model that was trained"));
        }
        let (mut split, mut first) = (Vec::new(), 0);
        for part in parts.chars() {
            let (count, is_rotated) = (heads_in_group(part), is_llama && part != 'v');
            let row = |at: u64| {
                if is_rotated { at % (head_dim / 2) * 2 + at / (head_dim / 2) } else { at }
            };
            let heads = (0..num_kv_heads)
                .flat_map(|at| (first..first + count).map(move |it| at * group + it));
            let rows =
                heads.flat_map(|head| (0..head_dim).map(move |at| head * head_dim + row(at)));
            let is_unchanged = parts.len() == 1 && !is_rotated;
            let weight =
                if is_unchanged { tensor.clone() } else { tensor.select_rows(rows.collect())? };
            split.push((format!("self_attn.{part}_proj"), weight));
            first += count;
        }
        Ok(split)
    }
}

/// The projections of an MLP that one tensor holds. `w13` is the gate and the up projection, stacked.
fn mlp(module: &str, weight: &str, tensor: &Tensor) -> Result<Named<Tensor>> {
    if weight == "w13" && matches!(tensor.shape(), [2, _, _]) {
        return Ok(
            [mlp(module, "w1", &tensor.at(0)?)?, mlp(module, "w3", &tensor.at(1)?)?].concat()
        );
    }
    let known = PROJECTIONS.iter().filter(|it| it.0 == weight);
    Ok(known.map(|it| (format!("{module}.{}", it.1), tensor.clone())).collect())
}
