//! What a job did.

use serde::{Deserialize, Serialize};
use trainio_chat::{ChatCounts, ChatEncoder, ChatInfo};
use trainio_core::Result;
use trainio_core::display::excerpt;
use trainio_corpus::packed::{
    Format, NemoMetadata, TrainerFiles, TrainerSettings, trainer_settings,
};
use trainio_packing::Algorithm;
use trainio_store::Location;
use trainio_text::nemo::DatasetOptions;
use trainio_tokenizer::Tokenizer;

use super::shard::RowEncoder;
use super::{Counts, Plan};

/// The report of `pack`.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The training file.
    pub output: Location,
    /// The validation file.
    pub valid_output: Option<Location>,
    /// NeMo's metadata file.
    pub metadata: Option<Location>,
    /// The files that were read.
    pub files: Vec<Location>,
    /// Whether the output was this job's result already, so that nothing was packed.
    pub cached: bool,
    /// The layout of the files.
    pub format: Format,
    /// The length of a pack in tokens.
    pub pack_size: u32,
    /// How samples were put in packs.
    pub algorithm: Algorithm,
    /// The seed of their order.
    pub seed: u64,
    /// The shape of the rows, or each shape with its count.
    pub shape: String,
    /// The tokenizer's name.
    pub tokenizer: String,
    /// The engine that tokenized.
    pub engine: String,
    /// How chats were masked, if there were any.
    pub chat_template: Option<ChatInfo>,
    /// The date that chat templates were given as today's.
    pub date: String,
    /// The counts.
    #[serde(flatten)]
    pub totals: Totals,
    /// Rows left out as unusable.
    pub num_skipped_rows: u64,
    /// One sentence for each thing that was left out, cut or worth a warning.
    pub notes: Vec<String>,
    /// What a trainer needs in order to read the files as they are meant.
    pub trainer_settings: TrainerSettings,
}

/// The counts of a job, which its files also record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// The training file.
    #[serde(flatten)]
    pub train: FileTotals,
    /// The validation file.
    pub valid: Option<FileTotals>,
    /// What became of the rows of both.
    #[serde(flatten)]
    pub counts: Counts,
}

/// What one packed file holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileTotals {
    /// Samples; each fragment of a split one counts.
    pub num_samples: u64,
    /// Packs.
    pub num_packs: u64,
    /// A number of packs that no plan for these samples can go below.
    pub lower_bound: u64,
    /// Tokens, without padding.
    pub num_tokens: u64,
    /// Tokens that the model learns to predict.
    pub num_trained_tokens: u64,
    /// Tokens added to reach the pad multiple.
    pub num_padding_tokens: u64,
    /// The share of all positions that hold a real token, from 0 to 1.
    pub fill: f64,
    /// This file's entry in NeMo's metadata.
    pub nemo_metadata: NemoMetadata,
}

impl Totals {
    /// The totals as a file records them, so that its bytes do not depend on the input's names.
    pub(super) fn without_paths(&self) -> Self {
        let mut totals = self.clone();
        totals.counts.skipped.first.clear();
        totals
    }
}

impl Report {
    /// The report of `plan`, which came to `totals`.
    pub fn new(plan: &Plan, tokenizer: &Tokenizer, totals: Totals, cached: bool) -> Result<Self> {
        let Plan { settings, outputs, .. } = plan;
        let counts = &totals.counts;
        let rows = (counts.samples.num_chats > 0).then(|| RowEncoder::new(settings, tokenizer));
        let rows = rows.transpose()?;
        let chats = rows.as_ref().map(RowEncoder::chat_encoder).transpose()?;
        let chat_template = chats.map(ChatEncoder::describe);
        let mut notes = [counts.notes(), plan.input.notes()].concat();
        notes.extend(chat_template.iter().flat_map(|info| info.warnings.clone()));
        let switch = chat_template.as_ref().and_then(|info| info.keeps_reasoning_with.as_ref());
        let ChatCounts { num_separated_chats, num_hidden_earlier_reasoning, .. } =
            counts.samples.chats;
        if let Some(switch) =
            switch.filter(|_| num_separated_chats + num_hidden_earlier_reasoning > 0)
        {
            notes.push(format!(
                "with `--template-kwargs '{switch}'` the template keeps the reasoning of earlier \
                 replies; pass it only if inference will set it too"
            ));
        }
        let samples = &settings.samples;
        let has_chat_options =
            samples.chat_template.is_some() || !samples.chat.template_kwargs.is_empty();
        if has_chat_options && chat_template.is_none() {
            notes.push(
                "no row is a chat, so the chat template and its variables were not used".into(),
            );
        }
        notes.extend(settings.dataset_kwargs.iter().flat_map(DatasetOptions::note));

        let [train, valid, metadata] =
            [Some(&outputs.train), outputs.valid.as_ref(), outputs.metadata.as_ref()]
                .map(|location| location.map(Location::to_string));
        let files = TrainerFiles {
            train: train.as_deref().unwrap_or_default(),
            valid: valid.as_deref(),
            metadata: metadata.as_deref(),
        };
        let mut trainer_settings =
            trainer_settings(settings.format, settings.pack_size, settings.pad_multiple, files);
        if settings.compat.is_none() {
            let stop = chats.and_then(ChatEncoder::stop_token);
            notes.extend(explain_stop(plan, tokenizer, counts, stop, &mut trainer_settings));
        }
        Ok(Self {
            output: outputs.train.clone(),
            valid_output: outputs.valid.clone(),
            metadata: outputs.metadata.clone(),
            files: plan.input.locations(),
            cached,
            format: settings.format,
            pack_size: settings.pack_size,
            algorithm: settings.algorithm,
            seed: settings.seed,
            shape: counts.samples.describe_shapes(),
            tokenizer: tokenizer.name().to_owned(),
            engine: tokenizer.engine().to_owned(),
            chat_template,
            date: settings.samples.chat.date.clone(),
            num_skipped_rows: counts.skipped.num_rows,
            notes,
            trainer_settings,
            totals,
        })
    }
}

/// A model that is saved as it was loaded stops only on the tokenizer's EOS, and has only the
/// tokenizer's template. If the data needs others, this adds the steps that save them. It returns a
/// note if no sample trains the EOS.
fn explain_stop(
    plan: &Plan,
    tokenizer: &Tokenizer,
    counts: &Counts,
    stop: Option<u32>,
    settings: &mut TrainerSettings,
) -> Option<String> {
    let eos = tokenizer.special_tokens().eos.as_ref();
    let template = plan.chat_template_name.as_deref().filter(|_| counts.samples.num_chats > 0);
    let stop = stop.filter(|_| !counts.trains_eos || template.is_some());
    let saved = stop.or(template.and(eos).map(|eos| eos.id));
    let saved = saved.and_then(|id| Some((tokenizer.token(id)?, id)));
    if let Some((token, id)) = &saved {
        settings.add_base_model_steps(tokenizer.name(), template, token, *id);
    }
    let eos = eos.filter(|_| !counts.trains_eos)?;
    let fact = format!("no sample trains the tokenizer's EOS `{}`", excerpt(&eos.text));
    Some(match saved.filter(|(_, id)| *id != eos.id) {
        Some((token, _)) => format!(
            "{fact}; replies end in `{}`, so the model must stop on that. If it is a base model, \
             save it with the settings below",
            excerpt(&token)
        ),
        None => format!("{fact}, so the model will not learn to stop from this data"),
    })
}
