//! What the batch styles share. Boundaries come from stored offsets, and nothing is ever cut.

use std::ops::Range;

use trainio_core::{Error, Result, Sample, Task};
use trainio_store::Location;
use trainio_token_files::packed::{BatchStyle, NemoMetadata, Pack, PackedFile};

use super::BatchOptions;
use super::sources::SourceNumbers;
use crate::Field;

/// The keys of a batch with their values.
pub(super) type Fields = Vec<(&'static str, Field)>;

/// [`BatchOptions`] with every default resolved.
#[derive(Debug)]
pub(super) struct Collator {
    pub task: Task,
    pub style: BatchStyle,
    pub pack_size: Option<u32>,
    /// This is set whenever the options need it.
    pub eos_id: Option<u32>,
    /// Whether samples end in padding.
    pub is_padded: bool,
    /// The token that padded samples at packing time, which may differ from the one for batches.
    pub sample_pad_id: Option<u32>,
    width_multiple: u32,
    pub fixed: Option<FixedShape>,
    pub sources: SourceNumbers,
    pub options: BatchOptions,
}

/// The maxima over a dataset, which give all its batches one shape.
#[derive(Clone, Copy, Debug)]
pub(super) struct FixedShape {
    pub max_sequences: u32,
    /// The longest sample, or the longest padding after a pack.
    pub max_length: u32,
}

impl Collator {
    pub(super) fn new(file: &PackedFile, options: &BatchOptions) -> Result<Self> {
        let style = options.style.unwrap_or(file.layout().style());
        let task = file.layout().task();
        check_options(options, style)?;
        check_served(options, style, task)?;
        let pad_to_max_length = options.pad_to_max_length || options.pad_cu_seqlens;
        // The options are pickled with the dataset, for a process with another working folder.
        let pack_metadata_file_path =
            options.pack_metadata_file_path.as_ref().map(Location::absolute).transpose()?;
        let options =
            BatchOptions { pad_to_max_length, pack_metadata_file_path, ..options.clone() };
        let record = file.record();
        let metadata = options.pack_metadata_file_path.as_ref().map(NemoMetadata::read_all);
        let metadata = metadata.transpose()?.filter(|entries| !entries.is_empty());

        let mut pack_size = options.pack_size;
        if pack_size.is_none() && (style.is_shifted() || pad_to_max_length) {
            let agreed = metadata.as_ref().and_then(|entries| {
                let size = entries[0].pack_size;
                entries.iter().all(|entry| entry.pack_size == size).then_some(size)
            });
            let known = record.map(|record| record.pack_size).or(agreed);
            let remedy = "`pack_size`, or NeMo's metadata file as `pack_metadata_file_path`";
            pack_size = Some(known.ok_or_else(|| unknown("the pack size", remedy))?);
        }
        let width_multiple =
            options.pad_seq_length_to_mult.unwrap_or(if style.is_shifted() { 16 } else { 1 });
        let is_padded =
            options.pad_seq_to_mult.or(record.map(|record| record.pad_multiple)) > Some(1);
        let eos_id = options.eos_id.or(record.and_then(|record| record.pad_id));
        let pads = pad_to_max_length || options.ceil_to_power_2 || width_multiple > 1;
        if eos_id.is_none()
            && (style.is_shifted() || pads || (is_padded && !options.answer_only_loss))
        {
            return Err(unknown("the EOS id, which pads batches,", "`eos_id` or `tokenizer`"));
        }
        let fixed = pack_size.filter(|_| options.pad_cu_seqlens);
        let fixed = fixed
            .map(|size| FixedShape::new(file, metadata.as_deref(), style, size))
            .transpose()?;
        let sample_pad_id = record.and_then(|record| record.pad_id).or(eos_id);
        let collator = Self {
            task,
            style,
            pack_size,
            eos_id,
            is_padded,
            sample_pad_id,
            width_multiple,
            fixed,
            sources: SourceNumbers::new(file.source_names()),
            options,
        };
        if let Some(record) = record {
            collator.check_cost(record.counts.pack_costs(style)[1])?;
        }
        Ok(collator)
    }

    pub(super) fn copies_nemo(&self) -> bool {
        self.options.compat.is_some() && self.style == BatchStyle::Nemo
    }

    /// Without `answer_only_loss`, makes a target of every token that is not padding.
    pub(super) fn with_targets(&self, mut pack: Sample) -> Sample {
        if self.options.answer_only_loss || self.options.compat.is_some() {
            return pack;
        }
        for sample in Vec::from_iter(pack.sequences()) {
            let is_padding = |&at: &usize| {
                self.is_padded && Some(pack.ids[at]) == self.sample_pad_id && !pack.trained[at]
            };
            let targets = sample.start + 1..sample.end;
            let end = sample.end - targets.clone().rev().take_while(is_padding).count();
            pack.trained[targets.start..end].fill(true);
        }
        pack
    }

    pub(super) fn check_batch(&self, packs: &[Pack]) -> Result<()> {
        if packs.is_empty() {
            return Err(Error::usage("a batch needs at least one pack"));
        }
        packs.iter().try_for_each(|pack| self.check(pack))
    }

    /// The number of a sample's inputs that are not padding. No format stores it, so padding is
    /// taken to be trailing EOS tokens whose label is untrained. No target is ever lost that way.
    pub(super) fn num_real_inputs(&self, pack: &Pack, sample: Range<usize>) -> usize {
        let is_padding = |&at: &usize| {
            self.is_padded && Some(pack.ids()[at]) == self.sample_pad_id && !pack.trained()[at + 1]
        };
        let inputs = sample.start..sample.end - 1;
        inputs.len() - inputs.rev().take_while(is_padding).count()
    }

    pub(super) fn rounded(&self, width: usize) -> usize {
        match self.options.ceil_to_power_2 {
            true => width.next_power_of_two(),
            false => width.next_multiple_of(self.width_multiple as usize),
        }
    }

    pub(super) fn pad_id(&self) -> i64 {
        self.eos_id.unwrap_or(0).into()
    }

    fn check_cost(&self, cost: u32) -> Result<()> {
        let Some(size) = self.pack_size.filter(|&size| cost > size) else { return Ok(()) };
        let style = self.style;
        Err(Error::bad_input(format!(
            "a pack takes {cost} positions in the `{style}` style, but the pack size is {size}"
        ))
        .with_hint(format!("set `pack_size` to at least {cost}, or pack with `--format {style}`")))
    }

    fn check(&self, pack: &Pack) -> Result<()> {
        let cost = pack.cost(self.style);
        self.check_cost(cost)?;
        let costs = || pack.sequence_lengths().map(|length| self.style.cost(length));
        if let Some(multiple) = self.options.pad_seq_to_mult
            && let Some(cost) = costs().find(|cost| !cost.is_multiple_of(multiple))
        {
            return Err(Error::bad_input(format!(
                "a sample takes {cost} positions, which is not a multiple of {multiple}"
            ))
            .with_hint(format!("pack with `--pad-multiple {multiple} --format {}`", self.style)));
        }
        if let (Some(fixed), Some(size)) = (self.fixed, self.pack_size)
            && (pack.num_sequences() > fixed.max_sequences as usize
                || costs().chain([size - cost]).any(|length| length > fixed.max_length))
        {
            return Err(Error::bad_input("a pack does not fit the shapes in the metadata file")
                .with_hint("use the metadata file that was written with these packs"));
        }
        Ok(())
    }
}

impl FixedShape {
    fn new(
        file: &PackedFile,
        metadata: Option<&[NemoMetadata]>,
        style: BatchStyle,
        size: u32,
    ) -> Result<Self> {
        let per_sample = file.layout().task().num_sequences() as u32;
        let shape = |max_samples: u32, longest_sample: u32, emptiest_pack: u32| Self {
            max_sequences: max_samples.saturating_mul(per_sample),
            max_length: longest_sample.max(size.saturating_sub(emptiest_pack)),
        };
        let extra = u32::from(!style.is_shifted());
        let listed = metadata.into_iter().flatten().map(|entry| {
            let longest = entry.dataset_max_seqlen.saturating_add(extra);
            shape(entry.max_samples_per_bin, longest, entry.min_packed_seqlen)
        });
        let widest = listed.reduce(|a, b| Self {
            max_sequences: a.max_sequences.max(b.max_sequences),
            max_length: a.max_length.max(b.max_length),
        });
        let recorded = file.record().map(|record| record.counts).map(|counts| {
            let longest = style.cost(counts.max_sample_tokens);
            shape(counts.max_samples_per_pack, longest, counts.pack_costs(style)[0])
        });
        let remedy = "NeMo's metadata file as `pack_metadata_file_path`";
        widest.or(recorded).ok_or_else(|| unknown("the shape for `pad_cu_seqlens`", remedy))
    }
}

fn check_options(options: &BatchOptions, style: BatchStyle) -> Result<()> {
    const MAX_SIZE: u32 = 1 << 30;
    let sizes = [
        ("pack_size", options.pack_size),
        ("pad_seq_length_to_mult", options.pad_seq_length_to_mult),
        ("pad_seq_to_mult", options.pad_seq_to_mult),
    ];
    for (name, size) in sizes {
        if size.is_some_and(|size| size == 0 || size > MAX_SIZE) {
            return Err(Error::usage(format!("`{name}` must be from 1 to {MAX_SIZE}")));
        }
    }
    if style == BatchStyle::Hf && (options.compat.is_some() || !options.return_cu_seqlen) {
        return Err(Error::usage("`compat` and `return_cu_seqlen` do not apply to the `hf` style"));
    }
    Ok(())
}

/// Refuses what would train on rejected replies, or on prompts.
fn check_served(options: &BatchOptions, style: BatchStyle, task: Task) -> Result<()> {
    let refuse = |option: &str| {
        Err(Error::usage(format!("these packs are for `--task {task}`, which takes no {option}"))
            .with_hint("leave that option out, and train with the trainers in `trainio.trl`"))
    };
    match task {
        Task::Sft => Ok(()),
        Task::Prompts => {
            Err(Error::usage("the file holds prompts for RL, and no training batches")
                .with_hint("open it with `datasets.load_dataset`, or give it to verl"))
        }
        _ if style != BatchStyle::Hf => refuse(&format!("`{style}` style")),
        _ if !options.answer_only_loss => refuse("`answer_only_loss=False`"),
        _ => Ok(()),
    }
}

fn unknown(what: &str, remedy: &str) -> Error {
    Error::usage(format!("{what} is not recorded with these packs"))
        .with_hint(format!("pass {remedy}"))
}

/// 0, then the running sums of `lengths`.
pub(super) fn offsets(lengths: impl IntoIterator<Item = usize>) -> Vec<i32> {
    let sums = lengths.into_iter().scan(0, |sum, length| {
        *sum += length as i32;
        Some(*sum)
    });
    [0].into_iter().chain(sums).collect()
}

/// The largest difference between consecutive `offsets`.
pub(super) fn longest_step(offsets: &[i32]) -> i32 {
    offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
}

/// Repeats the last offset, as empty sequences, until there are at least `count`.
pub(super) fn repeat_last(offsets: &mut Vec<i32>, count: usize) {
    offsets.resize(count.max(offsets.len()), offsets[offsets.len() - 1]);
}
