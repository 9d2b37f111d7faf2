//! Imports a Hugging Face model as a NeMo, Bridge or Megatron checkpoint.

use serde::Deserialize;
use serde_json::{Value, json};
use trainio_cache::{BuildOptions, Cache, Key};
use trainio_checkpoint::{Dtype, Quantisation, Tensor};
use trainio_core::display::counted;
use trainio_core::{Error, Progress, Result, Unit};
use trainio_store::Location;

use crate::assets::{Assets, CONFIG};
use crate::family::Family;
use crate::files::{SmallFiles, existing};
use crate::hugging_face::read::Folder;
use crate::hugging_face::spelling::Spelling;
use crate::megatron::{RELEASE, TRACKER, args, flags, namespace, torch_dist};
use crate::model::{FrameworkFiles, Model};
use crate::model_source::ModelSource;
use crate::report::{Content, Layout, Remarks, Report, main_dtype, parse_dtype};
use crate::rule::Weights;
use crate::settings::{Object, object};
use crate::spec::{Spec, Stack};
use crate::{CONVERTER_VERSION, Framework, Mtp, bridge, nemo, own_code};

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
    /// Whether a multi-token prediction head is kept or dropped.
    pub mtp: Mtp,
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
    if options.mtp == Mtp::Copy {
        return Err(Error::usage("`--mtp copy` is an option of `export`")
            .with_hint("an import takes `keep` or `drop`"));
    }
    let source = &ModelSource::find(source, progress)?;
    source.check_no_adapter()?;
    // The config comes first, so that nothing large is fetched or hashed for a model that will be
    // refused.
    let (name, config) = (format!("`{}`", source.name()?), source.config(progress)?);
    read_config(&config, options.to, &mut Remarks::default()).map_err(|it| it.at(name))?;
    let mut tokenizer = Assets::default();
    options.tokenizer.iter().try_for_each(|name| tokenizer.use_tokenizer(name))?;
    let mut settings = json!({
        "to": options.to,
        "dtype": dtype.map(Dtype::name),
        "tokenizer": tokenizer.has_tokenizer.then(|| tokenizer.files.fingerprint()),
    });
    if options.mtp != Mtp::Keep {
        settings["mtp"] = json!(options.mtp);
    }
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
    if let ModelSource::Folder(folder) | ModelSource::Step(folder, _) = source {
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
    let mut model = read(source, options, dtype, &mut remarks, progress)?;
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
        Framework::Bridge => (Layout::Bridge, bridge::framework_files(&model, &mut remarks)),
        Framework::Megatron => (Layout::Megatron, megatron_files(&model, &mut remarks)),
    };
    let FrameworkFiles { folder, key_prefix, common, files, states, constants } =
        framework_files.map_err(|it| it.at(&name))?;
    let Model { family, spec, weights, .. } = &model;
    remarks.note_approximations(spec);

    let tensors = torch_dist::lay_out(weights.iter().chain(&constants), spec, key_prefix, common)?;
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

/// The family and the model that a config describes. Fails if that cannot be imported for `to`.
fn read_config(
    config: &Object,
    to: Framework,
    remarks: &mut Remarks,
) -> Result<(&'static Family, Spec)> {
    let family = Family::of(config)?;
    Quantisation::of(&config.clone().into())?;
    let mut spec = family.read_config(config)?;
    (family.limit_for_import)(&mut spec).into_iter().for_each(|note| remarks.note(note));
    if own_code::model_classes(config).next().is_some() {
        remarks.note(format!(
            "the code that `auto_map` names is not run; the model is taken as transformers' `{}`",
            family.architecture
        ));
    }
    // Only the tensors show which heads the model has, and an encoder's heads decide its targets.
    if spec.stack == Stack::Decoder {
        to.check_holds(family, &Spec { mtp_num_layers: 0, ..spec.clone() }.normalized()?)?;
    }
    Ok((family, spec))
}

/// Dequantises `tensors` if `config` says that they are quantised, and takes that out of it.
pub(crate) fn dequantize(
    tensors: Vec<(String, Tensor)>,
    config: &mut Object,
    to: Option<Dtype>,
    remarks: &mut Remarks,
) -> Result<Vec<(String, Tensor)>> {
    let mut mended = Value::from(config.clone());
    let Some(scheme) = Quantisation::of(&mended)? else { return Ok(tensors) };
    let done =
        scheme.counting_overflows(&remarks.num_overflows).dequantize(tensors, &mut mended, to)?;
    *config = object(mended);
    remarks.note(done.note);
    remarks.leave_out("the scales of activations, which only a quantised model has", done.left_out);
    Ok(done.tensors)
}

