//! Works out a checkpoint's architecture from its saved config, from `--config` and from its
//! tensors.

use serde_json::Value;
use trainio_core::display::{grouped, names};
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::hub;

use crate::assets::{Assets, CONFIG};
use crate::family::Family;
use crate::files::{existing_path, read_object};
use crate::megatron::config::{self, Conventions};
use crate::megatron::run_config::RunConfig;
use crate::megatron::stored::Stored;
use crate::model_source::ModelSource;
use crate::report::Remarks;
use crate::saved::Saved;
use crate::spec::{Object, Positions, RopeScaling, Spec, Stack, given, setting};

const EMBEDDING: &str = "embedding.word_embeddings.weight";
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
    conventions: Option<Conventions>,
    /// The `config.json` and the tokenizer, if `--config` names a Hugging Face model.
    pub assets: Assets,
}

impl GivenConfig {
    /// Reads a Hugging Face model's config, or a file with megatron-core's fields.
    pub(crate) fn read(name: &str, progress: &dyn Progress) -> Result<Self> {
        let local = existing_path(name)?;
        let (config, mut assets) = match &local {
            Some(file) if !file.try_is_folder()? => (read_object(file)?, Assets::default()),
            _ => {
                let is_bare_name =
                    local.is_none() && !name.contains(':') && !name.ends_with(".json");
                let on_hub = hub::Repository::parse(name)
                    .filter(|_| is_bare_name)
                    .map(|_| format!("hf://{name}"));
                let source = ModelSource::find(on_hub.as_deref().unwrap_or(name), progress)?;
                (source.config(progress)?, Assets::in_folder(&source.fetch_assets(progress)?)?)
            }
        };
        let in_option = |error: Error| error.at("`--config`");
        if config.contains_key("model_type") {
            let spec =
                Family::of(&config).and_then(|it| it.read_config(&config)).map_err(in_option)?;
            assets.files.add_json(CONFIG, config);
            return Ok(Self { spec, conventions: None, assets });
        }
        let of_run = RunConfig::new(&config).and_then(|it| it.model_config()).map_err(in_option)?;
        let section = of_run.or(setting(&config, "config")?);
        let (spec, conventions) = config::read(&section.unwrap_or(config)).map_err(in_option)?;
        Ok(Self { spec, conventions: Some(conventions), assets })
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
            && saved.number("num_layers") == Some(spec.num_layers)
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
/// a reliable one.
pub(crate) fn identify(
    saved: &Saved,
    stored: &Stored,
    given: Option<&GivenConfig>,
    remarks: &mut Remarks,
) -> Result<(Spec, Conventions)> {
    let (mut spec, conventions) = match (complete_config(saved, given)?, given) {
        (Some(config), _) => config::read(&config)?,
        (None, Some(given)) => {
            if given.conventions.is_none() {
                remarks.note(
                    "the checkpoint has no config of its own, so `--config` is trusted for what \
                     shapes cannot show; rotary is taken as not interleaved, and norms as not \
                     zero-centred",
                );
            }
            (given.spec.clone(), given.conventions.unwrap_or_default())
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
    infer_from_tensors(&mut spec, stored);
    for key in ["moe_expert_capacity_factor", "moe_expert_rank_capacity_factor"] {
        let capacity = saved.config.as_ref().and_then(|it| it.get(key));
        if spec.num_moe_experts > 0 && capacity.is_some_and(|it| !it.is_null()) {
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

    let mut expected = given.spec.clone();
    infer_from_tensors(&mut expected, stored);
    if given.conventions.is_none() {
        expected.stack = given.spec.stack;
    }
    let conflicts = spec.differences(&Spec { vocab_size: spec.vocab_size, ..expected });
    let mut conflicts: Vec<_> = conflicts
        .iter()
        .map(|(name, saved, given)| format!("`{name}` is {saved} there and {given} in `--config`"))
        .collect();
    if given.conventions.is_some_and(|it| it != conventions) {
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
fn complete_config(saved: &Saved, given: Option<&GivenConfig>) -> Result<Option<Object>> {
    let Some(own) = saved.config.clone() else { return Ok(None) };
    let missing: Vec<_> = CLASS_DEFAULTS.iter().filter(|key| !own.contains_key(**key)).collect();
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
    let mut config = config::write(&given.spec, trainio_checkpoint::Dtype::F32, "openai_gelu");
    config.extend(config::write_newer_fields(&given.spec));
    config.extend(own);
    Ok(Some(config))
}

/// Sets the fields that only the tensors reveal: whether the model is a BERT, its output heads and
/// its number of token types.
fn infer_from_tensors(spec: &mut Spec, stored: &Stored) {
    spec.stack = match (stored.mentions("encoder.layers."), stored.mentions("initial_layernorm.")) {
        (false, _) => Stack::Decoder,
        (true, false) => Stack::PreNormEncoder,
        (true, true) => Stack::PostNormEncoder,
    };
    let is_bert = spec.stack != Stack::Decoder;
    [spec.add_pooler, spec.add_lm_head, spec.bert_binary_head] =
        ["pooler.", "lm_head.", "binary_head."].map(|head| is_bert && stored.mentions(head));
    spec.num_tokentypes =
        stored.num_rows("embedding.tokentype_embeddings.weight", false).unwrap_or(0);
}

/// Megatron pads the vocabulary to a multiple of the product of these two.
fn padding_factors(saved: &Saved) -> [u64; 2] {
    ["make_vocab_size_divisible_by", "tensor_model_parallel_size"]
        .map(|key| saved.number(key).unwrap_or(1))
}

/// Whether cutting the embedding to `size` rows would drop real tokens. That is so if the later
/// rows are not all zeros, and Megatron's padding cannot explain their number.
fn would_cut_tokens(size: u64, (saved, stored): (&Saved, &Stored)) -> Result<bool> {
    const LARGEST_POWER: u32 = 13; // 128 rows for each of 64 ranks.
    let num_rows = stored.num_rows(EMBEDDING, true).unwrap_or(0);
    let [divisor, num_ranks] = padding_factors(saved);
    let is_next_multiple =
        |power: u32| size.checked_next_multiple_of(1_u64 << power) == Some(num_rows);
    // Megatron's tokenizers may add a few tokens before padding, which can add a whole extra block
    // of rows.
    let is_padded = num_rows.saturating_sub(size) <= divisor.max(128).saturating_mul(num_ranks)
        || (0..=LARGEST_POWER).any(is_next_multiple);
    Ok(size < num_rows && !is_padded && !stored.are_rows_zero(EMBEDDING, size..num_rows)?)
}

/// Sets `spec.vocab_size` to the size without padding, and returns the number of stored rows.
///
/// Megatron's configs often have only the padded size, or none. `original` is the Hugging Face
/// config that an import left beside the tokenizer. Its size is used if it is consistent with the
/// checkpoint's padded size.
pub(crate) fn resolve_vocab_size(
    spec: &mut Spec,
    (saved, stored): (&Saved, &Stored),
    (original, num_tokens): (Option<&Object>, Option<u64>),
    remarks: &mut Remarks,
) -> Result<u64> {
    let num_rows =
        stored.num_rows(EMBEDDING, true).ok_or_else(|| crate::hugging_face::missing(EMBEDDING))?;
    let stated = Some(spec.vocab_size).filter(|size| *size > 0);
    let number = |key| original.and_then(|it| given(it, key)).and_then(Value::as_u64);
    let [divisor, num_ranks] = padding_factors(saved);
    let first = match (number("vocab_size").filter(|it| (1..=num_rows).contains(it)), stated) {
        (Some(size), None) => (!would_cut_tokens(size, (saved, stored))?).then_some(size),
        (Some(size), Some(stated)) => {
            let by_import = Spec { vocab_size: size, ..spec.clone() }.padded_vocab_size();
            let by_run = size.checked_next_multiple_of(divisor.saturating_mul(num_ranks));
            (stated == size || stated == by_import || Some(stated) == by_run).then_some(size)
        }
        (None, _) => None,
    };
    if spec.position_embedding_type == Positions::Rope {
        // Training on shorter sequences does not shorten what the model can take.
        spec.seq_length = spec.seq_length.max(number("max_position_embeddings").unwrap_or(0));
    }
    if let Some(RopeScaling::Llama3 { factor, original_max_position_embeddings: short, .. }) =
        spec.rope_scaling
        && spec.seq_length <= short
        && original.is_none()
    {
        // transformers warns unless the maximum length exceeds the length before RoPE scaling.
        spec.seq_length = (factor * short as f64) as u64;
        remarks.note(format!("the length is {}, what RoPE is scaled to", grouped(spec.seq_length)));
    }
    let size = match (first.or(stated), num_tokens) {
        (None, Some(size)) if size <= num_rows && !would_cut_tokens(size, (saved, stored))? => {
            Some(size)
        }
        (of_config, _) => of_config,
    };
    spec.vocab_size = match size {
        Some(size) if size > num_rows => {
            return Err(Error::bad_input(format!(
                "the config disagrees with the weights: it has {size} tokens, and `{EMBEDDING}` {num_rows} rows"
            ))
            .with_hint("check that the config is this model's own"));
        }
        Some(size) => size,
        None => {
            remarks.note(
                "nothing says how many embedding rows are padding, so all are kept; `--config` with \
                 the original model gives the true size",
            );
            num_rows
        }
    };
    // Tokens that were added after the import may have been trained in what was padding.
    let in_use = num_tokens.unwrap_or(0).min(num_rows);
    if in_use > spec.vocab_size && !stored.are_rows_zero(EMBEDDING, spec.vocab_size..in_use)? {
        spec.vocab_size = in_use;
    }
    if let Some(num_tokens) = num_tokens.filter(|it| *it > spec.vocab_size) {
        let (tokens, rows) = (grouped(num_tokens), grouped(spec.vocab_size));
        remarks.note(format!("the tokenizer has {tokens} tokens, and the model only {rows}"));
    }
    if num_rows > spec.vocab_size {
        let (from, to) = (grouped(num_rows), grouped(spec.vocab_size));
        remarks.note(format!("trimmed the vocabulary's padding, from {from} rows to {to}"));
    }
    Ok(num_rows)
}
