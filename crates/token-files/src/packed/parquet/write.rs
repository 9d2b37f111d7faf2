//! Writing Parquet: each run of packs is a row group.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue};
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder, WriterVersion};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Location, Staged, Versioned};

use super::page::{Chunk, Page};
use super::{BLANK_CHECKSUM, CHECKSUM_KEY, CREATED_BY, POSITIONS, RECORD_KEY, checksum_range};
use crate::packed::layout::Columns;
use crate::packed::runs::RunWriter;
use crate::packed::{Checksum, FileShape, OriginTable, Pack, PackedRecord};

/// Row groups are small, because Bridge decodes a whole one for each shuffled read.
const GROUP_TOKENS: usize = 64 << 10;
/// Row groups grow once there would be more than this, so that the footer stays small.
const MAX_GROUPS: usize = 8192;
/// The reader decodes only the page that holds a pack, but reads the page headers before it.
const PAGE_TOKENS: usize = 8 << 10;
pub(super) const MAX_PAGES_PER_GROUP: usize = 32;

pub(crate) struct ParquetWriter {
    pub(super) file: SerializedFileWriter<Sink>,
    pub(super) target: Location,
}

pub(crate) struct RowGroup {
    num_rows: u64,
    /// One for each column.
    chunks: Vec<Chunk>,
}

/// The output file. Its footer is buffered until the footer's checksum is filled in.
pub(super) struct Sink {
    staged: Staged,
    footer: Option<Vec<u8>>,
}

impl Sink {
    pub(super) fn new(staged: Staged) -> Self {
        Self { staged, footer: None }
    }
}

/// The footer must follow the row groups and the origins at once, so no index is written.
pub(super) fn properties() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_created_by(CREATED_BY.into()).set_offset_index_disabled(true)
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
    pub(crate) fn create(staged: Staged, columns: &Columns) -> Result<Self> {
        let target = staged.target().clone();
        let schema = parse_message_type(&schema_text(columns)).map_err(write_error(&target))?;
        let properties = properties().set_writer_version(WriterVersion::PARQUET_2_0);
        let sink = Sink::new(staged);
        let file = SerializedFileWriter::new(sink, Arc::new(schema), Arc::new(properties.build()));
        Ok(Self { file: file.map_err(write_error(&target))?, target })
    }

    pub(crate) fn finish(
        self,
        record: PackedRecord,
        origins: Option<OriginTable>,
    ) -> Result<Staged> {
        let Self { mut file, target } = self;
        file.flush().map_err(|cause| Error::io("write", &target, cause))?;
        let checksum = Checksum::of_written(&file.inner().staged);
        let origins = origins.map(|it| it.write(&mut file.inner_mut().staged)).transpose()?;
        file.inner_mut().footer = Some(Vec::new());
        let text = PackedRecord { checksum, origins, ..record }.to_json()?;
        file.append_key_value_metadata(KeyValue::new(RECORD_KEY.into(), text));
        file.append_key_value_metadata(KeyValue::new(
            CHECKSUM_KEY.into(),
            BLANK_CHECKSUM.to_owned(),
        ));

        let Sink { mut staged, footer } = file.into_inner().map_err(write_error(&target))?;
        let mut footer = footer.unwrap_or_default();
        let footer_checksum = Fingerprint::of(&footer).to_string();
        let range = checksum_range(&footer).expect("the footer holds the key that was just added");
        footer[range].copy_from_slice(footer_checksum.as_bytes());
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
        let columns = shape.layout.definition().columns.as_ref().expect("the layout is Parquet");
        let page = |&(name, _): &(&str, _)| match name {
            POSITIONS => Page::of_positions(),
            _ => Page::default(),
        };
        let mut pages: Vec<_> = columns.written.iter().map(page).collect();
        let chunks = pages.iter().map(|_| Chunk::default()).collect();
        let mut group = RowGroup { num_rows: 0, chunks };
        let mut packs = packs.peekable();
        while packs.peek().is_some() {
            for pack in packs.by_ref().take(packs_per_page) {
                (columns.write)(&mut pages, &pack?);
                group.num_rows += 1;
            }
            for (page, chunk) in pages.iter_mut().zip(&mut group.chunks) {
                page.flush(chunk)?;
            }
        }
        Ok(group)
    }

    fn append(&mut self, group: RowGroup) -> Result<()> {
        self.append_group(group).map_err(write_error(&self.target))
    }
}

fn schema_text(columns: &Columns) -> String {
    // Nothing is ever null, but these are the types that pyarrow gives lists, so files concatenate.
    let columns = columns.written.iter().map(|(name, annotation)| {
        format!(
            "optional group {name} (LIST) {{
                repeated group list {{ optional int32 element {annotation}; }}
            }}"
        )
    });
    format!("message schema {{ {} }}", columns.collect::<String>())
}

pub(super) fn write_error(target: &Location) -> impl Fn(ParquetError) -> Error {
    move |cause| {
        trainio_parquet::own_error(cause)
            .unwrap_or_else(|e| Error::io("write", target, io::Error::other(e)))
    }
}
