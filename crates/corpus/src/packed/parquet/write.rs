//! Writing Parquet: row groups are encoded by the workers, then appended in order.
//!
//! Delta encoding stores an id in about as many bits as the vocabulary needs, and runs of -100,
//! 0 or 1 in almost none. That leaves little for a compressor, at several times the cost.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::writer::{ColumnCloseResult, ColumnWriterImpl};
use parquet::data_type::Int32Type;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::ColumnDescPtr;
use trainio_core::parallel::for_each_ordered;
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Location, Staged, Versioned};

use super::{BLANK_SEAL, CREATED_BY, RECORD_KEY, SEAL_KEY, ours, seal_place};
use crate::packed::{Checksum, Format, Pack, PackedRecord};

/// Bridge decodes a whole row group for each shuffled read, so groups are small...
const GROUP_TOKENS: usize = 64 << 10;
/// ...until their number would make the footer large. Then they grow instead.
const MAX_GROUPS: u64 = 8192;
/// We decode only the page that holds a pack, but read the headers of the pages before it.
const PAGE_TOKENS: usize = 8 << 10;
const MAX_PAGES_PER_GROUP: usize = 32;
/// The tokens gathered for each worker before encoding starts, and for all of them at most.
const TOKENS_PER_WORKER: usize = 512 << 10;
const MAX_WAITING_TOKENS: usize = 4 << 20;

pub struct ParquetWriter {
    file: SerializedFileWriter<Sink>,
    target: Location,
    format: Format,
    num_workers: usize,
    min_packs_per_group: usize,
    open_group: Group,
    waiting: Vec<Group>,
}

#[derive(Default)]
struct Group {
    packs: Vec<Pack>,
    num_tokens: usize,
}

/// The file, whose footer is held back until it is sealed.
struct Sink {
    staged: Staged,
    footer: Option<Vec<u8>>,
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.footer {
            Some(footer) => footer.write(bytes),
            None => self.staged.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ParquetWriter {
    pub fn create(
        staged: Staged,
        format: Format,
        num_packs: u64,
        num_workers: usize,
    ) -> Result<Self> {
        let target = staged.target().clone();
        let schema = parse_message_type(&schema_text(format)).map_err(failure(&target))?;
        let sink = Sink { staged, footer: None };
        let file = SerializedFileWriter::new(sink, Arc::new(schema), properties(1));
        Ok(Self {
            file: file.map_err(failure(&target))?,
            target,
            format,
            num_workers: num_workers.max(1),
            min_packs_per_group: num_packs.div_ceil(MAX_GROUPS) as usize,
            open_group: Group::default(),
            waiting: Vec::new(),
        })
    }

    pub fn push(&mut self, pack: Pack) -> Result<()> {
        let group = &mut self.open_group;
        group.num_tokens += pack.ids().len();
        group.packs.push(pack);
        if group.num_tokens < GROUP_TOKENS || group.packs.len() < self.min_packs_per_group {
            return Ok(());
        }
        self.waiting.push(mem::take(group));
        let num_waiting: usize = self.waiting.iter().map(|group| group.num_tokens).sum();
        if num_waiting >= MAX_WAITING_TOKENS.min(self.num_workers * TOKENS_PER_WORKER) {
            self.write_waiting()?;
        }
        Ok(())
    }

    pub fn finish(mut self, record: PackedRecord) -> Result<Staged> {
        if !self.open_group.packs.is_empty() {
            self.waiting.push(mem::take(&mut self.open_group));
        }
        self.write_waiting()?;
        let Self { mut file, target, .. } = self;
        file.flush().map_err(|cause| Error::io("write", &target, cause))?;
        let checksum = Checksum::of_written(&file.inner().staged);
        file.inner_mut().footer = Some(Vec::new());
        let text = PackedRecord { checksum, ..record }.to_json()?;
        file.append_key_value_metadata(KeyValue::new(RECORD_KEY.into(), text));
        file.append_key_value_metadata(KeyValue::new(SEAL_KEY.into(), BLANK_SEAL.to_owned()));

        let Sink { mut staged, footer } = file.into_inner().map_err(failure(&target))?;
        let mut footer = footer.unwrap_or_default();
        let seal = Fingerprint::of(&footer).to_string();
        let place = seal_place(&footer).expect("the footer holds the key that was just added");
        footer[place].copy_from_slice(seal.as_bytes());
        staged.append(&footer)?;
        Ok(staged)
    }

    fn write_waiting(&mut self) -> Result<()> {
        let Self { file, target, format, num_workers, waiting, .. } = self;
        let columns = file.schema_descr().columns().to_vec();
        let encode = |buffers: &mut Buffers, group: Group| {
            let chunks = columns.iter().enumerate().map(|(number, column)| {
                buffers.encode(&group, column, |pack, values| fill(*format, number, pack, values))
            });
            chunks.collect::<Result<Vec<_>, _>>().map_err(failure(target))
        };
        let mut append = |chunks: Vec<(Bytes, ColumnCloseResult)>| {
            let mut group = file.next_row_group()?;
            for (bytes, closed) in chunks {
                group.append_column(&bytes, closed)?;
            }
            group.close().map(drop)
        };
        let num_workers = waiting.len().min(*num_workers);
        let groups = waiting.drain(..).map(Ok);
        for_each_ordered(num_workers, groups, Buffers::default, encode, |chunks| {
            append(chunks).map_err(failure(target))
        })
    }
}

fn schema_text(format: Format) -> String {
    let columns = match format {
        Format::Hf => [("input_ids", ""), ("labels", ""), ("seq_lengths", "")],
        _ => [("input_ids", ""), ("loss_mask", "(INTEGER(8,true))"), ("seq_start_id", "")],
    };
    // Nothing is ever null, but these are the types that pyarrow gives lists, so files concatenate.
    let columns = columns.map(|(name, annotation)| {
        format!(
            "optional group {name} (LIST) {{
                repeated group list {{ optional int32 element {annotation}; }}
            }}"
        )
    });
    format!("message schema {{ {} }}", columns.concat())
}

