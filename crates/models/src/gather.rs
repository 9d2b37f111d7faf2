//! Collects a checkpoint's tensors, checks them against its config, and undoes Megatron's storage
//! conventions.

use trainio_checkpoint::{Dtype, Tensor};
use trainio_core::Result;

use crate::family::Family;
use crate::fuse::to_rotary_halves;
use crate::hugging_face::{missing, name_weights};
use crate::megatron::config::Conventions;
use crate::megatron::stored::Stored;
use crate::megatron::torch_dist::SlotAddress;
use crate::nemo::adapter::Updates;
use crate::parts::{Part, Slot, Weights, head_bias, slots};
use crate::report::{Remarks, main_dtype};
use crate::spec::{Spec, Stack};

/// Takes the tensor of each slot, and trims the vocabulary padding from those with `num_rows`
/// embedding rows. Fails if any tensor is left over.
pub(crate) fn take_weights(
    stored: &mut Stored,
    spec: &mut Spec,
    num_rows: u64,
    remarks: &mut Remarks,
) -> Result<Weights> {
    if spec.share_embeddings_and_output_weights {
        stored.drop_tied_head()?;
    }
    let mut weights = Vec::new();
    for slot in slots(spec) {
        let (key, tensor) = stored.take(&slot, spec, slot.kind())?.ok_or_else(|| {
            let prefix = SlotAddress::of(&slot, spec, false, false).prefix;
            missing(&format!("{prefix}{}{}", slot.stems(spec)[0], slot.kind()))
        })?;
        let mut shape = slot.shape.clone();
        if slot.part.has_vocabulary_rows() {
            shape[0] = num_rows;
        }
        Slot::check(&key, &tensor, &shape)?;
        let tensor = tensor.narrow(0, 0, slot.shape[0])?;
        weights.push((slot, tensor));
    }
    let is_bert = spec.stack != Stack::Decoder;
    if is_bert && !spec.add_lm_head {
        let unused = stored.take(&head_bias(spec), spec, "bias")?;
        remarks.leave_out("a bias that has no head", unused.into_iter().map(|it| it.0).collect());
    }
    stored.check_all_taken()?;

    if is_bert && spec.num_tokentypes == 0 {
        spec.num_tokentypes = 2;
        remarks.note("the model has no token types, which transformers needs, so they are zeros");
        for slot in slots(spec).into_iter().filter(|slot| slot.part == Part::TokenTypes) {
            let zeros = Tensor::zeros(main_dtype(&weights), &slot.shape)?;
            weights.push((slot, zeros));
        }
    }
    Ok(weights)
}

/// Casts, merges the adapter, and undoes the conventions that transformers does not have.
pub(crate) fn convert_weights(
    weights: &mut Weights,
    updates: &Updates,
    (family, spec, conventions): (&Family, &Spec, Conventions),
    dtype: Option<Dtype>,
    remarks: &mut Remarks,
) -> Result<()> {
    let rule = match dtype {
        Some(to) => {
            let named = name_weights(weights, (family, spec))?;
            Some(remarks.plan_cast(to, &family.write_config(spec), &named))
        }
        None => None,
    };
    // Both lists follow the order of the slots.
    let mut updates = updates.iter().peekable();
    for (slot, tensor) in weights {
        // The modules that Megatron fuses into one tensor have one type.
        let name = format!("{}.{}", family.modules(slot)[0], slot.kind());
        let to = rule.as_ref().map_or(tensor.dtype(), |it| it.dtype_of(&name, tensor.dtype()));
        let mut exact = tensor.clone();
        if let Some((_, update)) = updates.next_if(|(own, _)| own == slot) {
            exact = update.merge_as(&exact, to, &remarks.num_overflows)?;
        }
        if conventions.zero_centered_gamma && slot.part.is_norm() && !slot.is_bias {
            let gains: Vec<f64> = exact.values()?.iter().map(|weight| 1.0 + weight).collect();
            exact = Tensor::from_values(to, &slot.shape, &gains)?;
            remarks.note(match to.size() {
                2 => format!("added 1 to the zero-centred norm weights, rounding to {to}; `--dtype fp32` keeps more"),
                _ => "added 1 to the zero-centred norm weights".into(),
            });
        }
        if conventions.rotary_interleaved {
            exact = to_rotary_halves(slot, spec, &exact)?;
            remarks.note("reordered queries and keys from interleaved rotary pairs");
        }
        *tensor = remarks.cast(&exact, Some(to))?;
    }
    Ok(())
}

/// Like [`convert_weights`], for an adapter that is exported without merging.
pub(crate) fn convert_updates(
    updates: &mut Updates,
    (spec, conventions): (&Spec, Conventions),
    dtype: Option<Dtype>,
    remarks: &Remarks,
) -> Result<()> {
    for (slot, update) in updates {
        update.a = remarks.cast(&update.a, dtype)?;
        for rows in std::iter::once(&mut update.b).chain(&mut update.magnitude) {
            if conventions.rotary_interleaved {
                *rows = to_rotary_halves(slot, spec, rows)?;
            }
            *rows = remarks.cast(rows, dtype)?;
        }
    }
    Ok(())
}
