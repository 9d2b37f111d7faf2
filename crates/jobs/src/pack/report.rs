//! What `pack` tells its caller.

use std::collections::BTreeSet;

use serde::Serialize;
use trainio_chat::{ChatCounts, ChatInfo};
use trainio_core::display::{counted, excerpt, grouped, names, percent};
use trainio_core::{Result, Task};
use trainio_packing::Algorithm;
use trainio_samples::nemo::DatasetOptions;
use trainio_store::Location;
use trainio_token_files::packed::Layout;

use super::counts::{ChatFacts, Kept};
use super::draw::TOLERANCE;
use super::job::{PackJob, PackOutcome};
use super::mix::Amount;
use super::outputs::Outputs;
use super::plan::JobPlan;
use super::settings::Settings;
use super::trainer::{TrainerFiles, TrainerSettings, trainer_settings};
use super::{Counts, FileTotals, OtherOutputs, PackOptions, Totals};
use crate::run::{Finished, Run, Shard};

/// The report of `pack`.
#[derive(Clone, Debug, Serialize)]
pub struct PackReport {
    /// The training file.
    pub output: Location,
    /// The validation file.
    pub valid_output: Option<Location>,
    /// NeMo's metadata file.
    pub metadata: Option<Location>,
    /// The list of rejects.
    pub rejects: Option<Location>,
    /// The files that were read.
    pub files: Vec<Location>,
    /// Whether the output was this job's result already, so that nothing was packed.
    pub cached: bool,
    /// The share of the input that was encoded, if not all. A shard has no packs until it is merged.
    pub shard: Option<Shard>,
    /// Rows that an earlier, interrupted run had finished.
    pub num_resumed_rows: u64,
    /// What the samples are for.
    pub task: Task,
    /// The layout of the files.
    pub format: Layout,
    /// Whether each row of the files is one sample.
    pub unpacked: bool,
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

impl PackReport {
    /// The report of a run, on this machine or on a cluster.
    pub(crate) fn of_run(
        job: &PackJob,
        options: &PackOptions,
        run: &Run,
        finished: Finished<PackOutcome>,
    ) -> Result<Self> {
        let totals = match finished.outcome {
            PackOutcome::Packs(totals) => *totals,
            PackOutcome::Shard(shard) => {
                let [train, valid] =
                    shard.tally.kept.map(|Kept { num_samples, num_tokens, num_trained_tokens }| {
                        FileTotals {
                            num_samples,
                            num_tokens,
                            num_trained_tokens,
                            ..FileTotals::default()
                        }
                    });
                let valid = options.packing.valid_fraction.map(|_| valid);
                let (counts, sources) = (shard.tally.counts, Vec::new());
                Totals { train, valid, counts, sources, rejects_checksum: None }
            }
        };
        let chat = (totals.counts.samples.num_chats > 0).then(|| job.chat_facts()).transpose()?;
        let mut report = Self::new(&job.plan, &job.outputs, totals, chat, options.running.shard);
        report.notes.extend(run.note().into_iter().chain(finished.note));
        let recorded = || report.totals.sources.iter().map(|source| &source.name);
        if recorded().len() > 0 && recorded().ne(&job.plan.names.sources) {
            report.notes.push(format!(
                "the output has these rows under their earlier names, {}; `--overwrite` records the new ones",
                names(recorded())
            ));
        }
        if finished.num_reused_shards > 0 {
            let shards = counted(finished.num_reused_shards, "shard");
            report
                .notes
                .push(format!("went on from {shards} that an earlier attempt had finished"));
        }
        if report.shard.is_some() && options.other_outputs != OtherOutputs::default() {
            let note = "a shard is one file; give `--valid-output`, `--metadata` and `--rejects` to `merge`";
            report.notes.push(note.into());
        }
        Ok(Self { cached: finished.cached, num_resumed_rows: finished.num_resumed_rows, ..report })
    }

