//! Writing Parquet: each run of packs is a row group.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue};
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Location, Staged, Versioned};

use super::page::{Chunk, Page};
use super::{BLANK_SEAL, CREATED_BY, POSITIONS, RECORD_KEY, SEAL_KEY, ours, seal_place};
use crate::packed::writer::RunWriter;
use crate::packed::{Checksum, FileShape, Format, Pack, PackedRecord};

/// Bridge decodes a whole row group for each shuffled read, so groups are small...
const GROUP_TOKENS: usize = 64 << 10;
/// ...until their number would make the footer large. Then they grow instead.
const MAX_GROUPS: usize = 8192;
/// We decode only the page that holds a pack, but read the headers of the pages before it.
const PAGE_TOKENS: usize = 8 << 10;
const MAX_PAGES_PER_GROUP: usize = 32;

pub struct ParquetWriter {
    file: SerializedFileWriter<Sink>,
    target: Location,
}

#[derive(Default)]
pub struct RowGroup {
    num_rows: u64,
    /// One for each column. Bridge's format leaves the last one empty.
    chunks: [Chunk; 4],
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
    pub fn create(staged: Staged, format: Format) -> Result<Self> {
        let target = staged.target().clone();
        let schema = parse_message_type(&schema_text(format)).map_err(failure(&target))?;
        let properties = WriterProperties::builder()
            .set_created_by(CREATED_BY.into())
            .set_writer_version(WriterVersion::PARQUET_2_0)
            .set_offset_index_disabled(true);
        let sink = Sink { staged, footer: None };
        let file = SerializedFileWriter::new(sink, Arc::new(schema), Arc::new(properties.build()));
        Ok(Self { file: file.map_err(failure(&target))?, target })
    }

    pub fn finish(self, record: PackedRecord) -> Result<Staged> {
        let Self { mut file, target } = self;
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

    fn append_group(&mut self, group: RowGroup) -> Result<(), ParquetError> {
        let columns = self.file.schema_descr().columns().to_vec();
        let mut writer = self.file.next_row_group()?;
        for (column, chunk) in columns.into_iter().zip(group.chunks) {
            let Chunk { bytes: pages, num_values, num_uncompressed_bytes } = chunk;
            let compression = match column.path().parts()[0] == POSITIONS {
                true => Compression::SNAPPY,
                false => Compression::UNCOMPRESSED,
            };
            let metadata = ColumnChunkMetaData::builder(column)
                .set_encodings(vec![Encoding::RLE, Encoding::DELTA_BINARY_PACKED])
                .set_compression(compression)
                .set_num_values(num_values as i64)
                .set_total_compressed_size(pages.len() as i64)
                .set_total_uncompressed_size(num_uncompressed_bytes as i64)
                .set_data_page_offset(0);
            let closed = ColumnCloseResult {
                bytes_written: pages.len() as u64,
                rows_written: group.num_rows,
                metadata: metadata.build()?,
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            writer.append_column(&Bytes::from(pages), closed)?;
        }
        writer.close().map(drop)
    }
}

impl RunWriter for ParquetWriter {
    type Run = RowGroup;

    fn packs_per_run(shape: &FileShape) -> usize {
        shape.num_packs_for(GROUP_TOKENS).max(shape.num_packs.div_ceil(MAX_GROUPS))
    }

    fn encode(shape: &FileShape, packs: impl Iterator<Item = Result<Pack>>) -> Result<RowGroup> {
        let fewest = Self::packs_per_run(shape).div_ceil(MAX_PAGES_PER_GROUP);
        let packs_per_page = shape.num_packs_for(PAGE_TOKENS).max(fewest);
        let mut group = RowGroup::default();
        let mut pages = [Page::default(), Page::default(), Page::default(), Page::of_positions()];
        let num_columns = columns(shape.format).len();
        let mut packs = packs.peekable();
        while packs.peek().is_some() {
            for pack in packs.by_ref().take(packs_per_page) {
                add_row(&mut pages, shape.format, &pack?);
                group.num_rows += 1;
            }
            for (page, chunk) in pages.iter_mut().zip(&mut group.chunks).take(num_columns) {
                page.flush(chunk)?;
            }
        }
        Ok(group)
    }

    fn append(&mut self, group: RowGroup) -> Result<()> {
        self.append_group(group).map_err(failure(&self.target))
    }
}

/// The name of each column, and the annotation of its type.
fn columns(format: Format) -> &'static [(&'static str, &'static str)] {
    match format {
        Format::Hf => &[("input_ids", ""), ("labels", ""), ("seq_lengths", ""), (POSITIONS, "")],
        _ => &[("input_ids", ""), ("loss_mask", "(INTEGER(8,true))"), ("seq_start_id", "")],
    }
}

fn schema_text(format: Format) -> String {
    // Nothing is ever null, but these are the types that pyarrow gives lists, so files concatenate.
    let columns = columns(format).iter().map(|(name, annotation)| {
        format!(
            "optional group {name} (LIST) {{
                repeated group list {{ optional int32 element {annotation}; }}
            }}"
        )
    });
    format!("message schema {{ {} }}", columns.collect::<String>())
}

fn add_row([ids, marks, samples, positions]: &mut [Page; 4], format: Format, pack: &Pack) {
    ids.push(pack.ids().iter().copied().map(u32::cast_signed));
    if format == Format::Hf {
        marks.push(pack.labels());
        samples.push(pack.sample_lengths().map(u32::cast_signed));
        positions.push_positions(pack);
    } else {
        marks.push(pack.shifted_mask().map(i32::from));
        samples.push(pack.starts().iter().copied().map(u32::cast_signed));
    }
}

fn failure(target: &Location) -> impl Fn(ParquetError) -> Error {
    move |cause| ours(cause).unwrap_or_else(|e| Error::io("write", target, io::Error::other(e)))
}
