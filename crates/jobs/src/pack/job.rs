//! `pack` as a [`Job`]: samples go to a spill, which ends as a shard or is turned into packs.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use trainio_core::options::Table;
use trainio_core::{Error, ErrorKind, Progress, Result, Unit, changes, parallel};
use trainio_rows::{Input, RawRow, RowBatch};
use trainio_samples::RowEncoder;
use trainio_store::{FileClaim, Location, Mark, Staged};
use trainio_tokenizer::{Encoder, Tokenizer, TokenizerOptions};

use super::checks::{check_lengths, check_whole};
use super::counts::{ChatFacts, Tally};
use super::filter::{Filter, Filtered};
use super::outputs::{Outputs, layout_of, wanted_layout};
use super::plan::JobPlan;
use super::settings::Settings;
use super::shard::{ShardFile, may_be_shard};
use super::write::{Held, write_packs};
use super::{PackOptions, Totals};
use crate::leaks::TestQuestions;
use crate::pool::{Lent, Pool};
use crate::run::{InputHash, Job, Parts, Run, check_output, open_and_load};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PackJob {
    pub(super) plan: JobPlan,
    pub(super) outputs: Outputs,
    pub(crate) parts: Parts,
    questions: Option<Arc<TestQuestions>>,
    #[serde(skip)]
    loaded: Arc<OnceLock<Loaded>>,
}

/// The templates and word caches that all shards in one process share.
struct Loaded {
    tokenizer: Tokenizer,
    /// The encoder of each source of a mix, or else the one of all input.
    tasks: Vec<Arc<dyn RowEncoder>>,
    encoders: Pool<Encoder>,
    chat: OnceLock<Result<ChatFacts>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum PackOutcome {
    Packs(Box<Totals>),
    Shard(Box<ShardFile>),
}

impl PackJob {
    /// Checks the options, finds and hashes the input, and loads the tokenizer.
    pub(crate) fn new(
        options: &PackOptions,
        is_on_cluster: bool,
        progress: &dyn Progress,
    ) -> Result<Self> {
        check_output(&options.output)?;
        options.running.check()?;
        let (train, shard) = (options.output.clone(), options.running.shard);
        let format = wanted_layout(options.samples.task, &options.packing)?;
        // A shard may have any name, as long as the format is known.
        let layout = match format.filter(|_| shard.is_some()) {
            Some(layout) => layout,
            None => layout_of(&train, format)?,
        };
        if shard.is_some() && !may_be_shard(&train) {
            return Err(Error::usage(format!("`{train}` has the extension of a token file"))
                .with_hint("give the shard a name that ends in .npy or .parquet"));
        }
        let settings = Settings::new(options, layout)?;
        let outputs = match shard {
            Some(_) => Outputs { train, valid: None, metadata: None, rejects: None },
            None => Outputs::new(&train, &options.other_outputs, &settings)?,
        };
        let load = || Tokenizer::load_with(&options.tokenizer, &TokenizerOptions::default());
        let (filtering, given) = (&options.filtering, &options.reading.given);
        let open = |progress: &dyn Progress| {
            let questions = TestQuestions::read(filtering, given, &options.output, progress)?;
            let input = open_input(options, &settings, progress)?;
            let tests = questions.iter().flat_map(|questions| questions.files.clone());
            outputs.check_distinct(&Vec::from_iter(input.locations().into_iter().chain(tests)))?;
            Ok((questions, input))
        };
        let is_slow = !given.is_empty() || !filtering.decontaminate.is_empty();
        let ((questions, input), tokenizer) = open_and_load(is_slow, open, load, progress)?;
        let mut plan = JobPlan::new(options, settings, &input, questions.as_ref(), &tokenizer)?;

        let is_shared = is_on_cluster || shard.is_some();
        let mut parts = if is_shared { Parts::new(input)? } else { Parts::whole_files(input)? };
        // A packed file records the hash of each input file. The shard in which it begins finds that.
        let files = parts.files_begun_by(shard);
        let num_bytes = plan.inputs[files.clone()].iter().map(|file| file.num_bytes).sum();
        progress.begin("hashing", num_bytes, Unit::Bytes);
        for file in files.clone().filter(|_| parts.input.is_repeatable()) {
            plan.inputs[file].fingerprint = Some(parts.input.fingerprint(file, progress)?);
        }
        parts.file_hashes = plan.inputs.iter().map(|file| file.fingerprint).collect();
        if shard.is_some() {
            let num_workers = parallel::num_workers(options.running.workers)?;
            plan.hashed_parts = parts.hash_all(parts.of_files(files), num_workers, progress)?;
        }
        let job = Self {
            plan,
            outputs,
            parts,
            questions: questions.map(Arc::new),
            loaded: Arc::default(),
        };
        job.load(Some(&tokenizer)).map(|()| job)
    }

    fn loaded(&self) -> Result<&Loaded> {
        self.loaded.get().ok_or_else(|| Error::usage("the job came without its tokenizer"))
    }

