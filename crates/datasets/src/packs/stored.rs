//! The packs of some files, in stored order.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde_json::json;
use trainio_core::options::to_table;
use trainio_core::{Progress, Result, Sample};
use trainio_store::Prefetch;
use trainio_token_files::packed::{BatchStyle, Pack, PackCounts, PackedFile};

use super::collate::Collator;
use super::sources;
use crate::{Batch, Dataset, DocumentSpan, Identity, Provenance, SourceSummary, Traits};

/// The packs of one batch are fetched concurrently, up to this many bytes at a time.
const MAX_PREFETCH_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub(super) struct Packs {
    /// The files as the user named them.
    name: String,
    pub file: PackedFile,
    pub collator: Arc<Collator>,
    counts: Arc<OnceLock<PackCounts>>,
}

impl Packs {
    pub(super) fn new(name: String, file: PackedFile, collator: Arc<Collator>) -> Self {
        Self { name, file, collator, counts: Arc::default() }
    }

    fn pack(&self, number: u64) -> Result<Sample> {
        let mut pack = self.collator.with_targets(self.file.pack(number)?.into());
        if self.collator.options.return_sources {
            let names = self.file.sources(number, pack.ends.len())?;
            self.collator.sources.mark(&mut pack, &names);
        }
        Ok(pack)
    }

    /// One prefetch for each of the first packs, as many as fit in [`MAX_PREFETCH_BYTES`].
    fn prefetch_each(&self, numbers: &[u64]) -> Vec<Prefetch> {
        let mut num_bytes = 0;
        let start = |&number: &u64| {
            (num_bytes < MAX_PREFETCH_BYTES).then(|| {
                let started = self.file.prefetch(number);
                started.inspect(|it| num_bytes += it.num_bytes()).unwrap_or_default()
            })
        };
        numbers.iter().map_while(start).collect()
    }
}

impl Dataset for Packs {
    fn num_samples(&self) -> u64 {
        self.file.num_packs()
    }

    fn traits(&self) -> Traits {
        let recorded = self.file.record().map(|record| record.pack_size);
        Traits {
            seq_length: self.collator.pack_size.or(recorded).map(u64::from),
            is_one_epoch: true,
            is_for_evaluation: self.file.is_validation(),
            is_remote: self.file.is_remote(),
            trains_padding: self.collator.copies_nemo(),
            ..Traits::default()
        }
    }

    fn read(&self, numbers: &[u64]) -> Result<Vec<Sample>> {
        let read = |number| self.pack(number);
        if !self.file.is_remote() {
            return numbers.iter().copied().map(read).collect();
        }
        let mut packs = Vec::with_capacity(numbers.len());
        while let rest @ [_, ..] = &numbers[packs.len()..] {
            for (prefetch, &number) in self.prefetch_each(rest).iter().zip(rest) {
                self.file.wait_for(number, prefetch)?;
                packs.push(read(number)?);
            }
        }
        Ok(packs)
    }

    fn collate(&self, samples: Vec<Sample>) -> Result<Batch> {
        let marks = self
            .collator
            .options
            .return_sources
            .then(|| samples.iter().map(sources::of).collect::<Result<Vec<_>>>());
        let packs = samples.into_iter().map(Pack::try_from).collect::<Result<Vec<_>>>()?;
        self.collator.check_batch(&packs)?;
        let fields = match self.collator.style {
            BatchStyle::Hf => self.collator.hf_batch(&packs),
            BatchStyle::Nemo | BatchStyle::Bridge => self.collator.megatron_batch(&packs),
        };
        let mut fields = fields?;
        if let Some(marks) = marks {
            fields.push(("source_ids", self.collator.source_ids(&packs, &marks?, &fields)));
        }
        Ok(Batch { fields, needs_cache_off: self.collator.style == BatchStyle::Hf })
    }

    fn measure(&self, sample: Sample) -> Result<crate::Measure> {
        self.collator.measure(sample)
    }

    fn prefetch(&self, numbers: &[u64]) -> Prefetch {
        self.prefetch_each(numbers).into_iter().collect()
    }

    fn provenance(&self, number: u64) -> Result<Provenance> {
        let pack = self.file.pack(number)?;
        let mut rows = self.file.origins(number)?.into_iter().flatten();
        let spans = pack.sequences().zip(0..).map(|(span, document)| DocumentSpan {
            prefix: format!("pack {number}"),
            document,
            tokens: 0..span.len() as u64,
            ids: pack.ids()[span].to_vec(),
            row: rows.next(),
        });
        let (path, spans) = (self.name.clone(), spans.collect());
        Ok(Provenance { path, sample_in_source: number, spans, ..Provenance::default() })
    }

    /// A fine-tuning sample counts as a document, and a pack as a sample.
    fn summary(
        &self,
        numbers: Range<u64>,
        _: u64,
        progress: &dyn Progress,
    ) -> Result<Vec<SourceSummary>> {
        let counts =
            self.counts.get().map_or_else(|| self.file.counts(progress), |&known| Ok(known))?;
        let PackCounts {
            num_packs, num_samples: num_documents, num_tokens: num_stored_tokens, ..
        } = *self.counts.get_or_init(|| counts);
        let num_samples = numbers.end - numbers.start;
        let num_epochs = num_samples as f64 / num_packs.max(1) as f64;
        Ok(vec![SourceSummary {
            path: self.name.clone(),
            num_samples,
            num_tokens: (num_epochs * num_stored_tokens as f64).round() as u64,
            num_epochs,
            num_samples_per_epoch: num_packs,
            num_documents,
            num_stored_tokens,
            left_out: Vec::new(),
        }])
    }

    /// The style and padding of batches may change, since the packs and their order stay the same.
    fn identity(&self) -> Identity {
        let (num_packs, content) = (self.file.num_packs(), self.file.fingerprint());
        to_table(&json!({"kind": "packed", "num_packs": num_packs, "content": content}))
    }
}