    pub(super) fn new(
        plan: &JobPlan,
        outputs: &Outputs,
        totals: Totals,
        chat: Option<ChatFacts>,
        shard: Option<Shard>,
    ) -> Self {
        let (settings, counts) = (&plan.settings, &totals.counts);
        let (chat_template, stop) = chat.map(|chat| (chat.info, chat.stop)).unzip();
        let mut notes = [counts.notes(settings.dedup), plan.input_notes.clone()].concat();
        notes.extend(missed_shares(settings, &totals));
        let files = [&totals.train].into_iter().chain(&totals.valid);
        let json_columns = BTreeSet::from_iter(files.flat_map(|file| &file.json_columns));
        if !json_columns.is_empty() {
            notes.push(format!(
                "the values in {} have no common type, so they are stored as JSON; `datasets` 5 \
                 decodes them, and other readers give their JSON text",
                names(json_columns)
            ));
        }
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
        if has_chat_options && chat_template.is_none() && shard.is_none() {
            notes.push(
                "no row is a chat, so the chat template and its variables were not used".into(),
            );
        }
        notes.extend(settings.dataset.iter().flat_map(DatasetOptions::note));

        let [train, valid, metadata] =
            [Some(&outputs.train), outputs.valid.as_ref(), outputs.metadata.as_ref()]
                .map(|location| location.map(Location::to_string));
        let files = TrainerFiles {
            train: train.as_deref().unwrap_or_default(),
            valid: valid.as_deref(),
            metadata: metadata.as_deref(),
        };
        let (format, pack_size) = (settings.layout(), settings.packing.pack_size);
        let mut trainer = TrainerSettings::default();
        if shard.is_none() {
            trainer = trainer_settings(format, pack_size, settings.pad_multiple(), files);
            if settings.task() == Task::Prompts {
                trainer.add_template_settings(&settings.samples, plan.chat_template_name.is_some());
            } else if settings.packing.compat.is_none() {
                notes.extend(explain_stop(plan, counts, stop.flatten(), &mut trainer));
            }
        }
        Self {
            output: outputs.train.clone(),
            valid_output: outputs.valid.clone(),
            metadata: outputs.metadata.clone(),
            rejects: outputs.rejects.clone(),
            files: plan.files.clone(),
            cached: false,
            shard,
            num_resumed_rows: 0,
            task: settings.task(),
            format,
            unpacked: settings.is_unpacked(),
            pack_size,
            algorithm: settings.algorithm(),
            seed: settings.packing.seed,
            shape: counts.samples.describe_shapes(),
            tokenizer: plan.tokenizer.name.clone(),
            engine: plan.tokenizer.engine.clone(),
            chat_template,
            date: settings.samples.chat.date.clone(),
            num_skipped_rows: counts.skipped.num_rows,
            notes,
            trainer_settings: trainer,
            totals,
        }
    }
}

/// A note for each share, and for a total, that whole rows could not come close to.
fn missed_shares(settings: &Settings, totals: &Totals) -> Vec<String> {
    let is_prompts = settings.task() == Task::Prompts;
    let (total, unit) = match is_prompts {
        true => (totals.train.num_samples, "prompts"),
        false => (totals.train.num_trained_tokens, "trained tokens"),
    };
    let missed = settings.mix.iter().zip(&totals.sources).filter_map(|(asked, source)| {
        let Amount::Share(share) = asked.amount else { return None };
        let amount = if is_prompts { source.num_samples } else { source.num_trained_tokens };
        let is_off = (amount as f64 / total as f64 - share).abs() > TOLERANCE;
        let (name, found) = (&source.name, percent(amount, total));
        is_off.then(|| {
            format!(
                "`{name}` has {found} of the {unit} and not {:.1}%, since the mix is too \
                 small for its rows",
                100.0 * share
            )
        })
    });
    let asked = settings.trained_tokens.filter(|_| !totals.sources.is_empty());
    let total_note =
        asked.filter(|&it| it.abs_diff(total) as f64 > TOLERANCE * it as f64).map(|asked| {
            format!(
                "whole rows give {} and not {}",
                counted(total, "trained token"),
                grouped(asked)
            )
        });
    missed.chain(total_note).collect()
}

/// A model that is saved as it was loaded stops only on the tokenizer's EOS, and has only the
/// tokenizer's template. If the data needs others, this adds the steps that save them. It returns a
/// note if no sample trains the EOS.
fn explain_stop(
    plan: &JobPlan,
    counts: &Counts,
    stop: Option<(String, u32)>,
    settings: &mut TrainerSettings,
) -> Option<String> {
    let eos = plan.tokenizer.eos.as_ref();
    let template = plan.chat_template_name.as_deref().filter(|_| counts.samples.num_chats > 0);
    let stop = stop.filter(|_| !counts.trains_eos || template.is_some());
    let saved = stop.or(template.and(eos).cloned());
    if let Some((token, id)) = &saved {
        settings.add_base_model_steps(&plan.tokenizer.name, template, token, *id);
    }
    let (eos_text, eos_id) = eos.filter(|_| !counts.trains_eos)?;
    let fact = format!("no sample trains the tokenizer's EOS `{}`", excerpt(eos_text));
    Some(match saved.filter(|(_, id)| id != eos_id) {
        Some((token, _)) => format!(
            "{fact}; replies end in `{}`, so the model must stop on that. If it is a base model, \
             save it with the settings below",
            excerpt(&token)
        ),
        None => format!("{fact}, so the model will not learn to stop from this data"),
    })
}