    /// What the report says about the chat template. It fails if there is no usable template.
    pub(super) fn chat_facts(&self) -> Result<ChatFacts> {
        let Loaded { tokenizer, tasks, chat, .. } = self.loaded()?;
        let describe = || {
            let chats = tasks[0].chat_encoder()?;
            let stop = chats.stop_token().and_then(|id| Some((tokenizer.token(id)?, id)));
            Ok(ChatFacts { info: chats.describe(), stop })
        };
        chat.get_or_init(describe).clone()
    }

    /// Where `run` publishes its shard. A cluster gives only the stem of the name.
    fn shard_file(run: &Run) -> Location {
        run.output.with_suffix(if run.is_hidden { HIDDEN_SUFFIX } else { "" })
    }

    fn finished_shard(&self, run: &Run) -> Result<Option<ShardFile>> {
        let name = Self::shard_file(run);
        if !name.try_exists()? {
            return Ok(None);
        }
        let foreign = |error: Error| match error.kind() {
            ErrorKind::Io | ErrorKind::Cancelled => error,
            _ => Error::exists(&name, "is not an intact shard of this version of trainio"),
        };
        let file = name.open()?;
        let found = ShardFile::read(&file).map_err(foreign)?;
        let changed = changes(&found.recipe, &self.recipe());
        let serves = run.is_hidden && self.can_continue(&found.recipe, &found.tally);
        let cause = if !changed.is_empty() && !serves {
            format!("was made with other settings: {}", changed.join("; "))
        } else if let Some(cause) = run.other_shard(Some(found.shard)) {
            cause
        } else if Some(found.shard) != run.shard
            || found.plan.as_ref().is_some_and(|plan| plan.inputs != self.plan.inputs)
            || found.input != run.hash_first(run.numbers.len())?
        {
            "was made from other input".to_owned()
        } else {
            run.progress.begin("checking the existing output", Some(file.num_bytes()), Unit::Bytes);
            return found
                .copy(&file, run.progress, |_| Ok(()))
                .map(|()| Some(found))
                .map_err(foreign);
        };
        Err(Error::exists(&name, cause))
    }
}

/// Finds the files of the inputs, or of each source of the mix.
fn open_input(
    options: &PackOptions,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Input> {
    let open = |paths, reading| Input::open_for(paths, reading, &options.output, progress);
    if settings.mix.is_empty() {
        return open(&options.inputs, &settings.reading);
    }
    let sources = options.mixing.sources.iter().zip(&settings.mix).enumerate();
    let inputs = sources.map(|(at, (source, own))| {
        open(&source.path, &own.reading).map_err(|error| settings.at_source(at, error))
    });
    inputs.collect::<Result<_>>().map(Input::joined)
}

/// How far the spill has come.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SpillMark {
    spill: Mark,
}

const HIDDEN_SUFFIX: &str = ".tokens";

impl Job for PackJob {
    const PROGRESS_FORMAT: &'static str = "trainio.pack-progress";
    const PROGRESS_VERSION: u32 = 1;

    type Recipe = Table;
    type Counts = Tally;
    type Encoder<'a> = Lent<'a, Encoder>;
    type Encoded = Filtered;
    type Claim = Held<FileClaim>;
    type Writer = Held<Staged>;
    type Mark = SpillMark;
    type Outcome = PackOutcome;

    fn parts(&self) -> &Parts {
        &self.parts
    }

    fn recipe(&self) -> Table {
        self.plan.recipe()
    }

    fn no_counts(&self) -> Tally {
        Tally::default()
    }

    fn can_continue(&self, recipe: &Table, tally: &Tally) -> bool {
        let (mut theirs, mut ours) = (recipe.clone(), self.recipe());
        // Up to the first bad row, the policy for them makes no difference.
        if tally.counts.skipped.num_rows == 0 {
            theirs.remove("on_bad_row");
            ours.remove("on_bad_row");
        }
        theirs == ours
    }

    fn token_files(&self, output: &Location) -> Vec<Location> {
        [output].into_iter().chain(&self.outputs.valid).cloned().collect()
    }

    fn progress_name(&self, output: &Location) -> Location {
        output.clone()
    }

    fn other_outputs(&self) -> Vec<&Location> {
        self.outputs
            .valid
            .iter()
            .chain(&self.outputs.metadata)
            .chain(&self.outputs.rejects)
            .collect()
    }

    fn load(&self, sent: Option<&Tokenizer>) -> Result<()> {
        if let Some(tokenizer) = sent.filter(|_| self.loaded.get().is_none()).cloned() {
            if tokenizer.fingerprint() != self.plan.tokenizer.fingerprint {
                let name = tokenizer.name();
                return Err(Error::bad_input(format!(
                    "`{name}` is no longer the tokenizer it was"
                )));
            }
            let (tasks, encoders) = (self.plan.settings.encoders(&tokenizer)?, Pool::default());
            let _ = self.loaded.set(Loaded { tokenizer, tasks, encoders, chat: OnceLock::new() });
        }
        Ok(())
    }

    fn encoder(&self) -> Result<Lent<'_, Encoder>> {
        self.loaded().map(|loaded| loaded.encoders.lend(|| loaded.tokenizer.encoder()))
    }

