//! Collects a checkpoint's tensors, checks them against its config, and undoes their rules' steps.

use trainio_checkpoint::{Dtype, Tensor};
use trainio_core::Result;
use trainio_core::display::counted;

use crate::family::Family;
use crate::megatron::stored::Stored;
use crate::nemo::adapter::Updates;
use crate::report::{Remarks, main_dtype};
use crate::rule::{Role, Rule, Steps, Weights, check_tensor};
use crate::spec::{Spec, Stack};
use crate::tower::{self, language};

/// Takes the tensor of each rule, and trims the vocabulary padding from those with `num_rows`
/// embedding rows. Fails if any tensor is left over.
pub(crate) fn take_weights(
    stored: &mut Stored,
    (family, spec, rules): (&Family, &mut Spec, Vec<Rule>),
    num_rows: u64,
    remarks: &mut Remarks,
) -> Result<Weights> {
    if spec.share_embeddings_and_output_weights {
        stored.drop_tied_head()?;
    }
    family.bridge.unit_buffer.into_iter().try_for_each(|name| stored.drop_unit_buffer(name))?;
    let mut weights = Vec::new();
    for rule in rules {
        let (key, tensor) = stored.take_whole(&rule)?;
        let mut shape = rule.shape.clone();
        if rule.role == Role::Vocabulary {
            shape[0] = num_rows;
        }
        check_tensor(&key, &tensor, &shape)?;
        let tensor = tensor.narrow(0, 0, rule.shape[0])?;
        weights.push((rule, tensor));
    }
    let is_encoder = spec.stack != Stack::Decoder;
    if is_encoder && !spec.add_lm_head {
        for rule in tower::some_rules(family, spec, language::add_head_bias) {
            let unused = stored.take(&rule, rule.leaf)?.map(|(key, _)| key);
            remarks.leave_out("a bias that has no head", Vec::from_iter(unused));
        }
    }
    stored.check_all_taken()?;

    if is_encoder && spec.num_tokentypes == 0 {
        spec.num_tokentypes = 2;
        remarks.note("the model has no token types, which transformers needs, so they are zeros");
        for rule in tower::some_rules(family, spec, language::add_token_types) {
            let zeros = Tensor::zeros(main_dtype(&weights), &rule.shape)?;
            weights.push((rule, zeros));
        }
    }
    Ok(weights)
}

/// Merges the adapter, undoes each rule's steps, and casts.
pub(crate) fn convert_weights(
    weights: &mut Weights,
    updates: &Updates,
    (family, spec): (&Family, &Spec),
    dtype: Option<Dtype>,
    remarks: &mut Remarks,
) -> Result<()> {
    let cast = dtype.map(|to| {
        let by_name = weights.iter().flat_map(|(rule, tensor)| {
            rule.source_shapes().into_iter().map(|(name, _)| (name.to_owned(), tensor.clone()))
        });
        remarks.plan_cast(to, &family.write_config(spec), &by_name.collect::<Vec<_>>())
    });
    // Both lists follow the order of the rules.
    let (mut updates, mut steps) = (updates.iter().peekable(), Steps::default());
    for (rule, tensor) in weights {
        // The projections that Megatron joins in one tensor have one type.
        let to = cast
            .as_ref()
            .map_or(tensor.dtype(), |it| it.dtype_of(&rule.sources[0].0, tensor.dtype()));
        let mut exact = tensor.clone();
        if let Some((_, update)) = updates.next_if(|(own, _)| own == rule) {
            exact = update.merge_as(&exact, to, &remarks.num_overflows)?;
        }
        *tensor = remarks.cast(&steps.backward(&rule.steps, exact, to)?, Some(to))?;
    }
    if steps.num_rounded > 0 {
        let remedy = if dtype == Some(Dtype::F32) { "" } else { "; `--dtype fp32` keeps the most" };
        remarks.note(format!(
            "the two sides differ by 1 in how they store some norms, and adding it rounded {}{remedy}",
            counted(steps.num_rounded, "value")
        ));
    }
    Ok(())
}

/// Casts an adapter that is exported without merging.
pub(crate) fn cast_updates(
    updates: &mut Updates,
    to: Option<Dtype>,
    remarks: &Remarks,
) -> Result<()> {
    for (_, update) in updates {
        for tensor in [&mut update.a, &mut update.b].into_iter().chain(&mut update.magnitude) {
            *tensor = remarks.cast(tensor, to)?;
        }
    }
    Ok(())
}
