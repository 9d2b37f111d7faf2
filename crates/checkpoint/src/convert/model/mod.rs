//! Makes a folder for `from_pretrained` out of a trainer's save.
//!
//! A trainer stores the live model's `state_dict()` among its other state. `save_pretrained` would
//! store the weights alone, ties once, under names that may differ, and beside a config.

mod adapter;
mod check;
mod files;
mod recorded;
mod ties;
mod titan;
mod weights;

use serde_json::Value;
use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Progress, Result};

pub(crate) use self::adapter::adapter_of_step;
use self::files::ModelFiles;
use self::recorded::Recorded;
use super::ConvertOptions;
use super::exclude::Exclusion;
use crate::cast::CastPlan;
use crate::formats::hugging_face::Companion;
use crate::stored_names::StoredNames;
use crate::tree::Named;
use crate::{CastRule, Checkpoint, Dtype, Node, Tensor, json};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The content of a model's folder, or of an adapter's.
pub(super) struct ModelFolder {
    pub tensors: Named<Tensor>,
    /// The model's config. It is null for an adapter.
    pub config: Value,
    pub companions: Vec<Companion>,
    /// The parts of the save that are not the model's weights, such as `optimizer`.
    pub left_out: Vec<String>,
}

impl ModelFolder {
    pub(super) fn cast_plan(&self, to: Dtype) -> CastPlan {
        let rule = CastRule::new(to, &self.config, &self.tensors);
        let kept = self.tensors.iter().filter_map(|it| Some((it.0.clone(), rule.keeps(&it.0)?)));
        let cast =
            self.tensors.iter().filter(|it| rule.dtype_of(&it.0, it.1.dtype()) != it.1.dtype());
        CastPlan { kept: kept.collect(), num_cast: cast.count(), rule }
    }
}

/// A conversion whose output is a Hugging Face folder.
pub(super) struct Request<'a> {
    pub source: &'a Checkpoint,
    pub options: &'a ConvertOptions,
    /// Whether a PEFT model gives its frozen base model, to merge into, instead of its adapter.
    pub wants_base: bool,
}

impl Request<'_> {
    /// The folder for `root`, which is the selected tree. `None` if that is to be written as it is.
    pub(super) fn folder(
        &self,
        root: &Node,
        exclusion: &mut Exclusion,
        notes: &mut Vec<String>,
        progress: &dyn Progress,
    ) -> Result<Option<ModelFolder>> {
        let Some(save) = Save::find(self.source, self.options, notes, progress)? else {
            let has_embedding = || root.leaves().iter().any(|it| ties::is_embedding(&it.0));
            if self.source.model_entry.is_none() && has_embedding() {
                notes.push(format!(
                    "the output has no `{CONFIG}`; for `from_pretrained`, pass `--config`"
                ));
            }
            return Ok(None);
        };
        // A selection may be a part of a model, and a step may hold a model that was altered after
        // it was built. Unless the user asked for a config, their tensors are still worth having.
        let is_optional = self.options.config.is_none()
            && (self.options.select.is_some() || save.recorded.is_some() && !self.wants_base);
        let before = exclusion.clone();
        match save.into_folder(root, self.wants_base, exclusion, notes, progress) {
            Err(error)
                if is_optional
                    && matches!(error.kind(), ErrorKind::BadInput | ErrorKind::Unsupported) =>
            {
                *exclusion = before;
                notes.push(format!(
                    "the tensors keep their saved names and have no config, because {}",
                    error.message()
                ));
                Ok(None)
            }
            made => made.map(Some),
        }
    }
}

/// The configs of the model and of its adapter that were saved with `source`. Either may be null.
pub(super) fn saved_configs(
    source: &Checkpoint,
    options: &ConvertOptions,
) -> Result<(Value, Value)> {
    let select = options.select.as_deref().unwrap_or("").trim_end_matches('.');
    let (mut files, recorded) =
        (ModelFiles::beside(source)?, Recorded::choose(source, select, &mut Vec::new())?);
    recorded.iter().for_each(|it| files.add_texts(&it.files));
    Ok((files.any_json(CONFIG)?, files.any_json(ADAPTER_CONFIG)?))
}

/// What is known about the model in a conversion's source.
struct Save {
    files: ModelFiles,
    recorded: Option<Recorded>,
    /// The recorded model's place in the selected tree.
    place: String,
}

