//! Writing prompts: the rows that the samples carry, and their ids.

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, ListArray, RecordBatch};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, LogicalType, Type as PhysicalType};
use parquet::errors::ParquetError;
use parquet::file::properties::EnabledStatistics;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use serde_json::Value;
use trainio_core::display::grouped;
use trainio_core::{Error, PROMPT, PROMPT_IDS, Progress, Result};
use trainio_store::{Location, Staged};

use super::inferred::{Inferred, fields_of, members_of, type_of};
use super::write::{ParquetWriter, Sink, properties, write_error};
use crate::packed::runs::RunWriter;
use crate::packed::{FileShape, Pack};

/// Each column needs a writer, so rows whose keys all differ would use up the memory.
const MAX_COLUMNS: usize = 1000;
/// A row group ends at this size, and rows are converted to Arrow in runs of so many.
const GROUP_BYTES: usize = 32 << 20;
const ROWS_PER_RUN: usize = 64;

pub(crate) struct PromptWriter {
    file: ArrowWriter<Sink>,
    columns: Vec<(String, Inferred)>,
    schema: SchemaRef,
    target: Location,
}

impl PromptWriter {
    /// Reads all `packs` once, to find the columns and their types.
    pub(crate) fn create(
        staged: Staged,
        packs: impl Iterator<Item = Result<Pack>>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut columns = Vec::new();
        for pack in packs {
            for (name, value) in row_of(&pack?)?.as_object().into_iter().flatten() {
                // A chat template sees every key of a message, and prints arguments in order.
                type_of(&mut columns, name).add(value, name == PROMPT);
                if columns.len() > MAX_COLUMNS {
                    return Err(Error::bad_input(format!(
                        "the rows have more than {} different columns",
                        grouped(MAX_COLUMNS as u64)
                    ))
                    .with_hint("move the keys that vary into one object, such as `extra_info`"));
                }
            }
            progress.advance(0)?;
        }
        let ids = Field::new_list(PROMPT_IDS, Field::new_list_field(DataType::Int32, true), true);
        let fields = fields_of(&columns).iter().cloned().chain([ids.into()]).collect::<Vec<_>>();
        let (schema, target) = (Arc::new(Schema::new(fields)), staged.target().clone());
        let properties = properties()
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::None);
        let open = || {
            let stored = ArrowSchemaConverter::new().convert(&schema)?.root_schema_ptr();
            let mut is_json = columns.iter().flat_map(|(_, kind)| kind.json_leaves());
            let options = ArrowWriterOptions::new()
                .with_properties(properties.build())
                .with_parquet_schema(SchemaDescriptor::new(mark_json(&stored, &mut is_json)?));
            ArrowWriter::try_new_with_options(Sink::new(staged), schema.clone(), options)
        };
        Ok(Self { file: open().map_err(write_error(&target))?, columns, schema, target })
    }

    pub(crate) fn json_columns(&self) -> Vec<String> {
        let found = self.columns.iter().filter(|(_, kind)| kind.json_leaves().contains(&true));
        found.map(|(name, _)| name.clone()).collect()
    }

    /// The file with all rows written, which only lacks its footer.
    pub(crate) fn into_written(self) -> Result<ParquetWriter> {
        let (file, _) = self.file.into_serialized_writer().map_err(write_error(&self.target))?;
        Ok(ParquetWriter { file, target: self.target })
    }

    fn append_rows(&mut self, rows: &[(Value, Pack)]) -> Result<(), ParquetError> {
        let mut arrays = members_of(&self.columns, &Vec::from_iter(rows.iter().map(|it| &it.0)))?;
        let ids = rows.iter().map(|(_, it)| Some(it.ids().iter().map(|id| Some(id.cast_signed()))));
        arrays.push(Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(ids)) as ArrayRef);
        self.file.write(&RecordBatch::try_new(self.schema.clone(), arrays)?)?;
        if self.file.in_progress_size() >= GROUP_BYTES { self.file.flush() } else { Ok(()) }
    }
}

impl RunWriter for PromptWriter {
    type Run = Vec<(Value, Pack)>;

    fn packs_per_run(_: &FileShape) -> usize {
        ROWS_PER_RUN
    }

    fn encode(_: &FileShape, packs: impl Iterator<Item = Result<Pack>>) -> Result<Self::Run> {
        packs.map(|pack| pack.and_then(|pack| Ok((row_of(&pack)?, pack)))).collect()
    }

    fn append(&mut self, rows: Self::Run) -> Result<()> {
        self.append_rows(&rows).map_err(write_error(&self.target))
    }
}

/// `kind` with Parquet's own JSON annotation on the leaves for which `is_json` gives true. Readers
/// that pass over Arrow's schema go by that.
fn mark_json(
    kind: &TypePtr,
    is_json: &mut dyn Iterator<Item = bool>,
) -> Result<TypePtr, ParquetError> {
    let mut kind = Type::clone(kind);
    if let Type::GroupType { fields, .. } = &mut kind {
        for field in fields {
            *field = mark_json(field, is_json)?;
        }
    } else if is_json.next() == Some(true) {
        kind = Type::primitive_type_builder(kind.name(), PhysicalType::BYTE_ARRAY)
            .with_logical_type(Some(LogicalType::Json))
            .build()?;
    }
    Ok(kind.into())
}

fn row_of(pack: &Pack) -> Result<Value> {
    trainio_json::parse(pack.row().ok_or_else(|| Error::usage("a prompt came without its row"))?)
}
