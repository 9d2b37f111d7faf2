//! Works out a checkpoint's architecture from its saved config, from `--config` and from its
//! tensors.

use trainio_checkpoint::Dtype;
use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::hub;

use crate::assets::{Assets, CONFIG};
use crate::block::{self, experts};
use crate::family::{FAMILIES, Family};
use crate::files::{existing_path, read_object};
use crate::hugging_face::spelling::Spelling;
use crate::megatron::config::{self, Config};
use crate::megatron::run_config::RunConfig;
use crate::megatron::stored::Stored;
use crate::model_source::ModelSource;
use crate::report::Remarks;
use crate::rule::{Conventions, Numbering};
use crate::saved::Saved;
use crate::settings::setting;
use crate::spec::{Spec, Stack};
use crate::tower::mtp;
use crate::vocabulary::would_cut_tokens;

/// The fields for which NeMo's config classes have their own defaults. `io.json` has such a field
/// only if the user set it explicitly.
const CLASS_DEFAULTS: [&str; 14] = [
    "num_query_groups",
    "kv_channels",
    "normalization",
    "layernorm_epsilon",
    "activation_func",
    "gated_linear_unit",
    "add_bias_linear",
    "add_qkv_bias",
    "qk_layernorm",
    "share_embeddings_and_output_weights",
    "position_embedding_type",
    "rotary_base",
    "window_size",
    "ffn_hidden_size",
];

/// The config that the user passed with `--config`.
pub(crate) struct GivenConfig {
    spec: Spec,
    conventions: Conventions,
    /// Whether it has megatron-core's fields, which state the conventions. Otherwise they are those
    /// of an import.
    is_megatron: bool,
    /// The `config.json` and the tokenizer, if `--config` names a Hugging Face model.
    pub assets: Assets,
    /// That model, unless `--config` names a single file.
    pub source: Option<ModelSource>,
}

impl GivenConfig {
    /// Reads a Hugging Face model's config, or a file with megatron-core's fields.
    pub(crate) fn read(name: &str, progress: &dyn Progress) -> Result<Self> {
        let local = existing_path(name)?;
        let (config, source) = match &local {
            Some(file) if !file.try_is_folder()? => (read_object(file)?, None),
            _ => {
                let is_bare_name =
                    local.is_none() && !name.contains(':') && !name.ends_with(".json");
                let on_hub = hub::Repository::parse(name)
                    .filter(|_| is_bare_name)
                    .map(|_| format!("hf://{name}"));
                let source = ModelSource::find(on_hub.as_deref().unwrap_or(name), progress)?;
                (source.config(progress)?, Some(source))
            }
        };
        let folder = source.as_ref().map(|it| it.fetch_assets(progress)).transpose()?;
        let mut assets = folder.as_ref().map_or(Ok(Assets::default()), Assets::in_folder)?;
        let in_option = |error: Error| error.at("`--config`");
        if config.contains_key("model_type") {
            let family = Family::of(&config).map_err(in_option)?;
            let spec = family.read_config(&config).map_err(in_option)?;
            assets.files.add_json(CONFIG, config);
            let folder = folder.filter(|_| family.follows_original);
            if let Some(spelling) = folder.as_ref().and_then(Spelling::in_folder) {
                spelling.record(&mut assets.files);
            }
            let zero_centered_gamma = family.tensors.zero_centered_gamma;
            let conventions = Conventions { zero_centered_gamma, ..Conventions::default() };
            return Ok(Self { spec, conventions, is_megatron: false, assets, source });
        }
        let of_run = RunConfig::new(&config).and_then(|it| it.model_config()).map_err(in_option)?;
        let section = setting(&config, "config")?.unwrap_or(config);
        let (spec, conventions) =
            of_run.unwrap_or(Config::plain(section)).read().map_err(in_option)?;
        Ok(Self { spec, conventions, is_megatron: true, assets, source })
    }
}

