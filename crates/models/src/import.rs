//! Imports a Hugging Face model as a NeMo, Bridge or Megatron checkpoint.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_cache::{BuildOptions, Cache, Key};
use trainio_checkpoint::Dtype;
use trainio_core::{Progress, Result, Unit, choice};
use trainio_store::Location;

use crate::assets::{Assets, CONFIG};
use crate::family::Family;
use crate::files::{SmallFiles, existing};
use crate::megatron::{RELEASE, TRACKER, args, flags, namespace, torch_dist};
use crate::model::{FrameworkFiles, Model};
use crate::model_source::ModelSource;
use crate::report::{Content, Layout, Remarks, Report, main_dtype, parse_dtype};
use crate::{CONVERTER_VERSION, bridge, hugging_face, nemo};

/// A framework to import for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Framework {
    /// A NeMo 2 folder, with `weights/` and `context/`.
    #[default]
    Nemo,
    /// A Megatron-Bridge folder, with `iter_0000000/`.
    Bridge,
    /// A Megatron-LM folder, with `release/`.
    Megatron,
}

choice!(Framework);

/// The options of [`import`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ImportOptions {
    /// The framework.
    pub to: Framework,
    /// Casts the weights to `bf16`, `fp16` or `fp32`.
    pub dtype: Option<String>,
    /// A tokenizer in place of the model's own: a Hub name, a folder or a file.
    pub tokenizer: Option<String>,
    /// Converts again, and replaces what is there.
    pub overwrite: bool,
}

/// Converts `source`, which is `hf://org/name[@revision]` or a folder, into `output` or the cache.
pub fn import(
    source: &str,
    output: Option<&Location>,
    options: &ImportOptions,
    progress: &dyn Progress,
) -> Result<Report> {
    let dtype = parse_dtype(options.dtype.as_deref())?;
    let source = &ModelSource::find(source, progress)?;
    source.check_no_adapter()?;
    let mut tokenizer = Assets::default();
    options.tokenizer.iter().try_for_each(|name| tokenizer.use_tokenizer(name))?;
    let mut settings = json!({
        "to": options.to,
        "dtype": dtype.map(Dtype::name),
        "tokenizer": tokenizer.has_tokenizer.then(|| tokenizer.files.fingerprint()),
    });
    if tokenizer.has_tokenizer
        && options.to != Framework::Nemo
        && matches!(source, ModelSource::Hub(..))
    {
        // This setting stops results cached by release 0.1.0 from matching. Those name the Hub
        // model's tokenizer instead of the given one.
        settings["names_hub_tokenizer"] = false.into();
    }
    let key = |progress: &dyn Progress| {
        let key = Key::new(source.name()?).with("source", source.identity(progress)?);
        Ok(key.with("options", settings).with("converter", CONVERTER_VERSION))
    };
    let build = |aside: &Location| convert(source, aside, options, dtype, progress);
    let mut sources = existing([&options.tokenizer])?;
    if let ModelSource::Folder(folder) = source {
        sources.push(folder.clone());
    }
    let cache_options =
        BuildOptions { overwrite: options.overwrite, sources, ..BuildOptions::default() };
    let mut report = Report::of(&match output {
        Some(output) => trainio_cache::build_folder(output, key, &cache_options, progress, build)?,
        None => {
            Cache::standard()?.get_or_build(&key(progress)?, &cache_options, progress, build)?
        }
    })?;
    report.content.notes.extend(source.staleness());
    if options.to == Framework::Megatron {
        report.megatron_flags = flags::for_import(&report.path)?;
    }
    Ok(report)
}