    fn encode<'a>(
        &self,
        encoder: &mut Lent<'_, Encoder>,
        batch: &'a RowBatch,
        rows: impl Iterator<Item = RawRow<'a>>,
    ) -> Result<Filtered> {
        let eos_id = self.plan.tokenizer.eos.as_ref().map(|&(_, id)| id);
        let settings = &self.plan.settings;
        let source =
            if settings.mix.is_empty() { 0 } else { self.parts.input.files()[batch.file()].source };
        let reading = settings.mix.get(source).map_or(&settings.reading, |source| &source.reading);
        let task = (&*self.loaded()?.tasks[source], reading.on_bad_row);
        let searcher = self.questions.as_deref().map(TestQuestions::searcher);
        let filtered =
            Filter::new(settings, eos_id, batch).run(task, encoder, searcher, batch, rows);
        let mut filtered = filtered.map_err(|error| settings.at_source(source, error))?;
        let Tally { counts, absent_columns, .. } = &mut filtered.tally;
        if counts.num_rows > 0 {
            let missing = counts.samples.missing_columns.iter();
            let absent = missing.filter(|(_, num_rows)| **num_rows == counts.num_rows);
            absent_columns.push((source, absent.map(|(name, _)| name.clone()).collect()));
        }
        let has_chats = filtered.tally.counts.samples.num_chats > 0;
        filtered.tally.chat = has_chats.then(|| self.chat_facts()).transpose()?;
        Ok(filtered)
    }

    fn claim(&self, run: &Run) -> Result<Self::Claim> {
        if run.shard.is_none() {
            return Held::claim(&self.outputs, run.progress);
        }
        let spill = Staged::claim(&Self::shard_file(run), run.progress)?;
        Ok(Held { packed: Vec::new(), rejects: None, spill })
    }

    fn finished(&self, run: &Run, _: &Self::Claim) -> Result<Option<PackOutcome>> {
        Ok(match run.shard {
            Some(_) => self.finished_shard(run)?.map(|it| PackOutcome::Shard(it.into())),
            None => {
                self.outputs.finished_totals(&self.plan)?.map(|it| PackOutcome::Packs(it.into()))
            }
        })
    }

    fn has_saved(
        claim: &mut Self::Claim,
        mark: &SpillMark,
        progress: &dyn Progress,
    ) -> Result<bool> {
        progress.begin("checking the saved tokens", Some(mark.spill.num_bytes), Unit::Bytes);
        claim.spill.check(mark.spill, progress)
    }

    fn begin(&self, claim: Self::Claim, resumes: bool, overwrite: bool) -> Result<Self::Writer> {
        claim.begin(resumes, overwrite)
    }

    fn append(writer: &mut Self::Writer, tally: &mut Tally, filtered: Filtered) -> Result<()> {
        *tally += filtered.tally;
        filtered.block.write(filtered.position, &mut writer.spill)
    }

    fn append_shard(
        &self,
        writer: &mut Self::Writer,
        tally: &mut Tally,
        name: &Location,
        progress: &dyn Progress,
    ) -> Result<(PackOutcome, InputHash)> {
        let file = name.with_suffix(HIDDEN_SUFFIX).open()?;
        let shard = ShardFile::read(&file)?;
        shard.copy(&file, progress, |bytes| writer.spill.append(bytes))?;
        *tally += shard.tally.clone();
        let input = shard.input;
        Ok((PackOutcome::Shard(shard.into()), input))
    }

    fn mark(writer: &Self::Writer) -> SpillMark {
        SpillMark { spill: writer.spill.mark() }
    }

    fn save(writer: &mut Self::Writer) -> Result<()> {
        writer.spill.save().map(drop)
    }

    fn discard(writer: Self::Writer) {
        writer.spill.discard();
    }

    fn check(&self, run: &Run, _: &Self::Writer, tally: &Tally) -> Result<()> {
        match run.shard {
            None => check_whole(&self.plan.settings, tally),
            // The merger counts the samples that are too long in all shards.
            Some(_) if run.is_hidden => Ok(()),
            Some(_) => check_lengths(&self.plan.settings, tally),
        }
    }

    fn finish(
        &self,
        run: &Run,
        writer: Self::Writer,
        tally: Tally,
        input: InputHash,
    ) -> Result<PackOutcome> {
        let Some(shard) = run.shard else {
            let totals = write_packs(
                &self.plan,
                &self.outputs,
                writer,
                tally,
                run.num_workers,
                run.progress,
            )?;
            return Ok(PackOutcome::Packs(totals.into()));
        };
        let (spill, plan) = (writer.spill.mark(), (!run.is_hidden).then(|| self.plan.clone()));
        let file = ShardFile { recipe: self.recipe(), shard, input, tally, spill, plan };
        file.publish(writer.spill).map(|()| PackOutcome::Shard(file.into()))
    }

    fn num_rows(outcome: &PackOutcome) -> u64 {
        let counts = match outcome {
            PackOutcome::Packs(totals) => &totals.counts,
            PackOutcome::Shard(shard) => &shard.tally.counts,
        };
        counts.num_rows + counts.skipped.num_rows
    }
}