/// The configs in the folder or Hub model `name`, if its hidden size and number of layers match
/// those of `saved`.
///
/// Bridge and Megatron do not copy the files of the model from which training started. They only
/// record its name or its tokenizer's. The Hub is contacted only if `may_download` is true.
pub(crate) fn configs_in(
    name: &str,
    saved: &Saved,
    may_download: bool,
    progress: &dyn Progress,
) -> Result<Assets> {
    let in_origin = |error: Error| {
        error.at("the model that the checkpoint names").with_hint("pass `--config` with that model")
    };
    let has_folder = match existing_path(name).map_err(in_origin)? {
        Some(path) => path.try_is_folder().map_err(in_origin)?,
        None => may_download,
    };
    if !has_folder {
        return Ok(Assets::default());
    }
    let has_sizes = |spec: &Spec| {
        saved.number("hidden_size") == Some(spec.hidden_size)
            && [spec.num_layers, spec.blocks.len() as u64]
                .map(Some)
                .contains(&saved.number("num_layers"))
    };
    match GivenConfig::read(name, progress) {
        Ok(beside) if has_sizes(&beside.spec) => Ok(beside.assets),
        Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
        Err(error) if error.kind() == ErrorKind::Io => Err(in_origin(error)),
        // A tokenizer need not come with a model, or with one of a known family.
        _ => Ok(Assets::default()),
    }
}

/// Returns the architecture of the model in a checkpoint. Its `vocab_size` is 0 if no config gives
/// a reliable one. `original` is the model from which training started, if that is known.
pub(crate) fn identify(
    saved: &Saved,
    stored: &Stored,
    (given, original): (Option<&GivenConfig>, Option<&Spec>),
    remarks: &mut Remarks,
) -> Result<(Spec, Conventions)> {
    let (mut spec, conventions) = match (complete_config(saved, given)?, given) {
        (Some(config), _) => config.read()?,
        (None, Some(given)) => {
            if !given.is_megatron {
                remarks.note(
                    "the checkpoint has no config of its own, so `--config` is trusted for what \
                     shapes cannot show; rotary is taken as not interleaved, and norms as stored \
                     the way that transformers stores them",
                );
            }
            let is_hybrid = stored.mentions("decoder.final_norm.");
            let numbering = if is_hybrid { Numbering::Blocks } else { Numbering::Layers };
            (given.spec.clone(), Conventions { numbering, ..given.conventions })
        }
        (None, None) => {
            return Err(Error::bad_input(
                "it has no saved config or `args`, and shapes do not show all settings",
            )
            .with_hint(
                "pass `--config` with the model's Hugging Face config, folder or Hub name",
            ));
        }
    };
    spec = infer_from_tensors(spec, stored)?;
    check_legacy_format(&spec, stored)?;
    approximate_post_norms(&mut spec, remarks)?;
    // A run on short sequences computed the same with and without the scaling of queries.
    let of_original = original.and_then(|it| it.attention.query_scaling);
    let scaling = &mut spec.attention.query_scaling;
    *scaling = scaling.or(of_original.filter(|it| spec.seq_length <= it.length));
    for key in ["moe_expert_capacity_factor", "moe_expert_rank_capacity_factor"] {
        let capacity = saved.config.as_ref().and_then(|it| it.fields.get(key));
        if spec.has(&experts::BLOCK) && capacity.is_some_and(|it| !it.is_null()) {
            remarks
                .note(format!("`{key}` drops tokens at full experts, and transformers drops none"));
        }
    }
    // Megatron-LM records `--vocab-size` even where the tokenizer decides the rows.
    if let Some(padded) = saved.number("padded_vocab_size")
        && spec.vocab_size > 0
        && (spec.vocab_size > padded || would_cut_tokens(spec.vocab_size, (saved, stored))?)
    {
        spec.vocab_size = 0;
    }
    let Some(given) = given else { return Ok((spec, conventions)) };

    let mut expected = infer_from_tensors(given.spec.clone(), stored)?;
    approximate_post_norms(&mut expected, remarks)?;
    if !given.is_megatron {
        expected.stack = given.spec.stack;
    }
    let conflicts = spec.differences(&Spec { vocab_size: spec.vocab_size, ..expected });
    let mut conflicts: Vec<_> = conflicts
        .iter()
        .map(|(name, saved, given)| format!("`{name}` is {saved} there and {given} in `--config`"))
        .collect();
    if given.is_megatron
        && (Conventions { numbering: conventions.numbering, ..given.conventions }) != conventions
    {
        conflicts.push("`rotary_interleaved` or `layernorm_zero_centered_gamma` differs".into());
    }
    let asked = given.spec.vocab_size;
    if asked > 0 && asked != spec.vocab_size && would_cut_tokens(asked, (saved, stored))? {
        conflicts.push(format!(
            "`vocab_size` is {asked} in `--config`, and the rows after those are more than padding"
        ));
    }
    if !conflicts.is_empty() {
        return Err(Error::bad_input(format!(
            "`--config` conflicts with the checkpoint: {}",
            conflicts.join("; ")
        ))
        .with_hint("leave `--config` out, or give the config that the model was trained with"));
    }
    if given.spec.vocab_size > 0 {
        spec.vocab_size = given.spec.vocab_size;
    }
    Ok((spec, conventions))
}

