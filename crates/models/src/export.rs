//! Exports a NeMo, Bridge or Megatron checkpoint as a Hugging Face model.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_cache::{BuildOptions, Cache, Key};
use trainio_checkpoint::{Dtype, Tensor, parse_size, save_safetensors_folder};
use trainio_core::display::names;
use trainio_core::{Error, Progress, Result, Unit, choice};
use trainio_store::{Fingerprint, Location};
use trainio_tokenizer::Tokenizer;

use crate::assets::{Assets, CONFIG, GENERATION_CONFIG, TOKEN_IDS};
use crate::family::{FAMILIES, Family};
use crate::files::{SmallFiles, existing};
use crate::identify::{GivenConfig, configs_in, identify, resolve_vocab_size};
use crate::megatron::stored::Stored;
use crate::nemo::adapter::{self, Updates};
use crate::report::{Content, Layout, Remarks, Report, main_dtype, parse_dtype};
use crate::saved::Saved;
use crate::spec::{self, Object, Spec, Stack, setting};
use crate::{CONVERTER_VERSION, gather, hugging_face};

const DEFAULT_SHARD_SIZE: &str = "5GB";

/// How a NeMo adapter is exported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AdapterOutput {
    /// A whole model, with the adapter merged into its base.
    #[default]
    Merge,
    /// The adapter alone, for PEFT.
    Peft,
}

choice!(AdapterOutput);

/// The options of [`export`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The step to export, if the source holds several. The default is the latest complete one.
    pub step: Option<u64>,
    /// Casts the weights to `bf16`, `fp16` or `fp32`.
    pub dtype: Option<String>,
    /// The model's config, for a source that has none: a Hub name, a folder or a file.
    pub config: Option<String>,
    /// A tokenizer in place of the source's: a Hub name, a folder or a file.
    pub tokenizer: Option<String>,
    /// A file with a chat template in place of the tokenizer's.
    pub chat_template: Option<Location>,
    /// Whether an adapter is merged into its base or exported for PEFT.
    pub adapter: AdapterOutput,
    /// An adapter's base checkpoint, if it is no longer where it was in training.
    pub base: Option<Location>,
    /// The maximum size of one weights file, such as `5GB`.
    pub max_shard_size: Option<String>,
    /// Replaces what is there.
    pub overwrite: bool,
}

/// Converts a checkpoint into a folder that `from_pretrained` loads: `output`, or one in the cache.
pub fn export(
    source: &Location,
    output: Option<&Location>,
    options: &ExportOptions,
    progress: &dyn Progress,
) -> Result<Report> {
    let max_shard_bytes =
        parse_size(options.max_shard_size.as_deref().unwrap_or(DEFAULT_SHARD_SIZE))?;
    let cache = Cache::standard();
    let _in_use = cache.as_ref().ok().map(|cache| cache.hold(source, progress)).transpose()?;
    let ExportPlan { tensors, stem, files, content, remarks, sources, settings } =
        ExportPlan::new(source, options, progress)?;

    let inputs = (sources.iter().map(|(folder, _)| folder).chain([source]))
        .chain(options.chat_template.iter().chain(&options.base))
        .cloned()
        .chain(existing([&options.config, &options.tokenizer])?);
    let cache_options = BuildOptions {
        overwrite: options.overwrite,
        sources: inputs.collect(),
        ..BuildOptions::default()
    };
    let (name, config) = (source.absolute()?.file_name(), files.fingerprint());
    let key = |progress: &dyn Progress| {
        let weights = sources.iter().map(|(_, stored)| stored.fingerprint(progress));
        let weights = weights.collect::<Result<Vec<Fingerprint>>>()?;
        Ok(Key::new(format!("{name} exported"))
            .with("source", json!({"weights": weights, "config_and_tokenizer": config}))
            .with("options", json!({"settings": settings, "max_shard_bytes": max_shard_bytes}))
            .with("converter", CONVERTER_VERSION))
    };
    let build = |aside: &Location| {
        let num_bytes = tensors.iter().map(|(_, tensor)| tensor.num_bytes()).sum();
        progress.begin("converting", Some(num_bytes), Unit::Bytes);
        save_safetensors_folder(&tensors, (aside, stem), max_shard_bytes, progress)?;
        files.write(aside)?;
        Ok(remarks.finish(content))
    };
    Report::of(&match output {
        Some(output) => trainio_cache::build_folder(output, key, &cache_options, progress, build)?,
        None => cache?.get_or_build(&key(progress)?, &cache_options, progress, build)?,
    })
}

/// A validated export, for which no large tensor has been read yet.
pub(crate) struct ExportPlan {
    tensors: Vec<(String, Tensor)>,
    stem: &'static str,
    files: SmallFiles,
    pub content: Content,
    remarks: Remarks,
    sources: Vec<(Location, Stored)>,
    /// The settings that affect the tensors and appear in no file of the result. They are part of
    /// the cache key.
    settings: Value,
}

