//! NeMo's LoRA and DoRA checkpoints: merged into their base, or renamed for PEFT.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use trainio_checkpoint::Tensor;
use trainio_checkpoint::adapter::LowRank;
use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::family::Family;
use crate::files::{first_folder, read_object};
use crate::megatron::python_names::short_name;
use crate::megatron::stored::Stored;
use crate::rule::{Role, Rule, Split, Step, Steps, check_tensor};
use crate::settings::{Object, setting};
use crate::spec::{Spec, Stack};

pub(crate) const METADATA: &str = "adapter_metadata.json";

/// The low-rank update of each weight that has one, in Megatron's layout.
pub(crate) type Updates = Vec<(Rule, LowRank)>;

/// The checkpoint that the adapter in `weights` was trained on.
pub(crate) fn find_base(weights: &Location) -> Result<Location> {
    let named: Option<String> = setting(&read_object(&weights.join(METADATA))?, "model_ckpt_path")?;
    let named = named.unwrap_or_default();
    // NeMo's path for a checkpoint may end in `.ckpt` although the folder's name does not.
    let candidates = [named.as_str(), named.trim_end_matches(".ckpt")].map(Location::parse);
    first_folder(candidates.into_iter().flatten())?.ok_or_else(|| {
        Error::new(ErrorKind::NotFound, format!("the adapter's base, `{named}`, is not there"))
            .with_hint("pass `--base` with the checkpoint that it was trained on")
    })
}

/// Takes every tensor of an adapter checkpoint. One that fits no weight of `spec` is an error.
pub(crate) fn read(
    stored: &mut Stored,
    (spec, rules): (&Spec, &[Rule]),
    transform: &Object,
    tensor_parallel_size: u64,
) -> Result<Updates> {
    let class = short_name(transform.get("_target_").and_then(Value::as_str).unwrap_or_default());
    let default_alpha = match class {
        "LoRA" | "CanonicalLoRA" => 32.0,
        "DoRA" => 64.0,
        _ => {
            return Err(Error::unsupported(format!(
                "the model transform `{class}` is no LoRA or DoRA"
            )));
        }
    };
    let rank: u64 = setting(transform, "dim")?.unwrap_or(32);
    let scale = setting(transform, "alpha")?.unwrap_or(default_alpha) / rank as f64;

    let mut updates = Vec::new();
    for rule in rules.iter().filter(|rule| rule.role == Role::Linear && rule.leaf == "weight") {
        let mut take = |leaf: String| stored.take(rule, &format!("adapter.{leaf}"));
        let (is_qkv, is_gated) =
            (rule.stems[0].ends_with("linear_qkv."), rule.split == Split::GatedRows);
        let parts: &[&str] = match () {
            () if is_qkv => &["adapter_q.", "adapter_k.", "adapter_v."],
            () if is_gated => &["adapter_gate.", "adapter_up."],
            () => &[],
        };
        let rows = rule.sources.iter().map(|(_, rows)| *rows).collect::<Vec<_>>();
        // NeMo concatenates the outputs of separate adapters (all of Q, then K, then V), even
        // though the base weight interleaves those rows.
        let starts = rows.iter().scan(0, |end, rows| Some(std::mem::replace(end, *end + rows)));
        let separate = parts.iter().copied().zip(starts.zip(rows.iter().copied()));
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for (part, (start, rows)) in std::iter::once(("", (0, rule.shape[0]))).chain(separate) {
            let pair = (
                take(format!("{part}linear_in.weight"))?,
                take(format!("{part}linear_out.weight"))?,
            );
            let ((down_key, down), (up_key, up)) = match pair {
                (Some(down), Some(up)) => (down, up),
                (None, None) => continue,
                (Some((key, _)), _) | (_, Some((key, _))) => {
                    return Err(Error::bad_input(format!(
                        "the adapter tensor `{key}` lacks its other half"
                    )));
                }
            };
            check_tensor(&down_key, &down, &[rank, rule.shape[1]])?;
            check_tensor(&up_key, &up, &[rows, rank])?;
            let is_whole_gated = part.is_empty() && is_gated;
            if tensor_parallel_size > 1 && rule.stems[0].ends_with("linear_fc1.") && !is_whole_gated
            {
                return Err(Error::unsupported(format!(
                    "NeMo saved `{up_key}` as gate and up rows, which it is not, so their order depends on TP"
                ))
                .with_hint("load it in NeMo at its own TP size, and merge it there"));
            }
            let zeros = |rows| Tensor::zeros(up.dtype(), &[rows, rank]);
            ups.push(Tensor::concat(
                0,
                [zeros(start)?, up.clone(), zeros(rule.shape[0] - start - rows)?],
            )?);
            downs.push(down);
        }
        if downs.is_empty() {
            continue;
        }
        let magnitude = take("weight_magnitude".into())?;
        if let Some((key, magnitude)) = &magnitude {
            check_tensor(key, magnitude, &rule.shape[..1])?;
            if is_qkv && (spec.attention.add_qkv_bias || spec.add_bias_linear) {
                return Err(Error::unsupported(format!(
                    "`{key}` also scales a bias in NeMo, which PEFT's DoRA does not"
                )));
            }
        } else if class == "DoRA" {
            return Err(Error::bad_input("a DoRA adapter lacks its `weight_magnitude`"));
        }
        let (a, b) = (Tensor::concat(0, downs)?, Tensor::concat(1, ups)?);
        updates.push((rule.clone(), LowRank { a, b, scale, magnitude: magnitude.map(|it| it.1) }));
    }
    stored.check_all_taken().map_err(|error| error.at("the adapter"))?;
    match updates.is_empty() {
        true => Err(Error::bad_input("the adapter has no tensors")),
        false => Ok(updates),
    }
}

