//! What a conversion made, and all that it left out or changed on the way.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_cache::Entry;
use trainio_checkpoint::{CastRule, Dtype, KeptBecause, Tensor};
use trainio_core::display::{counted, names};
use trainio_core::{Error, Result, choice};
use trainio_store::Location;

use crate::block::latent_attention;
use crate::block::mlp::Activation;
use crate::rule::Weights;
use crate::settings::Object;
use crate::spec::Spec;

/// How a model's files are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layout {
    /// A folder for `from_pretrained`.
    HuggingFace,
    /// An adapter for PEFT.
    Peft,
    /// A NeMo 2 folder.
    Nemo,
    /// A Megatron-Bridge folder.
    Bridge,
    /// Megatron's `torch_dist`.
    Megatron,
    /// Megatron's torch file for each rank.
    MegatronLegacy,
}

choice!(Layout);

/// The result of an import or an export.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The folder.
    pub path: Location,
    /// Whether it was there already, from the same source and options.
    pub cached: bool,
    /// Why the cache missed, if it has another result with the same name.
    pub cache_miss: Option<String>,
    /// After an import for Megatron-LM, the command-line arguments that build and load the model.
    pub megatron_flags: Vec<String>,
    /// The description of the converted model.
    #[serde(flatten)]
    pub content: Content,
}

/// The description of a converted model. It is stored with the result, so a cache hit gives the
/// same report.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Content {
    /// The model family, by transformers' `model_type`.
    pub family: String,
    /// The source's layout.
    pub from: Layout,
    /// The result's layout.
    pub to: Layout,
    /// The training step that was exported, if the source says.
    pub step: Option<i64>,
    /// The type of most weights.
    pub dtype: String,
    /// The weights and biases written, without padding.
    pub num_parameters: u64,
    /// The true size of the vocabulary.
    pub vocab_size: u64,
    /// The number of embedding rows in Megatron, including padding.
    pub padded_vocab_size: u64,
    /// The tensors that `--dtype` left in their own type, by transformers' names, with the reason.
    #[serde(default)]
    pub kept: Vec<(String, KeptBecause)>,
    /// The number of finite values that a cast made infinite.
    pub num_overflows: u64,
    /// The source's entries that the result does not have.
    pub left_out: Vec<String>,
    /// Messages for the user about kept types, overflows, omitted entries and any other changes.
    pub notes: Vec<String>,
}

impl Report {
    pub(crate) fn of(entry: &Entry) -> Result<Self> {
        let content = Content::deserialize(&entry.report).map_err(|cause| {
            Error::bad_input(format!("the record in `{}` is damaged: {cause}", entry.path))
                .with_hint("pass `--overwrite` to convert again")
        })?;
        let (path, cache_miss) = (entry.path.clone(), entry.miss.clone());
        Ok(Self { path, cached: entry.cached, cache_miss, megatron_flags: Vec::new(), content })
    }
}

/// Collects the notes and omissions for the report while a conversion is planned.
#[derive(Default)]
pub(crate) struct Remarks {
    left_out: Vec<String>,
    kept: Vec<(String, KeptBecause)>,
    notes: Vec<String>,
    pub num_overflows: Arc<AtomicU64>,
}

impl Remarks {
    pub(crate) fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub(crate) fn leave_out(&mut self, what: &str, entries: Vec<String>) {
        const MAX_NAMED: usize = 2;
        let some = names(entries.iter().take(MAX_NAMED));
        match entries.len() {
            0 => {}
            1..=MAX_NAMED => self.note(format!("left out {what}: {some}")),
            count => self.note(format!("left out {what}: {some} and {} more", count - MAX_NAMED)),
        }
        self.left_out.extend(entries);
    }

    /// Adds a note if Megatron and transformers differ on this model by more than rounding.
    pub(crate) fn note_approximations(&mut self, spec: &Spec) {
        if let Some(difference) = latent_attention::epsilon_difference(spec) {
            self.note(format!("{difference}, so logits differ slightly"));
        }
        if spec.add_lm_head && spec.mlp.activation != Activation::Gelu {
            self.note(format!(
                "the prediction head runs the exact GELU in Megatron and {} in transformers, so \
                 its logits differ",
                spec.fields()["activation"]
            ));
        }
    }

    /// Decides which of a model's `tensors` are cast to `to`. Those that keep their type are
    /// reported.
    pub(crate) fn plan_cast(
        &mut self,
        to: Dtype,
        config: &Object,
        tensors: &[(String, Tensor)],
    ) -> CastRule {
        let rule = CastRule::new(to, &config.clone().into(), tensors);
        let kept = tensors.iter().filter_map(|(name, _)| Some((name.clone(), rule.keeps(name)?)));
        self.kept = kept.collect();
        self.notes.extend(CastRule::notes(&self.kept));
        rule
    }

    /// Casts a tensor to `to`. A tensor that is not a float of 16 bits or more is returned
    /// unchanged, so that a later check refuses it as quantised.
    pub(crate) fn cast(&self, tensor: &Tensor, to: Option<Dtype>) -> Result<Tensor> {
        match to.filter(|_| tensor.dtype().is_wide_float()) {
            Some(to) => tensor.cast(to, &self.num_overflows),
            None => Ok(tensor.clone()),
        }
    }

    /// The stored report: `content` with these remarks. Call it after the tensors are written.
    pub(crate) fn finish(mut self, content: Content) -> Value {
        let num_overflows = self.num_overflows.load(Ordering::Relaxed);
        if num_overflows > 0 {
            self.note(format!("the cast made {} infinite", counted(num_overflows, "finite value")));
        }
        let Self { left_out, kept, notes, .. } = self;
        json!(Content { num_overflows, left_out, kept, notes, ..content })
    }
}

impl Content {
    pub(crate) fn new(family: &str, (from, to): (Layout, Layout), weights: &Weights) -> Self {
        let vocab_size = weights.first().map_or(0, |(embedding, _)| embedding.shape[0]);
        Self {
            family: family.into(),
            from,
            to,
            step: None,
            dtype: main_dtype(weights).name().into(),
            num_parameters: weights.iter().map(|(_, tensor)| tensor.region().volume()).sum(),
            vocab_size,
            padded_vocab_size: vocab_size,
            kept: Vec::new(),
            num_overflows: 0,
            left_out: Vec::new(),
            notes: Vec::new(),
        }
    }
}

/// The dtype of the largest tensor, which stands for the model's dtype. Norms and routers are
/// sometimes kept in higher precision.
pub(crate) fn main_dtype(weights: &Weights) -> Dtype {
    let largest = weights.iter().max_by_key(|(_, tensor)| tensor.region().volume());
    largest.map_or(Dtype::F32, |(_, tensor)| tensor.dtype())
}

/// Reads `--dtype`.
pub(crate) fn parse_dtype(name: Option<&str>) -> Result<Option<Dtype>> {
    match name.map(str::parse::<Dtype>).transpose()? {
        Some(dtype) if ![Dtype::F32, Dtype::F16, Dtype::BF16].contains(&dtype) => {
            Err(Error::usage(format!("models do not run in {dtype}"))
                .with_hint("choose bf16, fp16 or fp32"))
        }
        dtype => Ok(dtype),
    }
}
