//! Exports a NeMo, Bridge or Megatron checkpoint as a Hugging Face model.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_cache::{BuildOptions, Cache, Key};
use trainio_checkpoint::{Dtype, Tensor, parse_size, save_safetensors_folder};
use trainio_core::display::names;
use trainio_core::{Error, Progress, Result, Unit, choice};
use trainio_store::{Fingerprint, Location};
use trainio_tokenizer::Tokenizer;

use crate::assets::{Assets, CONFIG, GENERATION_CONFIG, PROCESSOR_FILES, TOKEN_IDS};
use crate::choose_family::choose_family;
use crate::family::{Family, text_config};
use crate::files::{SmallFiles, existing};
use crate::hugging_face::spelling::Spelling;
use crate::hugging_face::write::name_weights;
use crate::identify::{GivenConfig, configs_in, identify};
use crate::megatron::stored::Stored;
use crate::nemo::adapter::{self, Updates};
use crate::report::{Content, Layout, Remarks, Report, main_dtype, parse_dtype};
use crate::rule::Rule;
use crate::saved::Saved;
use crate::settings::{self, Object, setting};
use crate::spec::{Spec, Stack};
use crate::tower::{self, mtp};
use crate::vocabulary::resolve_vocab_size;
use crate::{CONVERTER_VERSION, Mtp, gather, hugging_face, mtp_head};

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
    /// Whether a multi-token prediction head is kept, dropped, or copied from the model that
    /// `config` names.
    pub mtp: Mtp,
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
    let ExportPlan { tensors, stem, files, content, remarks, sources, copied, settings } =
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
        let weights = weights.chain(copied.iter().map(|it| it.fingerprint(progress)));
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
    /// The tensors that come from another model than the checkpoint's.
    copied: Vec<Tensor>,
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
        if options.mtp == Mtp::Copy && given.as_ref().is_none_or(|it| it.source.is_none()) {
            return Err(Error::usage("`--mtp copy` needs the model that has the head")
                .with_hint("pass `--config` with that model's folder or Hub name"));
        }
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
        Self::with_sources(
            (saved, base),
            given.as_ref(),
            assets,
            (options, dtype),
            (remarks, progress),
        )
        .map_err(|error| error.at(place))
    }

    fn with_sources(
        (mut saved, mut base): (Saved, Option<Saved>),
        given: Option<&GivenConfig>,
        assets: Assets,
        (options, dtype): (&ExportOptions, Option<Dtype>),
        (mut remarks, progress): (Remarks, &dyn Progress),
    ) -> Result<Self> {
        let (original, tokenizer) = (assets.files.object(CONFIG), assets.tokenizer(&mut remarks));
        let (recorded, original_spec) = original.as_ref().and_then(read_original).unzip();
        let (original_spec, mut files) = (original_spec.flatten(), assets.files);
        let spelling = Spelling::take_from(&mut files);
        if options.mtp != Mtp::Keep {
            let dropped = base.as_mut().unwrap_or(&mut saved).stored.remove_all(mtp::KEYS);
            remarks.leave_out("the checkpoint's MTP head", dropped);
        }
        let whole = &base.as_ref().unwrap_or(&saved).stored;
        let configs = (given, original_spec.as_ref());
        let (mut spec, conventions) = identify(&saved, whole, configs, &mut remarks)?;
        let num_tokens = tokenizer.as_ref().map(|it| count_tokens(it, &saved, &mut remarks));
        let num_rows = resolve_vocab_size(
            &mut spec,
            (&saved, whole),
            (original.as_ref().map(text_config).as_ref(), num_tokens),
            &mut remarks,
        )?;
        if let Some(original) = &original_spec {
            spec.latent_attention.rope_interleave = original.latent_attention.rope_interleave;
        }
        let recorded = recorded.or(saved.recorded_family());
        let family = choose_family(&spec, recorded, &saved.families(), &mut remarks)?;

        let rules = tower::rules(family, &spec, conventions);
        let mut updates = match &base {
            Some(_) => read_adapter(&mut saved, (&spec, &rules))?,
            None => Updates::new(),
        };
        let whole = &mut base.as_mut().unwrap_or(&mut saved).stored;
        let mut weights =
            gather::take_weights(whole, (family, &mut spec, rules), num_rows, &mut remarks)?;
        let mut copied = Vec::new();
        if let Some(model) =
            given.and_then(|it| it.source.as_ref()).filter(|_| options.mtp == Mtp::Copy)
        {
            let to = dtype.unwrap_or(main_dtype(&weights));
            let head = mtp_head::copy_from(model, (family, &mut spec), to, &mut remarks, progress);
            let head = head.map_err(|error| error.at("`--mtp copy`"))?;
            copied.extend(head.iter().map(|(_, tensor)| tensor.clone()));
            weights.extend(head);
        } else if (options.mtp, spec.mtp_num_layers) == (Mtp::Keep, 0)
            && original_spec.is_some_and(|it| had_mtp_head(family, &it, &spelling))
        {
            remarks.note(
                "the original model has an MTP head and the checkpoint has none; `--mtp copy` takes \
                 it from the model that `--config` names",
            );
        }
        remarks.note_approximations(&spec);
        let mut settings = json!({
            "dtype": dtype.map(Dtype::name),
            "conventions": conventions,
            "adapter_scale": updates.first().map(|(_, update)| update.scale),
            "step": saved.stored.step,
        });
        if spelling.is_known() {
            settings["spelling"] = json!(spelling);
        }

        let as_peft = options.adapter == AdapterOutput::Peft;
        let (tensors, stem, layout) = if as_peft {
            gather::cast_updates(&mut updates, dtype, &remarks)?;
            let base_name = original.as_ref().and_then(|it| settings::given(it, "_name_or_path"));
            let (tensors, config) = adapter::for_peft(&updates, (family, &spec), base_name)?;
            if base_name.is_none() {
                remarks.note("the base has no Hub name; export it too, and give it to `PeftModel.from_pretrained`");
            }
            files.0.retain(|name, _| name != CONFIG && name != GENERATION_CONFIG);
            files.add_json("adapter_config.json", config);
            (tensors, "adapter_model", Layout::Peft)
        } else {
            let model = (family, &spec);
            gather::convert_weights(&mut weights, &updates, model, dtype, &mut remarks)?;
            let token_ids = Assets::token_ids(tokenizer.as_ref());
            let config = hugging_face::config::write(
                model,
                main_dtype(&weights),
                original,
                token_ids,
                &files,
            );
            add_configs(&mut files, config, &spec, &mut remarks);
            (name_weights(&weights, model, &spelling)?, "model", Layout::HuggingFace)
        };
        let mut content = Content::new(family.name, (saved.layout, layout), &weights);
        (content.step, content.padded_vocab_size) = (saved.stored.step, num_rows);
        if as_peft {
            content.dtype = tensors[0].1.dtype().name().into();
            content.num_parameters = tensors.iter().map(|(_, it)| it.region().volume()).sum();
        }
        let sources =
            [Some(saved), base].into_iter().flatten().map(|it| (it.folder, it.stored)).collect();
        Ok(Self { tensors, stem, files, content, remarks, sources, copied, settings })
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

fn read_adapter(saved: &mut Saved, model: (&Spec, &[Rule])) -> Result<Updates> {
    let context = saved.context.as_ref();
    let transform = context.and_then(|it| it.transform.as_ref()).ok_or_else(|| {
        Error::bad_input("it is an adapter, and no context gives its `dim` and `alpha`")
            .with_hint("keep NeMo's `context` folder beside `weights`")
    })?;
    let size = context.map(|it| setting(&it.config, "tensor_model_parallel_size")).transpose()?;
    adapter::read(&mut saved.stored, model, transform, size.flatten().unwrap_or(1))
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

/// The family of a Hugging Face config, and its model, if both are known.
fn read_original(config: &Object) -> Option<(&'static Family, Option<Spec>)> {
    let family = Family::named(config.get("model_type")?.as_str()?)?;
    Some((family, family.read_config(config).ok()))
}

/// Whether the model from which training started has an MTP head. Its tensors' names say that
/// better than its config, which may announce a head that the files lack.
fn had_mtp_head(family: &Family, original: &Spec, spelling: &Spelling) -> bool {
    (family.mtp)(original, 0).is_some_and(|first| match spelling.is_known() {
        true => spelling.has(&format!("{}.weight", first.projection)),
        false => original.mtp_num_layers > 0,
    })
}

/// Adds `config.json`, and the other files of a whole model if the source has none.
fn add_configs(files: &mut SmallFiles, config: Object, spec: &Spec, remarks: &mut Remarks) {
    if spec.stack == Stack::Decoder && !files.0.contains_key(GENERATION_CONFIG) {
        let text = text_config(&config);
        let ids = TOKEN_IDS
            .iter()
            .filter_map(|&key| Some((key.into(), settings::given(&text, key)?.clone())));
        files.add_json(GENERATION_CONFIG, ids.collect::<Object>());
        remarks.note(
            "the source has no generation config, so the new one has only token ids; \
             `--config` takes one from a model",
        );
    }
    if spec.vision.is_some() && !PROCESSOR_FILES.iter().any(|it| files.0.contains_key(*it)) {
        remarks
            .note("the source has no processor for its images; `--config` takes one from a model");
    }
    files.add_json(CONFIG, config);
}