/// The tensors and the config of a PEFT adapter that computes the same.
///
/// All projections of a fused layer share its `A` matrix. Its `B` matrix is split by rows in the
/// same way as the weight.
pub(crate) fn for_peft(
    updates: &Updates,
    (family, spec): (&Family, &Spec),
    base_name: Option<&Value>,
) -> Result<(Vec<(String, Tensor)>, Value)> {
    let (mut tensors, mut modules, mut ranks) = (Vec::new(), Vec::new(), Vec::new());
    let mut steps = Steps::default();
    for (rule, update) in updates {
        if rule.expert().is_some() {
            return Err(Error::unsupported(format!(
                "PEFT cannot adapt one expert of {}, as transformers holds them all in one tensor",
                names(rule.source_shapes().iter().map(|it| module_of(it.0)))
            ))
            .with_hint("export it merged"));
        }
        let name = |module: &str, leaf: &str| format!("base_model.model.{module}.{leaf}");
        // Only whole rows are moved, so the weight's order also fits the adapter's tensors.
        let order: Vec<_> =
            rule.steps.iter().filter(|it| **it != Step::Transpose).cloned().collect();
        let mut by_module = |tensor: &Tensor| {
            let pieces =
                rule.cut_by_source(&steps.backward(&order, tensor.clone(), tensor.dtype())?)?;
            Ok::<_, Error>(pieces.into_iter().map(|(name, piece)| (module_of(&name), piece)))
        };
        for (module, up) in by_module(&update.b)? {
            tensors.push((name(&module, "lora_A.weight"), update.a.clone()));
            tensors.push((name(&module, "lora_B.weight"), up));
            ranks.push(update.a.shape()[0]);
            modules.push(module);
        }
        if let Some(magnitude) = &update.magnitude {
            let parts = by_module(magnitude)?;
            tensors
                .extend(parts.map(|(module, part)| (name(&module, "lora_magnitude_vector"), part)));
        }
    }
    let (rank, first) = (ranks.iter().copied().min().unwrap_or(1), &updates[0].1);
    let others = || modules.iter().zip(&ranks).filter(|(_, own)| **own != rank);
    let alpha = |rank: u64| match first.scale * rank as f64 {
        alpha if alpha.fract() == 0.0 => json!(alpha as i64),
        alpha => json!(alpha),
    };
    let is_decoder = spec.stack == Stack::Decoder;
    let config = json!({
        "peft_type": "LORA",
        "task_type": is_decoder.then_some("CAUSAL_LM"),
        "base_model_name_or_path": base_name,
        "target_modules": modules.iter().collect::<BTreeSet<_>>(),
        "r": rank,
        "lora_alpha": alpha(rank),
        "rank_pattern": others().map(|(module, own)| (module.clone(), json!(own))).collect::<Object>(),
        "alpha_pattern": others().map(|(module, own)| (module.clone(), alpha(*own))).collect::<Object>(),
        "use_dora": first.magnitude.is_some(),
        "fan_in_fan_out": family.tensors.is_transposed,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": true,
    });
    Ok((tensors, config))
}

fn module_of(weight: &str) -> String {
    weight.trim_end_matches(".weight").into()
}