/// Appends what column `number` holds for `pack`.
fn fill(format: Format, number: usize, pack: &Pack, values: &mut Vec<i32>) {
    match (number, format) {
        (0, _) => values.extend_from_slice(bytemuck::cast_slice(pack.ids())),
        (1, Format::Hf) => values.extend(pack.labels()),
        (1, _) => values.extend(pack.shifted_mask().map(i32::from)),
        (_, Format::Hf) => values.extend(pack.sample_lengths().map(u32::cast_signed)),
        (_, _) => values.extend_from_slice(bytemuck::cast_slice(pack.starts())),
    }
}

fn properties(packs_per_page: usize) -> Arc<WriterProperties> {
    let builder = WriterProperties::builder()
        .set_created_by(CREATED_BY.into())
        .set_writer_version(WriterVersion::PARQUET_2_0)
        .set_dictionary_enabled(false)
        .set_encoding(Encoding::DELTA_BINARY_PACKED)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_write_batch_size(1 << 20)
        .set_data_page_row_count_limit(packs_per_page);
    Arc::new(builder.build())
}

/// One list's values and Parquet's levels for them.
#[derive(Default)]
struct Buffers {
    values: Vec<i32>,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
}

impl Buffers {
    fn encode(
        &mut self,
        group: &Group,
        column: &ColumnDescPtr,
        fill: impl Fn(&Pack, &mut Vec<i32>),
    ) -> Result<(Bytes, ColumnCloseResult), ParquetError> {
        let num_pages = (group.num_tokens / PAGE_TOKENS).clamp(1, MAX_PAGES_PER_GROUP);
        let properties = properties(group.packs.len().div_ceil(num_pages));
        let mut chunk = TrackedWrite::new(Vec::new());
        let pages = Box::new(SerializedPageWriter::new(&mut chunk));
        let mut writer = ColumnWriterImpl::<Int32Type>::new(column.clone(), properties, pages);
        for pack in &group.packs {
            self.values.clear();
            fill(pack, &mut self.values);
            let length = self.values.len();
            if self.definitions.len() < length {
                self.definitions.resize(length, column.max_def_level());
                self.repetitions.resize(length, 1);
                self.repetitions[0] = 0;
            }
            let levels = (&self.definitions[..length], &self.repetitions[..length]);
            writer.write_batch(&self.values, Some(levels.0), Some(levels.1))?;
        }
        let closed = writer.close()?;
        Ok((chunk.into_inner()?.into(), closed))
    }
}

fn failure(target: &Location) -> impl Fn(ParquetError) -> Error {
    move |cause| ours(cause).unwrap_or_else(|e| Error::io("write", target, io::Error::other(e)))
}
