//! The last step: choose packs from the samples' lengths, write them, and publish.

use serde_json::json;
use trainio_core::display::{counted, excerpt, grouped};
use trainio_core::{Error, Progress, Result, Unit};
use trainio_corpus::packed::{FileShape, NemoMetadata, Pack, PackedRecord, PackedWriter};
use trainio_packing::plan_packs_cancellable;
use trainio_store::{Fingerprint, Source, Staged, publish_together};
use trainio_tokenizer::Tokenizer;

use super::spill::{self, Spill};
use super::{Claim, FileTotals, Overflow, Plan, Shard, Totals};

/// Joins `shards`, given in input order with the tokens that each wrote, into the packed files.
pub fn merge(
    plan: &Plan,
    tokenizer: &Tokenizer,
    shards: Vec<(Shard, Source)>,
    claim: Claim,
    num_workers: usize,
    progress: &dyn Progress,
) -> Result<Totals> {
    let (whole, sources) = join(shards)?;
    check_samples(plan, &whole)?;
    let special = tokenizer.special_tokens();
    let pad_id = [&special.eos, &special.pad, &special.sep]
        .into_iter()
        .flatten()
        .next()
        .map(|token| token.id);
    let files =
        FileWriter { plan, spill: Spill::new(sources.iter()), pad_id, num_workers, progress };

    let (train_writer, train) = files.write(claim.train, &whole, false)?;
    let (valid_writer, valid) =
        claim.valid.map(|staged| files.write(staged, &whole, true)).transpose()?.unzip();
    let totals = Totals { train, valid, counts: whole.counts };

    let record = |is_valid| PackedRecord {
        pad_multiple: plan.settings.pad_multiple,
        pad_id,
        tokenizer_name: plan.tokenizer_name.clone(),
        tokenizer_fingerprint: plan.tokenizer_fingerprint,
        vocab_size: tokenizer.vocab_size(),
        job: plan.job(is_valid).unwrap_or(Fingerprint(0)),
        options: plan.recorded_options().into(),
        inputs: plan.recorded_inputs(),
        report: json!(totals.without_paths()),
        is_validation: totals.valid.is_some().then_some(is_valid),
        ..PackedRecord::default()
    };
    let valid_files = valid_writer.map_or(Ok(Vec::new()), |writer| writer.finish(record(true)))?;
    let train_files = train_writer.finish(record(false))?;
    publish_together([valid_files, train_files], plan.stage_metadata(&totals)?)?;
    Ok(totals)
}

fn join(shards: Vec<(Shard, Source)>) -> Result<(Shard, Vec<Source>)> {
    let mut whole = Shard::default();
    let mut sources = Vec::new();
    for (shard, source) in shards {
        let num_tokens: u64 = shard.lengths.iter().map(|&length| u64::from(length)).sum();
        if num_tokens != spill::num_tokens(&source) {
            let location = source.location();
            return Err(Error::bad_input(format!(
                "`{location}` lacks the {num_tokens} tokens of its shard"
            )));
        }
        whole.append(shard);
        sources.push(source);
    }
    Ok((whole, sources))
}

fn check_samples(plan: &Plan, whole: &Shard) -> Result<()> {
    let (settings, counts) = (&plan.settings, &whole.counts);
    let mut missing = counts.samples.missing_columns.iter();
    if let Some((name, _)) = missing.find(|(_, num_rows)| **num_rows == counts.num_rows) {
        let name = excerpt(name);
        return Err(Error::bad_input(format!(
            "no row has the column `{name}` that --columns names"
        )));
    }
    if settings.overflow == Overflow::Error && counts.num_too_long > 0 {
        let limit = if settings.max_length.is_some() {
            "--max-length and --pack-size"
        } else {
            "--pack-size"
        };
        return Err(Error::bad_input(format!(
            "{} of {} {} longer than {} tokens; the longest has {} ({})",
            grouped(counts.num_too_long),
            counted(counts.num_rows + counts.num_extra_samples, "sample"),
            if counts.num_too_long == 1 { "is" } else { "are" },
            grouped(settings.longest_sample().into()),
            grouped(counts.longest_sample),
            whole.longest_place.as_deref().unwrap_or("place unknown"),
        ))
        .with_hint(format!("raise {limit}, or choose --overflow truncate, drop or split")));
    }
    if whole.lengths.is_empty() {
        let mut causes = counts.notes();
        if counts.num_too_long > 0 {
            causes.insert(0, format!("{} too long", counted(counts.num_too_long, "sample")));
        }
        let causes =
            if causes.is_empty() { "the input has no rows".to_owned() } else { causes.join("; ") };
        return Err(Error::bad_input(format!("there is no sample to pack: {causes}")));
    }
    if let Some(fraction) = settings.valid_fraction {
        for (is_valid, side) in [(false, "training"), (true, "validation")] {
            if !whole.is_valid.contains(&is_valid) {
                let samples = counted(whole.lengths.len() as u64, "sample");
                return Err(Error::bad_input(format!(
                    "of {samples}, no sample falls in the {side} file at the fraction {fraction}"
                ))
                .with_hint(
                    "change --valid-fraction, or give more data; rows with the same first prompt \
                     stay on one side, unless --valid-key names another column to split by",
                ));
            }
        }
    }
    Ok(())
}

