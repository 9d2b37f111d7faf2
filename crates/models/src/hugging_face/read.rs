//! Takes each rule's tensors from a Hugging Face folder, and puts them in Megatron's layout.

use std::collections::{BTreeMap, BTreeSet};

use trainio_checkpoint::{Tensor, same_elements};
use trainio_core::display::{counted, names};
use trainio_core::{Error, Progress, Result};

use super::spelling::own_names;
use super::{left_over, missing};
use crate::family::Family;
use crate::report::Remarks;
use crate::rule::{Conventions, ExpertLayout, Rule, Steps, Weights, check_tensor, quantised};
use crate::spec::{Spec, Stack};
use crate::tower::language::{EMBEDDING, ENCODER_HEADS, HEAD};
use crate::tower::{self, mtp};

const QUANTISED: [&str; 6] =
    [".qweight", ".weight_scale", ".weight_scale_inv", ".weight_packed", ".absmax", ".SCB"];

/// A folder's tensors, under the names that the family's rules have for them.
pub(crate) struct Folder<'a> {
    family: &'a Family,
    named: BTreeMap<String, Tensor>,
}

impl<'a> Folder<'a> {
    pub(crate) fn new(
        family: &'a Family,
        tensors: Vec<(String, Tensor)>,
        remarks: &mut Remarks,
    ) -> Result<Self> {
        let is_bare = !tensors.iter().any(|(name, _)| name.starts_with(family.base_prefix));
        let head = family.tensors.name_of(format!("{HEAD}.weight"));
        let heads = head.split_inclusive('.').next().unwrap_or_default();
        let own_name = own_names(family);
        let (mut named, mut buffers) = (BTreeMap::new(), Vec::new());
        for (stored, tensor) in tensors {
            let prefix =
                if is_bare && !stored.starts_with(heads) { family.base_prefix } else { "" };
            let name = own_name(&format!("{prefix}{stored}"));
            if QUANTISED.iter().any(|suffix| name.ends_with(suffix)) {
                return Err(quantised(&format!("it has `{stored}`")));
            } else if family.buffers.iter().any(|suffix| name.ends_with(suffix)) {
                buffers.push(stored);
            } else if named.insert(name, tensor).is_some() {
                return Err(Error::bad_input(format!("`{stored}` is there under two spellings")));
            }
        }
        remarks.leave_out("buffers, which the model computes itself", buffers);
        Ok(Self { family, named })
    }

    fn name_of_weight(&self, module: &str) -> String {
        self.family.tensors.name_of(format!("{module}.weight"))
    }

    /// The layers of the MTP head that the files hold, whatever the config announces.
    pub(crate) fn mtp_layers(&self, spec: &Spec) -> Vec<mtp::Names> {
        mtp::layers_in(self.family, spec, |name| self.named.contains_key(name))
    }

    /// Removes the tensors that `is_unwanted` accepts, and returns their names.
    pub(crate) fn remove(&mut self, is_unwanted: impl Fn(&str) -> bool) -> Vec<String> {
        self.named.extract_if(.., |name, _| is_unwanted(name)).map(|it| it.0).collect()
    }

    /// Sets the fields that only the tensors reveal: the heads that the model has.
    pub(crate) fn infer_heads(&self, mut spec: Spec) -> Result<Spec> {
        if spec.stack != Stack::Decoder {
            [spec.add_pooler, spec.add_lm_head, spec.bert_binary_head] =
                ENCODER_HEADS.map(|module| self.named.contains_key(&self.name_of_weight(module)));
        }
        if let Some((tower, _)) = self.family.vision {
            let has_module = |module: &str| self.named.keys().any(|name| name.contains(module));
            tower.find_unused_module(&mut spec, has_module);
        }
        spec.mtp_num_layers = self.mtp_layers(&spec).len() as u64;
        spec.normalized()
    }

    /// Takes the tensors of the whole model. Fails if any is missing or left over.
    pub(crate) fn take_model(
        mut self,
        (spec, conventions): (&Spec, Conventions),
        remarks: &mut Remarks,
        progress: &dyn Progress,
    ) -> Result<Weights> {
        self.drop_copies(spec, progress)?;
        let rules = tower::rules(self.family, spec, conventions);
        self.take_all(rules, remarks)
    }