impl Save {
    /// Looks for a config: in `--config`, in a step's record, and beside the weights. `None` if the
    /// conversion is a plain one.
    fn find(
        source: &Checkpoint,
        options: &ConvertOptions,
        notes: &mut Vec<String>,
        progress: &dyn Progress,
    ) -> Result<Option<Self>> {
        let is_renamed = options.strip_prefix.is_some() || !options.rename.is_empty();
        let select = options.select.as_deref().unwrap_or("").trim_end_matches('.');
        let is_asked_for = options.config.is_some();
        if !is_asked_for
            && (source.model_entry.is_some() || is_renamed && source.run_step.is_some())
        {
            return Ok(None);
        }
        let recorded = match is_renamed {
            true => None,
            false => Recorded::choose(source, select, notes)?,
        };
        let mut files = ModelFiles::beside(source)?;
        recorded.iter().for_each(|it| files.add_texts(&it.files));
        if let Some(name) = &options.config {
            notes.extend(files.add_given(name, progress)?);
        }
        let has_config = files.has(CONFIG) || files.has(ADAPTER_CONFIG);
        if let Some(name) = options.config.as_ref().filter(|_| !has_config) {
            return Err(Error::bad_input(format!("`{name}` has no `{CONFIG}`")).with_hint(
                "give `--config` the folder or Hub name of the model that was trained",
            ));
        }
        let place = recorded.as_ref().filter(|_| select.is_empty()).map(|it| it.path.clone());
        Ok(has_config.then(|| Self { files, recorded, place: place.unwrap_or_default() }))
    }

    fn into_folder(
        self,
        root: &Node,
        wants_base: bool,
        exclusion: &mut Exclusion,
        all_notes: &mut Vec<String>,
        progress: &dyn Progress,
    ) -> Result<ModelFolder> {
        let Self { mut files, recorded, place } = self;
        let mut config = files.json(CONFIG)?;
        let (mut tensors, left_out) = match &recorded {
            Some(_) => weights::at(root, &place)?,
            None => weights::find(root, &config)?,
        };
        let mut notes = Vec::new();
        if !left_out.is_empty() {
            notes.push(format!(
                "left out, because they are not the model's weights: {}",
                names(&left_out)
            ));
        }
        exclusion.filter(&mut tensors);
        let has_adapter = adapter::is_in(&tensors, files.has(ADAPTER_CONFIG))
            || recorded.as_ref().is_some_and(|it| it.adapter.is_some());
        if has_adapter && !wants_base {
            let of_step = recorded.as_ref().and_then(|it| it.adapter.as_ref());
            let tensors =
                adapter::extract(&tensors, &files.json(ADAPTER_CONFIG)?, of_step, &mut notes)?;
            notes.push("the output is a PEFT adapter, without the frozen base model".into());
            let companions = files.into_companions(&[CONFIG, files::GENERATION_CONFIG]);
            all_notes.extend(notes);
            return Ok(ModelFolder { tensors, config: Value::Null, companions, left_out });
        } else if config.is_null() {
            return Err(Error::bad_input(format!(
                "there is an `{ADAPTER_CONFIG}`, but no `{CONFIG}`"
            ))
            .with_hint("give `--config` the folder or Hub name of the base model"));
        } else if has_adapter {
            tensors = adapter::base(tensors);
        }

        if titan::is_in(&tensors) {
            tensors = titan::rename(tensors, &config, &mut notes)?;
            exclusion.filter(&mut tensors);
        }
        let stored_names = StoredNames::of(&config);
        let mut tensors = stored_names.to_memory(tensors)?;
        exclusion.filter(&mut tensors);
        let origin = files.origin_of(CONFIG);
        notes.extend(check::fit(&tensors, &config, &exclusion.removed).map_err(|cause| {
            Error::bad_input(format!("{origin} does not describe these weights: {cause}")).with_hint(
                "give `--config` the config that the model was trained with, or `--select` the model",
            )
        })?);
        notes.extend(ties::store_once(&mut tensors, &mut config, progress)?);
        let mut tensors = stored_names.to_stored(tensors)?;
        exclusion.filter(&mut tensors);

        if !files.has_tokenizer() {
            notes.push(
                "the save has no tokenizer; `--config` copies one from a model or a folder".into(),
            );
        }
        files.put(CONFIG, json::to_blob(&config));
        let companions = files.into_companions(&[ADAPTER_CONFIG]);
        all_notes.extend(notes);
        Ok(ModelFolder { tensors, config, companions, left_out })
    }
}

/// The type in which `from_pretrained` loads these weights without rounding a matrix. It ignores
/// those that the model keeps in float32 anyway. `None` if the model is quantised.
pub(super) fn dtype_of(tensors: &[(String, Tensor)], config: &Value) -> Option<Dtype> {
    let floats = || tensors.iter().filter(|it| it.1.dtype().is_wide_float());
    let matrices = || floats().filter(|it| it.1.shape().len() > 1);
    let narrowest = matrices().map(|it| it.1.dtype()).min_by_key(|it| it.size())?;
    let rule = CastRule::new(narrowest, config, tensors);
    let cast = matrices().filter(|it| rule.keeps(&it.0).is_none()).map(|it| it.1.dtype());
    let wider = |a: Dtype, b: Dtype| match (a, b) {
        _ if a == b => a,
        (Dtype::F64, _) | (_, Dtype::F64) => Dtype::F64,
        _ => Dtype::F32,
    };
    config["quantization_config"].is_null().then(|| cast.fold(narrowest, wider))
}

/// The part of a config that describes the language model.
fn text_config(config: &Value) -> &Value {
    config.get("text_config").filter(|it| it.is_object()).unwrap_or(config)
}

/// The model's class, such as `LlamaForCausalLM`, or an empty string.
fn class_of(config: &Value) -> &str {
    config["architectures"][0].as_str().unwrap_or_default()
}