struct FileWriter<'a> {
    plan: &'a Plan,
    spill: Spill<'a>,
    pad_id: Option<u32>,
    num_workers: usize,
    progress: &'a dyn Progress,
}

impl FileWriter<'_> {
    /// Writes the packs of one side of the split. The file still lacks its record.
    fn write(
        &self,
        staged: Staged,
        whole: &Shard,
        is_valid: bool,
    ) -> Result<(PackedWriter, FileTotals)> {
        let settings = &self.plan.settings;
        let (starts, lengths) = side_of_split(whole, is_valid);
        self.progress.begin("planning packs", None, Unit::Items);
        let costs: Vec<u32> = lengths.iter().map(|&length| settings.cost(length)).collect();
        let packs = plan_packs_cancellable(
            &costs,
            settings.pack_size,
            settings.algorithm,
            settings.seed,
            self.progress,
        )?;
        drop(costs);

        let num_packs = packs.num_packs() as u64;
        self.progress.begin("writing packs", Some(num_packs), Unit::Items);
        let (format, pack_size) = (settings.format, settings.pack_size);
        let shape = FileShape { format, pack_size, num_packs: packs.num_packs() };
        let writer =
            PackedWriter::write(staged, shape, self.num_workers, self.progress, |number| {
                let samples = packs.pack(number).iter().map(|&sample| sample as usize);
                self.gather(samples.map(|sample| (starts[sample], lengths[sample])))
            })?;

        let written = writer.counts();
        let num_tokens = lengths.iter().map(|&length| u64::from(length)).sum();
        let num_padding_tokens = written.num_tokens - num_tokens;
        let num_filled = written.total_cost(settings.format) - num_padding_tokens;
        let totals = FileTotals {
            num_samples: written.num_samples,
            num_packs,
            lower_bound: packs.lower_bound,
            num_tokens,
            num_trained_tokens: written.num_trained_tokens,
            num_padding_tokens,
            fill: num_filled as f64 / (num_packs as f64 * f64::from(settings.pack_size)),
            nemo_metadata: NemoMetadata::new(written, settings.pack_size),
        };
        Ok((writer, totals))
    }

    /// The pack of these samples, each given by its start in the spill and its length.
    fn gather(&self, samples: impl Iterator<Item = (u64, u32)> + Clone) -> Result<Pack> {
        let padded = |(_, length)| self.plan.settings.padded_length(length);
        let padded_lengths: Vec<u32> = samples.clone().map(padded).collect();
        // Padding is neither trained nor attended to by the sample, so any id serves.
        let padding = spill::word(self.pad_id.unwrap_or(0), false);
        let mut words = vec![padding; padded_lengths.iter().map(|&length| length as usize).sum()];
        let mut place = 0;
        for ((start, length), &padded_length) in samples.zip(&padded_lengths) {
            self.spill.read(start, &mut words[place..][..length as usize])?;
            place += padded_length as usize;
        }
        let (ids, trained) = spill::split(words);
        Pack::new(ids, trained, &padded_lengths)
    }
}

/// Where each sample of one side starts in the spill, and its length.
fn side_of_split(whole: &Shard, is_valid: bool) -> (Vec<u64>, Vec<u32>) {
    let count = whole.is_valid.iter().filter(|&&side| side == is_valid).count();
    let (mut starts, mut lengths) = (Vec::with_capacity(count), Vec::with_capacity(count));
    let mut start = 0;
    for (&length, &side) in whole.lengths.iter().zip(&whole.is_valid) {
        if side == is_valid {
            starts.push(start);
            lengths.push(length);
        }
        start += u64::from(length);
    }
    (starts, lengths)
}