/// The saved config. `--config` fills the gaps of an `io.json` that has no `model.yaml` beside it.
fn complete_config(saved: &Saved, given: Option<&GivenConfig>) -> Result<Option<Config>> {
    let Some(own) = saved.config.clone() else { return Ok(None) };
    let missing: Vec<_> =
        CLASS_DEFAULTS.iter().filter(|key| !own.fields.contains_key(**key)).collect();
    if missing.is_empty() || saved.context.as_ref().is_none_or(|context| context.has_defaults) {
        return Ok(Some(own));
    }
    let given = given.ok_or_else(|| {
        Error::bad_input(format!(
            "its context has no `model.yaml`, and `io.json` leaves out {}",
            names(missing)
        ))
        .with_hint("pass `--config` with the model's Hugging Face config, folder or Hub name")
    })?;
    let mut fields = config::write(&given.spec, Conventions::default(), Dtype::F32, "openai_gelu")?;
    config::write_newer_fields(&given.spec, &mut fields)?;
    fields.extend(own.fields);
    Ok(Some(Config { fields, ..own }))
}

/// Sets the fields that only the tensors reveal: whether the model is a BERT, its heads and its
/// number of token types.
fn infer_from_tensors(mut spec: Spec, stored: &Stored) -> Result<Spec> {
    spec.stack = match (stored.has_any("encoder.layers."), stored.mentions("initial_layernorm.")) {
        (false, _) => Stack::Decoder,
        (true, false) => Stack::PreNormEncoder,
        (true, true) => Stack::PostNormEncoder,
    };
    let is_bert = spec.stack != Stack::Decoder;
    [spec.add_pooler, spec.add_lm_head, spec.bert_binary_head] =
        ["pooler.", "lm_head.", "binary_head."].map(|head| is_bert && stored.mentions(head));
    spec.num_tokentypes =
        stored.num_rows("embedding.tokentype_embeddings.weight", false).unwrap_or(0);
    let has_layer = |index: &u64| stored.has_any(&format!("{}{index}.", mtp::KEYS));
    spec.mtp_num_layers = (0..).take_while(has_layer).count() as u64;
    for (tower, _) in FAMILIES.iter().filter_map(|family| family.vision) {
        tower.find_unused_module(&mut spec, |name| stored.mentions(name));
    }
    spec.normalized()
}

fn check_legacy_format(spec: &Spec, stored: &Stored) -> Result<()> {
    let is_plain = block::all(&spec.blocks).all(|it| it.has_legacy_format)
        && spec.has_pairs()
        && spec.mtp_num_layers == 0;
    if is_plain || !stored.is_legacy {
        return Ok(());
    }
    Err(Error::unsupported(
        "it is in Megatron's legacy format, which is read only for layers of attention and MLPs or \
         experts, with no MTP head",
    )
    .with_hint("have Megatron save it with --ckpt-format torch_dist"))
}

/// transformers has one epsilon for all norms. Bridge's own layer may have used another in the norms
/// after each block, and no setting of Bridge changes that, so a small one is only noted.
fn approximate_post_norms(spec: &mut Spec, remarks: &mut Remarks) -> Result<()> {
    let usual = spec.layernorm_epsilon;
    let Some(epsilon) = spec.post_norm_epsilon.filter(|it| *it != usual) else { return Ok(()) };
    let difference = format!(
        "Bridge's layer ran the norms after each block with an epsilon of {epsilon:e}, and \
         transformers runs all with `rms_norm_eps`, which is {usual:e}"
    );
    if usual > epsilon {
        return Err(Error::unsupported(difference));
    }
    remarks.note(format!("{difference}, so logits differ slightly"));
    spec.post_norm_epsilon = Some(usual);
    Ok(())
}