impl ExportPlan {
    pub(crate) fn new(
        source: &Location,
        options: &ExportOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (dtype, mut remarks) = (parse_dtype(options.dtype.as_deref())?, Remarks::default());
        let given =
            options.config.as_deref().map(|it| GivenConfig::read(it, progress)).transpose()?;
        let saved = Saved::open(source, options.step, &mut remarks)?;
        let base = open_base(&saved, options, &mut remarks)?;
        let assets = choose_assets(
            &saved,
            base.as_ref(),
            given.as_ref(),
            options,
            (&mut remarks, progress),
        )?;
        let place = format!("`{}`", saved.folder);
        Self::with_sources((saved, base), given.as_ref(), assets, (options, dtype), remarks)
            .map_err(|error| error.at(place))
    }

    fn with_sources(
        (mut saved, mut base): (Saved, Option<Saved>),
        given: Option<&GivenConfig>,
        assets: Assets,
        (options, dtype): (&ExportOptions, Option<Dtype>),
        mut remarks: Remarks,
    ) -> Result<Self> {
        let (original, tokenizer) = (assets.files.object(CONFIG), assets.tokenizer(&mut remarks));
        let whole = &base.as_ref().unwrap_or(&saved).stored;
        let (mut spec, conventions) = identify(&saved, whole, given, &mut remarks)?;
        let num_tokens = tokenizer.as_ref().map(|it| count_tokens(it, &saved, &mut remarks));
        let num_rows = resolve_vocab_size(
            &mut spec,
            (&saved, whole),
            (original.as_ref(), num_tokens),
            &mut remarks,
        )?;
        let hinted = original.as_ref().and_then(|it| it.get("model_type")?.as_str());
        let hinted = hinted.or_else(|| saved.context.as_ref()?.family_name());
        let preferred = FAMILIES.into_iter().find(|family| Some(family.name) == hinted);

        let mut updates = match &base {
            Some(_) => read_adapter(&mut saved, &spec)?,
            None => Updates::new(),
        };
        let whole = &mut base.as_mut().unwrap_or(&mut saved).stored;
        let mut weights = gather::take_weights(whole, &mut spec, num_rows, &mut remarks)?;
        let family = Family::for_spec(&spec, preferred)?;
        remarks.note_approximations(&spec);
        let settings = json!({
            "dtype": dtype.map(Dtype::name),
            "conventions": conventions,
            "adapter_scale": updates.first().map(|(_, update)| update.scale),
            "step": saved.stored.step,
        });

        let mut files = assets.files;
        let as_peft = options.adapter == AdapterOutput::Peft;
        let (tensors, stem, layout) = if as_peft {
            gather::convert_updates(&mut updates, (&spec, conventions), dtype, &remarks)?;
            let base_name = original.as_ref().and_then(|it| spec::given(it, "_name_or_path"));
            let (tensors, config) = adapter::for_peft(&updates, (family, &spec), base_name)?;
            if base_name.is_none() {
                remarks.note("the base has no Hub name; export it too, and give it to `PeftModel.from_pretrained`");
            }
            files.0.retain(|name, _| name != CONFIG && name != GENERATION_CONFIG);
            files.add_json("adapter_config.json", config);
            (tensors, "adapter_model", Layout::Peft)
        } else {
            let model = (family, &spec, conventions);
            gather::convert_weights(&mut weights, &updates, model, dtype, &mut remarks)?;
            let token_ids = Assets::token_ids(tokenizer.as_ref());
            let config = write_config((family, &spec), main_dtype(&weights), original, token_ids);
            if spec.stack == Stack::Decoder && !files.0.contains_key(GENERATION_CONFIG) {
                let ids = TOKEN_IDS
                    .iter()
                    .filter_map(|&key| Some((key.into(), spec::given(&config, key)?.clone())));
                files.add_json(GENERATION_CONFIG, ids.collect::<Object>());
                remarks.note(
                    "the source has no generation config, so the new one has only token ids; \
                     `--config` takes one from a model",
                );
            }
            files.add_json(CONFIG, config);
            (hugging_face::name_weights(&weights, (family, &spec))?, "model", Layout::HuggingFace)
        };
        let mut content = Content::new(family.name, (saved.layout, layout), &weights);
        (content.step, content.padded_vocab_size) = (saved.stored.step, num_rows);
        if as_peft {
            content.dtype = tensors[0].1.dtype().name().into();
            content.num_parameters = tensors.iter().map(|(_, it)| it.region().volume()).sum();
        }
        let sources =
            [Some(saved), base].into_iter().flatten().map(|it| (it.folder, it.stored)).collect();
        Ok(Self { tensors, stem, files, content, remarks, sources, settings })
    }
}

/// The checkpoint that an adapter was trained on, if `saved` is an adapter.
fn open_base(
    saved: &Saved,
    options: &ExportOptions,
    remarks: &mut Remarks,
) -> Result<Option<Saved>> {
    if !saved.weights.join(adapter::METADATA).try_exists()? && !saved.stored.mentions(".adapter.") {
        return match options.adapter == AdapterOutput::Peft || options.base.is_some() {
            true => Err(Error::bad_input(format!(
                "`{}` is a whole model, and no adapter",
                saved.folder
            ))
            .with_hint("leave out `--adapter` and `--base`")),
            false => Ok(None),
        };
    }
    let base = options.base.clone().map_or_else(|| adapter::find_base(&saved.weights), Ok)?;
    Saved::open(&base, None, remarks).map(Some).map_err(|error| error.at("the adapter's base"))
}

