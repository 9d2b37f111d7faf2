//! `tokenize` as a [`Job`]: documents go straight into the output files, one set for each key.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::{Error, Progress, Result};
use trainio_rows::{Input, RawRow, ReadOptions, RowBatch, SkippedRows};
use trainio_store::{Location, Staged};
use trainio_token_files::indexed::{
    StagedTokenFile, TokenFile, TokenRecord, TokenType, TokenWriter, TokenizerRecord,
};
use trainio_token_files::packed::InputNames;
use trainio_tokenizer::{Tokenizer, TokenizerOptions};

use super::encode::{Encoded, RowEncoder};
use super::existing::finished_result;
use super::output::{Extras, Output, OutputClaim, OutputMark};
use super::record::{JobRecord, Recipe, SentenceRules, Tally, check_not_empty};
use super::row_log::{self, LedgerRecord};
use super::sentences::{SPLITTER, language_code};
use super::vocabulary::TextEncoder;
use super::{TokenizeOptions, Vocabulary};
use crate::account::{input_names, is_up_to_date};
use crate::leaks::TestQuestions;
use crate::pool::Pool;
use crate::run::{InputHash, Job, Parts, Run, check_output, open_and_load};
use crate::tokenizer_name::findable_anywhere;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TokenizeJob {
    /// What to tell the user about the options.
    pub(super) notes: Vec<String>,
    pub(crate) parts: Parts,
    /// The names of the sources and files, if the job keeps a ledger.
    names: Option<InputNames>,
    questions: Option<Arc<TestQuestions>>,
    pub(super) rejects: Option<Location>,
    pub(super) recipe: Recipe,
    pub(super) tokenizer: TokenizerRecord,
    /// Where a worker loads the tokenizer from, if its files do not come with the job. Unlike the
    /// record, this keeps the credentials of a URL.
    source: (String, TokenizerOptions),
    #[serde(skip)]
    vocabulary: OnceLock<Vocabulary>,
    /// Their word caches stay warm from one shard to the next.
    #[serde(skip)]
    encoders: Pool<TextEncoder>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeyCounts {
    /// One for each key.
    tallies: Vec<Tally>,
    skipped: SkippedRows,
}

impl TokenizeJob {
    /// Checks the options, finds the input and loads the tokenizer.
    pub(crate) fn new(all: &TokenizeOptions, progress: &dyn Progress) -> Result<Self> {
        let (options, output) = (&all.documents, &all.output);
        check_output(output)?;
        all.running.check()?;
        options.check()?;
        if output.to_string().ends_with('/') {
            return Err(Error::usage(format!(
                "`{output}` names a folder, and the output is a prefix"
            ))
            .with_hint(format!("add a name, as in `{output}corpus`")));
        }
        let lang = options.split_sentences.then(|| language_code(&options.lang)).transpose()?;
        let reading =
            ReadOptions { only_keys: Some(options.json_keys.clone()), ..all.reading.clone() };
        let load = || Vocabulary::load(&all.tokenizer, &all.tokenizer_options);
        let open = |progress: &dyn Progress| {
            let questions = TestQuestions::read(&all.filtering, &reading.given, output, progress)?;
            let parts = Parts::new(Input::open_for(&all.inputs, &reading, output, progress)?)?;
            let mut read = parts.input.locations();
            read.extend(questions.iter().flat_map(|questions| questions.files.clone()));
            check_rejects(all.rejects.as_ref(), &read).map(|()| (questions, parts))
        };
        let is_slow = !reading.given.is_empty() || !all.filtering.decontaminate.is_empty();
        let ((questions, parts), vocabulary) = open_and_load(is_slow, open, load, progress)?;
        let has_ledger = all.filtering.dedup || questions.is_some() || all.rejects.is_some();
        let names = has_ledger.then(|| input_names(&parts.input, &all.inputs)).transpose()?;

        let eod_id = options.append_eod.then(|| vocabulary.eod_id(options.eod_token.as_deref()));
        let (eod_id, vocab_size) = (eod_id.transpose()?, vocabulary.size());
        let dtype = options.dtype.unwrap_or(TokenType::for_vocab_size(vocab_size.into()));
        let max_id = vocab_size.saturating_sub(1);
        if max_id > dtype.max_id() {
            let message =
                format!("the tokenizer has ids up to {max_id}, which do not fit in `{dtype}`");
            return Err(Error::usage(message).with_hint("leave out `--dtype`"));
        }
        let (before, after) = vocabulary.wrapping();
        let wrapping = options.add_special_tokens.then(|| [before.to_vec(), after.to_vec()]);
        let mut notes = Vec::new();
        if options.add_special_tokens && before.is_empty() && after.is_empty() {
            notes.push("no special tokens were added: this tokenizer's files name none".into());
        } else if options.add_special_tokens && eod_id.is_some() && after.last() == eod_id.as_ref()
        {
            notes.push(
                "each document ends in two EODs: the tokenizer's own, and `--append-eod`'s".into(),
            );
        }
        let recipe = Recipe {
            tokenizer: vocabulary.fingerprint(),
            json_keys: options.json_keys.clone(),
            eod_id,
            special_tokens: wrapping.unwrap_or_default(),
            sentences: lang
                .map(|lang| SentenceRules { splitter: SPLITTER.into(), lang: lang.into() }),
            dtype,
            on_bad_row: reading.on_bad_row,
            text_rows: reading.text_rows,
            encoding: reading.encoding_name()?.map(str::to_owned),
            sheet: reading.sheet.clone(),
            dedup: all.filtering.dedup,
            decontaminate: questions.as_ref().map(TestQuestions::fingerprint),
        };
        let merge_file =
            all.tokenizer_options.merge_file.as_ref().map(Location::absolute).transpose()?;
        let loading = TokenizerOptions { merge_file, ..all.tokenizer_options.clone() };
        let tokenizer = TokenizerRecord {
            name: findable_anywhere(&all.tokenizer)?,
            fingerprint: recipe.tokenizer,
            vocab_size,
            eod_id,
            load_options: json!(Some(&loading).filter(|it| **it != TokenizerOptions::default())),
        };
        let name = if all.tokenizer.contains("://") { &all.tokenizer } else { &tokenizer.name };
        let (source, vocabulary) = ((name.clone(), loading), vocabulary.into());
        let (questions, rejects, encoders) =
            (questions.map(Arc::new), all.rejects.clone(), Pool::default());
        Ok(Self {
            notes,
            parts,
            names,
            questions,
            rejects,
            recipe,
            tokenizer,
            source,
            vocabulary,
            encoders,
        })
    }

    /// The prefix of each key's files, given the job's own.
    pub(super) fn prefixes(&self, output: &Location) -> Vec<Location> {
        let level = if self.recipe.sentences.is_some() { "sentence" } else { "document" };
        let keys = self.recipe.json_keys.iter();
        keys.map(|key| output.with_suffix(&format!("_{key}_{level}"))).collect()
    }

    pub(super) fn vocabulary(&self) -> Result<&Vocabulary> {
        self.vocabulary.get().ok_or_else(|| Error::usage("the job's tokenizer is not loaded"))
    }
}

/// Refuses a list of rejects that would take the place of an input or of a token file.
pub(super) fn check_rejects(rejects: Option<&Location>, inputs: &[Location]) -> Result<()> {
    let Some(rejects) = rejects else { return Ok(()) };
    let name = rejects.file_name();
    if [".bin", ".idx", ".trainio.json", row_log::SUFFIX].iter().any(|it| name.ends_with(it)) {
        return Err(Error::usage(format!("`{rejects}` has the name of a token file"))
            .with_hint("give the list of rejects a name that ends in .jsonl"));
    } else if inputs.iter().any(|input| input.is_same_file(rejects)) {
        return Err(Error::usage(format!("`{rejects}` is both an input and an output"))
            .with_hint("write the list of rejects outside the input's folder"));
    }
    Ok(())
}

impl Job for TokenizeJob {
    const PROGRESS_FORMAT: &'static str = "trainio.tokenize-progress";
    const PROGRESS_VERSION: u32 = 1;

    type Recipe = Recipe;
    type Counts = KeyCounts;
    type Encoder<'a> = RowEncoder<'a>;
    type Encoded = Encoded;
    type Claim = OutputClaim;
    type Writer = Output;
    type Mark = OutputMark;
    type Outcome = Vec<TokenRecord>;

    fn parts(&self) -> &Parts {
        &self.parts
    }

    fn recipe(&self) -> Recipe {
        self.recipe.clone()
    }

    fn no_counts(&self) -> KeyCounts {
        let tallies = vec![Tally::default(); self.recipe.json_keys.len()];
        KeyCounts { tallies, skipped: SkippedRows::default() }
    }

    fn can_continue(&self, recipe: &Recipe, counts: &KeyCounts) -> bool {
        recipe.leads_to_same(&self.recipe, &counts.skipped)
            && counts.tallies.len() == recipe.json_keys.len()
    }

    fn token_files(&self, output: &Location) -> Vec<Location> {
        self.prefixes(output).iter().map(|prefix| prefix.with_suffix(".bin")).collect()
    }

    fn progress_name(&self, output: &Location) -> Location {
        self.prefixes(output).remove(0)
    }

    fn other_outputs(&self) -> Vec<&Location> {
        self.rejects.iter().collect()
    }

    fn load(&self, sent: Option<&Tokenizer>) -> Result<()> {
        if self.vocabulary.get().is_none() {
            let vocabulary = match sent {
                Some(sent) => Vocabulary::Tokenizer(sent.clone()),
                None => Vocabulary::load(&self.source.0, &self.source.1)?,
            };
            let _ = self.vocabulary.set(vocabulary.checked(&self.tokenizer)?);
        }
        Ok(())
    }

    fn encoder(&self) -> Result<RowEncoder<'_>> {
        let vocabulary = self.vocabulary()?;
        let searcher = self.questions.as_deref().map(TestQuestions::searcher);
        Ok(RowEncoder::new(&self.recipe, self.encoders.lend(|| vocabulary.encoder()), searcher))
    }

    fn encode<'a>(
        &self,
        encoder: &mut RowEncoder<'_>,
        batch: &'a RowBatch,
        rows: impl Iterator<Item = RawRow<'a>>,
    ) -> Result<Encoded> {
        encoder.encode_rows(rows, self.names.is_some().then_some(batch))
    }

    fn claim(&self, run: &Run) -> Result<OutputClaim> {
        let (has_ledger, is_shard) = (self.names.is_some(), run.shard.is_some());
        let extras = Extras { has_ledger, is_shard, rejects: self.rejects.as_ref() };
        OutputClaim::new(self.prefixes(&run.output), extras, run.progress)
    }

    fn finished(&self, run: &Run, claims: &Self::Claim) -> Result<Option<Self::Outcome>> {
        let mut input = None;
        let mut difference = |record: &TokenRecord| {
            let Some(job) = JobRecord::of(record) else {
                return Ok(Some("is from another kind of job".to_owned()));
            };
            let serves = run.is_hidden && job.options.leads_to_same(&self.recipe, &job.skipped);
            if let Some(changed) = job.options.difference(&self.recipe).filter(|_| !serves) {
                return Ok(Some(format!("was made with other settings: {changed}")));
            } else if let Some(cause) = run.other_shard(job.shard) {
                return Ok(Some(cause));
            } else if !self.parts.input.is_repeatable() {
                return Ok(Some("cannot be compared with the content of a pipe".to_owned()));
            } else if input.is_none() {
                input = Some(run.hash_first(run.numbers.len())?);
            }
            let is_same = job.input == input && job.shard == run.shard;
            Ok((!is_same).then(|| "was made from other input".to_owned()))
        };
        let records =
            (self.prefixes(&run.output).into_iter().zip(&claims.files)).map(|(prefix, claim)| {
                finished_result(&prefix, claim.has_leftovers(), run.progress, &mut difference)
            });
        let records: Option<Vec<_>> = records.collect::<Result<Vec<_>>>()?.into_iter().collect();
        let job = records.as_ref().and_then(|records| JobRecord::of(&records[0]));
        let is_whole = match run.shard {
            None => {
                is_up_to_date(self.rejects.as_ref(), job.and_then(|it| it.rejects), run.progress)?
            }
            Some(_) if self.names.is_none() => true,
            Some(_) => {
                let ledger = self.progress_name(&run.output).with_suffix(row_log::SUFFIX);
                let recorded = job.and_then(|job| job.ledger).map(|ledger| ledger.mark);
                is_up_to_date(Some(&ledger), recorded, run.progress)?
            }
        };
        Ok(records.filter(|_| is_whole))
    }

    fn has_saved(
        claim: &mut OutputClaim,
        mark: &OutputMark,
        progress: &dyn Progress,
    ) -> Result<bool> {
        claim.has_saved(mark, progress)
    }

    fn begin(&self, claim: OutputClaim, resumes: bool, overwrite: bool) -> Result<Output> {
        claim.begin(self.recipe.dtype, resumes, overwrite)
    }

    fn append(output: &mut Output, counts: &mut KeyCounts, encoded: Encoded) -> Result<()> {
        let logged = output.log.as_mut().zip(encoded.rows);
        let keep = logged.map(|(log, (rows, position))| log.append(&rows, position)).transpose()?;
        for (key, (documents, tally)) in encoded.outputs.iter().enumerate() {
            match keep.as_ref().filter(|keep| keep.contains(&false)) {
                Some(keep) => output.files[key].append(&documents.selected(keep))?,
                None => output.files[key].append(documents)?,
            }
            counts.tallies[key].add(*tally);
        }
        counts.skipped.merge(encoded.skipped);
        Ok(())
    }

    fn append_shard(
        &self,
        output: &mut Output,
        counts: &mut KeyCounts,
        name: &Location,
        progress: &dyn Progress,
    ) -> Result<(Self::Outcome, InputHash)> {
        let (mut records, mut input, mut keep) = (Vec::new(), InputHash::EMPTY, None);
        for (key, prefix) in self.prefixes(name).iter().enumerate() {
            let file = TokenFile::open(prefix)?;
            let job = file.record().and_then(JobRecord::of);
            let job = job.ok_or_else(|| Error::bad_input("its sidecar is missing").at(prefix))?;
            if let Some(log) = output.log.as_mut().filter(|_| key == 0) {
                keep = Some(log.append_shard(prefix, job.ledger.as_ref(), progress)?);
            }
            match &keep {
                Some(keep) => output.files[key].append_selected(&file, keep, progress)?,
                None => output.files[key].append_file(&file, progress)?,
            }
            // The shard stays until the job ends, and would double what it takes of the page cache.
            if prefix.is_local() {
                file.names().bin.open()?.release_memory();
            }
            counts.tallies[key].add(job.tally);
            // Every key has the same rows.
            if key == 0 {
                counts.skipped.merge(job.skipped);
                input = job.input.unwrap_or(input);
            }
            records.extend(file.record().cloned());
        }
        Ok((records, input))
    }

    fn mark(output: &Output) -> OutputMark {
        output.mark()
    }

    fn save(output: &mut Output) -> Result<()> {
        output.save()
    }

    fn discard(output: Output) {
        output.discard();
    }

    fn check(&self, run: &Run, output: &Output, counts: &KeyCounts) -> Result<()> {
        match run.shard {
            Some(_) => Ok(()),
            None => check_not_empty(output.files[0].counts(), &counts.skipped, &self.recipe),
        }
    }

    fn finish(
        &self,
        run: &Run,
        Output { files: writers, mut log, mut rejects }: Output,
        counts: KeyCounts,
        input: InputHash,
    ) -> Result<Self::Outcome> {
        let logged = log.as_mut().zip(self.names.as_ref());
        let audit = logged.map(|(log, names)| log.audit(names, rejects.as_mut(), run.progress));
        let mut findings = audit.transpose()?;
        // A shard does not know how many lines come before its own.
        findings
            .iter_mut()
            .filter(|_| run.shard.is_some())
            .for_each(|it| it.first_contaminated = None);
        let ledger = log.as_ref().filter(|_| run.shard.is_some()).map(|log| LedgerRecord {
            mark: log.ledger.mark(),
            names: self.names.clone().filter(|_| !run.is_hidden).unwrap_or_default(),
        });
        let finish = |(writer, (key, &tally)): (TokenWriter, (&String, _))| {
            let job = JobRecord {
                key: key.clone(),
                options: self.recipe(),
                input: self.parts.input.is_repeatable().then_some(input),
                shard: run.shard,
                tally,
                skipped: counts.skipped.clone(),
                findings: findings.clone(),
                rejects: rejects.as_ref().map(Staged::mark),
                ledger: ledger.clone(),
            };
            writer.finish(Some(self.tokenizer.clone()), json!(job), run.progress)
        };
        let keys = self.recipe.json_keys.iter().zip(&counts.tallies);
        let staged = writers.into_iter().zip(keys).map(finish).collect::<Result<_>>()?;
        let shard_ledger = log.take_if(|_| run.shard.is_some()).map(|log| log.ledger);
        let records = StagedTokenFile::publish_together(staged, shard_ledger.or(rejects))?;
        log.into_iter().for_each(|log| log.ledger.discard());
        Ok(records)
    }

    fn num_rows(records: &Self::Outcome) -> u64 {
        JobRecord::of(&records[0]).map_or(0, |job| job.num_rows(records[0].counts))
    }
}