    /// Takes the tensors of these rules. Fails if any is missing or left over.
    pub(crate) fn take_all(mut self, rules: Vec<Rule>, remarks: &mut Remarks) -> Result<Weights> {
        let are_stacks_transposed = self.family.tensors.experts == ExpertLayout::Transposed
            && rules.iter().any(|rule| self.is_stack_transposed(rule));
        let (mut steps, mut stacks, mut weights) = (Steps::default(), BTreeSet::new(), Vec::new());
        for rule in rules {
            let joined = match self.take_from_stack(&rule, are_stacks_transposed)? {
                Some(expert) => {
                    stacks.extend(rule.stacked_source.clone());
                    expert
                }
                None => self.take_joined(&rule)?,
            };
            let tensor = steps.forward(&rule.steps, joined)?;
            weights.push((rule, tensor));
        }
        if steps.num_rounded > 0 {
            remarks.note(format!(
                "Megatron stores some norms as their weight minus 1, which rounded {}",
                counted(steps.num_rounded, "value")
            ));
        }
        self.named.retain(|name, _| !stacks.contains(name));
        if self.named.is_empty() { Ok(weights) } else { Err(left_over(self.named.keys())) }
    }

    fn take_joined(&mut self, rule: &Rule) -> Result<Tensor> {
        let (sources, mut pieces) = (rule.source_shapes(), Vec::new());
        for (name, shape) in &sources {
            let tensor = self.named.remove(*name).ok_or_else(|| missing(name))?;
            check_tensor(name, &tensor, shape)?;
            pieces.push(tensor);
        }
        Tensor::concat(0, pieces).map_err(|error| {
            (error.at(names(sources.iter().map(|it| it.0))))
                .with_hint("pass `--dtype` to give all tensors one type")
        })
    }

    /// Whether the stack that holds this expert can only be `[experts, in, out]`. A square one does
    /// not show that, but one of a layer's two stacks is never square.
    fn is_stack_transposed(&self, rule: &Rule) -> bool {
        let stack = rule.stacked_source.as_ref().and_then(|name| self.named.get(name));
        matches!((stack.map(Tensor::shape), &rule.shape[..]),
            (Some(&[_, a, b]), &[rows, columns]) if (a, b) == (columns, rows) && a != b)
    }

    /// An expert's joined projections, if the folder has all experts of its layer in one tensor.
    fn take_from_stack(&self, rule: &Rule, is_transposed: bool) -> Result<Option<Tensor>> {
        let Some((name, (index, count))) = rule.stacked_source.as_ref().zip(rule.expert()) else {
            return Ok(None);
        };
        let Some(stack) = self.named.get(name) else {
            let is_required = self.family.tensors.experts == ExpertLayout::Alternating;
            return if is_required { Err(missing(name)) } else { Ok(None) };
        };
        let mut shape = rule.source_shape(rule.shape[0]);
        if is_transposed {
            shape.reverse();
        }
        check_tensor(name, stack, &[&[count], &shape[..]].concat())?;
        let expert = stack.at(index)?;
        if is_transposed { expert.transposed().map(Some) } else { Ok(Some(expert)) }
    }

    /// A shared tensor may be stored under either of its names, or under both if they agree.
    fn drop_copies(&mut self, spec: &Spec, progress: &dyn Progress) -> Result<()> {
        let [embedding, mut head] = [EMBEDDING, HEAD].map(|it| self.name_of_weight(it));
        let is_tied = spec.share_embeddings_and_output_weights;
        let of_family =
            self.family.copies.iter().map(|(copy, name)| (copy.to_string(), name.to_string()));
        for (copy, name) in of_family.chain(is_tied.then(|| (head.clone(), embedding.clone()))) {
            if !self.drop_copy(&copy, &name, progress)? {
                let message = format!("the config ties `{copy}` to `{name}`, but the two differ");
                return Err(Error::bad_input(message)
                    .with_hint("if they were trained apart, set `tie_word_embeddings` to false"));
            }
        }
        if is_tied {
            head = embedding.clone();
        }
        for copies in self.mtp_layers(spec).into_iter().filter_map(|layer| layer.copies) {
            for (copy, name) in copies.iter().zip([&embedding, &head]) {
                if self.named.contains_key(name) && !self.drop_copy(copy, name, progress)? {
                    return Err(Error::unsupported(format!(
                        "the MTP head's `{copy}` differs from `{name}`, and Megatron has one \
                         tensor for both"
                    ))
                    .with_hint("pass `--mtp drop` to import the model without that head"));
                }
            }
        }
        Ok(())
    }

    /// Removes `copy`, and returns false if it differs from `name`.
    fn drop_copy(&mut self, copy: &str, name: &str, progress: &dyn Progress) -> Result<bool> {
        let Some(copy) = self.named.remove(copy) else { return Ok(true) };
        let kept = self.named.entry(name.into()).or_insert_with(|| copy.clone());
        Ok(kept.identity() == copy.identity() || same_elements(kept, &copy, progress)?)
    }
}