fn read_adapter(saved: &mut Saved, spec: &Spec) -> Result<Updates> {
    let context = saved.context.as_ref();
    let transform = context.and_then(|it| it.transform.as_ref()).ok_or_else(|| {
        Error::bad_input("it is an adapter, and no context gives its `dim` and `alpha`")
            .with_hint("keep NeMo's `context` folder beside `weights`")
    })?;
    let size = context.map(|it| setting(&it.config, "tensor_model_parallel_size")).transpose()?;
    adapter::read(&mut saved.stored, spec, transform, size.flatten().unwrap_or(1))
}

/// Chooses the tokenizer and configs. In order of precedence, they come from the options, from
/// files in the checkpoint, and from the Hub models or folders that the checkpoint refers to.
fn choose_assets(
    saved: &Saved,
    base: Option<&Saved>,
    given: Option<&GivenConfig>,
    options: &ExportOptions,
    (remarks, progress): (&mut Remarks, &dyn Progress),
) -> Result<Assets> {
    let mut assets = saved.own_assets()?;
    let of_base = base.map(Saved::own_assets).transpose()?;
    for other in of_base.iter().chain(given.map(|given| &given.assets)) {
        assets.fill_from(other);
    }
    if let Some(config) = given.and_then(|given| given.assets.files.0.get(CONFIG)) {
        assets.files.add(CONFIG, config.clone());
    }
    let named =
        saved.tokenizer_name().filter(|_| !assets.has_tokenizer && options.tokenizer.is_none());
    if let Some(name) = &named {
        saved.use_named_tokenizer(name, &mut assets)?;
    }
    for origin in saved.origins() {
        if !assets.files.0.contains_key(CONFIG) {
            // A checkpoint that holds its tokenizer exports without the network.
            let may_download = named.as_ref() == Some(&origin);
            assets.fill_from(&configs_in(&origin, saved, may_download, progress)?);
        }
    }
    if let Some(name) = &options.tokenizer {
        assets.replace_tokenizer(name, remarks)?;
    } else if !assets.has_tokenizer {
        remarks.note("the source has no tokenizer; pass `--tokenizer` to add one");
    }
    options.chat_template.iter().try_for_each(|file| assets.use_chat_template(file))?;
    Ok(assets)
}

/// The size of the run's vocabulary, which includes the special tokens that it added.
fn count_tokens(tokenizer: &Tokenizer, saved: &Saved, remarks: &mut Remarks) -> u64 {
    let added: Vec<_> =
        saved.special_tokens().filter(|it| tokenizer.token_id(it).is_none()).collect();
    if !added.is_empty() {
        remarks.note(format!(
            "the run added {} to its tokenizer and did not save it; their rows are kept, and \
             `--tokenizer` takes a tokenizer that has them",
            names(&added)
        ));
    }
    u64::from(tokenizer.vocab_size()) + added.len() as u64
}

/// Returns `config` with the values from `original`, if both describe the same model. This keeps
/// the original form of a setting that has several: GPT-2's `n_inner` may be null or four times the
/// hidden size.
fn with_original_values(original: &Object, config: &Object, family: &Family) -> Option<Object> {
    let mut respelled = config.clone();
    for (key, value) in respelled.iter_mut().filter(|(key, _)| family.covers_key(key)) {
        if let Some(own) = original.get(key) {
            *value = own.clone();
        }
    }
    let spec = family.read_config(config).ok()?;
    let is_same = |other: &Object| family.read_config(other).is_ok_and(|it| it == spec);
    (is_same(original) && is_same(&respelled)).then_some(respelled)
}

/// Builds `config.json` from the family's keys, plus the keys of the original config that do not
/// describe the architecture.
fn write_config(
    (family, spec): (&Family, &Spec),
    dtype: Dtype,
    original: Option<Object>,
    token_ids: Object,
) -> Object {
    const OUTDATED: [&str; 4] =
        ["transformers_version", "_name_or_path", "quantization_config", "auto_map"];
    let mut config = family.write_config(spec);
    if let Some(respelled) =
        original.as_ref().and_then(|it| with_original_values(it, &config, family))
    {
        config = respelled;
    }
    // transformers 4 reads only `torch_dtype`, so both keys are written.
    config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.name().into())));
    let is_kept =
        |key: &str| !OUTDATED.contains(&key) && !FAMILIES.iter().any(|it| it.covers_key(key));
    let is_token = |value: &Value| value.as_u64().is_none_or(|id| id < spec.vocab_size);
    let token_ids =
        token_ids.into_iter().map(|(key, id)| (key, if is_token(&id) { id } else { Value::Null }));
    for (key, value) in
        original.into_iter().flatten().filter(|(key, _)| is_kept(key)).chain(token_ids)
    {
        config.entry(key).or_insert(value);
    }
    config
}