fn convert(
    source: &ModelSource,
    aside: &Location,
    options: &ImportOptions,
    dtype: Option<Dtype>,
    progress: &dyn Progress,
) -> Result<Value> {
    let (mut remarks, name) = (Remarks::default(), format!("`{}`", source.name()?));
    let mut model = read(source, dtype, &mut remarks, progress)?;
    if let Some(name) = &options.tokenizer {
        model.assets.replace_tokenizer(name, &mut remarks)?;
        model.tokenizer_id = None;
    }
    model.assets.adapt_to_transformers_4();
    if !model.assets.has_tokenizer {
        remarks.note("the source has no tokenizer; pass `--tokenizer` to add one");
    }
    let (layout, framework_files) = match options.to {
        Framework::Nemo => (Layout::Nemo, nemo::framework_files(&mut model, &mut remarks)),
        Framework::Bridge => (Layout::Bridge, bridge::framework_files(&model)),
        Framework::Megatron => (Layout::Megatron, megatron_files(&model, &mut remarks)),
    };
    let FrameworkFiles { folder, key_prefix, common, files, states } =
        framework_files.map_err(|it| it.at(&name))?;
    let Model { family, spec, weights, .. } = &model;
    remarks.note_approximations(spec);

    let tensors = torch_dist::lay_out(weights, spec, key_prefix, common)?;
    let num_bytes = tensors.chunks.iter().map(|(.., tensor)| tensor.num_bytes()).sum();
    progress.begin("converting", Some(num_bytes), Unit::Bytes);
    tensors.save(&aside.join(folder), progress)?;
    for (name, state) in &states {
        trainio_checkpoint::save_torch(state, &aside.join(name), progress)?;
    }
    files.write(aside)?;
    let content = Content::new(family.name, (Layout::HuggingFace, layout), weights);
    Ok(remarks.finish(Content { padded_vocab_size: spec.padded_vocab_size(), ..content }))
}

fn read(
    source: &ModelSource,
    dtype: Option<Dtype>,
    remarks: &mut Remarks,
    progress: &dyn Progress,
) -> Result<Model> {
    // The config comes first, so that nothing large is fetched for a model that will be refused.
    let (name, mut config) = (source.name()?, source.config(progress)?);
    let in_source = |error: trainio_core::Error| error.at(format!("`{name}`"));
    let family = Family::of(&config).map_err(in_source)?;
    let mut spec = family.read_config(&config).map_err(in_source)?;
    let folder = source.fetch_all(progress)?;
    let opened = trainio_checkpoint::open(&folder)?;
    opened.notes.iter().for_each(|note| remarks.note(note));
    let mut tensors = opened.root.tensors()?;
    if let Some(rule) = dtype.map(|to| remarks.plan_cast(to, &config, &tensors)) {
        for (name, tensor) in &mut tensors {
            *tensor = remarks.cast(tensor, Some(rule.dtype_of(name, tensor.dtype())))?;
        }
    }
    let weights = hugging_face::read_weights(tensors, (family, &mut spec), remarks, progress);

    let hub_id = if let ModelSource::Hub(id, _) = source { Some(id.clone()) } else { None };
    let mut assets = Assets::in_folder(&folder)?;
    if let Some(id) = &hub_id {
        config.insert("_name_or_path".into(), id.as_str().into());
        assets.files.add_json(CONFIG, config);
    }
    let (weights, tokenizer_id) = (weights.map_err(in_source)?, hub_id.clone());
    Ok(Model { family, spec, weights, assets, hub_id, tokenizer_id })
}

fn megatron_files(model: &Model, remarks: &mut Remarks) -> Result<FrameworkFiles> {
    if model.spec.num_tokentypes > 0 && !model.spec.bert_binary_head {
        remarks.note(
            "Megatron-LM's `pretrain_bert.py` builds token types only with a next-sentence head, \
             which this model lacks; build it with `num_tokentypes`, or import it with `--to bridge`",
        );
    }
    let mut args = args::write(&model.spec, main_dtype(&model.weights))?;
    args.insert("tokenizer_type".into(), "HuggingFaceTokenizer".into());
    args.insert("tokenizer_model".into(), model.tokenizer_id.clone().into());
    let mut files = SmallFiles::default();
    files.add(TRACKER, RELEASE);
    files.add_folder(&format!("{RELEASE}/tokenizer"), &model.assets.files);
    let common = torch_dist::common_state([("args", namespace::to_namespace(&args))]);
    Ok(FrameworkFiles { folder: RELEASE, key_prefix: "", common, files, states: Vec::new() })
}