fn read(
    source: &ModelSource,
    options: &ImportOptions,
    dtype: Option<Dtype>,
    remarks: &mut Remarks,
    progress: &dyn Progress,
) -> Result<Model> {
    let (name, stored_config) = (source.name()?, source.config(progress)?);
    let in_source = |error: Error| error.at(format!("`{name}`"));
    let (family, spec) = read_config(&stored_config, options.to, remarks).map_err(in_source)?;
    let folder = source.fetch_all(progress)?;
    let mut assets = Assets::in_folder(&folder)?;
    let (mut config, tensors) = (stored_config.clone(), {
        let opened = trainio_checkpoint::open(&folder)?.into_model()?;
        opened.notes.iter().for_each(|note| remarks.note(note));
        opened.root.tensors()?
    });
    let mut tensors = dequantize(tensors, &mut config, dtype, remarks).map_err(in_source)?;
    if let Some(rule) = dtype.map(|to| remarks.plan_cast(to, &config, &tensors)) {
        for (name, tensor) in &mut tensors {
            *tensor = remarks.cast(tensor, Some(rule.dtype_of(name, tensor.dtype())))?;
        }
    }
    if family.follows_original {
        Spelling::of(&tensors).record(&mut assets.files);
    }
    let taken = take_weights(tensors, (family, spec), options, remarks, progress);
    let (spec, weights) = taken.map_err(in_source)?;

    let hub_id = if let ModelSource::Hub(id, _) = source { Some(id.clone()) } else { None };
    config.extend(hub_id.iter().map(|id| ("_name_or_path".into(), id.as_str().into())));
    if hub_id.is_some() || config != stored_config {
        assets.files.add_json(CONFIG, config);
    }
    Ok(Model { family, spec, weights, assets, tokenizer_id: hub_id.clone(), hub_id })
}

/// The model with the heads that the tensors show, and its weights in the target's layout.
fn take_weights(
    tensors: Vec<(String, Tensor)>,
    (family, announced): (&Family, Spec),
    options: &ImportOptions,
    remarks: &mut Remarks,
    progress: &dyn Progress,
) -> Result<(Spec, Weights)> {
    let mut folder = Folder::new(family, tensors, remarks)?;
    let head = folder.mtp_layers(&announced);
    if options.mtp == Mtp::Drop {
        let dropped = folder.remove(|name| head.iter().any(|layer| layer.has(name)));
        remarks.leave_out("the MTP head", dropped);
    } else if announced.mtp_num_layers > head.len() as u64 {
        remarks.note(format!(
            "the config announces an MTP head of {}, and the files hold {}, as the import does",
            counted(announced.mtp_num_layers, "layer"),
            head.len()
        ));
    }
    let spec = folder.infer_heads(announced)?;
    options.to.check_holds(family, &spec)?;
    let weights = folder.take_model((&spec, options.to.conventions(family)), remarks, progress)?;
    Ok((spec, weights))
}

fn megatron_files(model: &Model, remarks: &mut Remarks) -> Result<FrameworkFiles> {
    if model.spec.num_tokentypes > 0 && !model.spec.bert_binary_head {
        remarks.note(
            "Megatron-LM's `pretrain_bert.py` builds token types only with a next-sentence head, \
             which this model lacks; build it with `num_tokentypes`, or import it with `--to bridge`",
        );
    }
    let conventions = Framework::Megatron.conventions(model.family);
    let mut args = args::write(&model.spec, conventions, main_dtype(&model.weights))?;
    args.insert("tokenizer_type".into(), "HuggingFaceTokenizer".into());
    args.insert("tokenizer_model".into(), model.tokenizer_id.clone().into());
    let mut files = SmallFiles::default();
    files.add(TRACKER, RELEASE);
    files.add_folder(&format!("{RELEASE}/tokenizer"), &model.assets.files);
    let common = torch_dist::common_state([("args", namespace::to_namespace(&args))]);
    Ok(FrameworkFiles {
        folder: RELEASE,
        key_prefix: "",
        common,
        files,
        states: Vec::new(),
        constants: Vec::new(),
    })
}
