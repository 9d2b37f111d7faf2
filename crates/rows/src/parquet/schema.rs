//! Chooses the Arrow types that columns are decoded to.
//!
//! The writer's own Arrow schema is ignored, so large, view and dictionary types all arrive as one
//! plain form. Strings are decoded as bytes and checked row by row, since the parquet crate would
//! fail a whole page for one bad string. Text, JSON and raw bytes each get a different Arrow binary
//! type, so that they can be told apart.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Schema};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{ConvertedType, Type as PhysicalType};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ParquetMetaDataReader, ParquetStatisticsPolicy};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use trainio_parquet::check_depth;

use crate::columnar::{PARQUET_JSON, PARQUET_TEXT};

/// The metadata in `footer`, set up to decode to those types.
pub(super) fn read_metadata(footer: &[u8]) -> Result<ArrowReaderMetadata> {
    check_depth(footer).map_err(ParquetError::General)?;
    let mut leaves = Vec::new();
    let written = ParquetMetaDataReader::decode_schema(footer)?;
    let root = without_string_types(&written.root_schema_ptr(), &mut leaves)?;
    let options = ArrowReaderOptions::new()
        .with_skip_arrow_metadata(true)
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_parquet_schema(Arc::new(SchemaDescriptor::new(root)));
    let metadata = Arc::new(ParquetMetaDataReader::decode_metadata_with_options(
        footer,
        Some(options.metadata_options()),
    )?);
    let plain = ArrowReaderMetadata::try_new(Arc::clone(&metadata), options.clone())?;
    let mut leaves = leaves.into_iter();
    let fields: Vec<_> =
        plain.schema().fields().iter().map(|it| retyped(it, &mut leaves)).collect();
    ArrowReaderMetadata::try_new(metadata, options.with_schema(Arc::new(Schema::new(fields))))
}

/// `node` with its strings declared as bytes. `leaves` gets the type for each column of bytes.
fn without_string_types(node: &TypePtr, leaves: &mut Vec<DataType>) -> Result<TypePtr> {
    let info = node.get_basic_info();
    if node.is_group() {
        let fields = node.get_fields().iter().map(|it| without_string_types(it, leaves));
        let fields = fields.collect::<Result<_>>()?;
        return Ok(Arc::new(Type::GroupType { basic_info: info.clone(), fields }));
    }
    let is_untyped = info.logical_type_ref() == Some(&parquet::basic::LogicalType::Unknown);
    leaves.push(match info.converted_type() {
        _ if node.get_physical_type() != PhysicalType::BYTE_ARRAY || is_untyped => {
            return Ok(Arc::clone(node));
        }
        ConvertedType::DECIMAL => return Ok(Arc::clone(node)),
        ConvertedType::UTF8 | ConvertedType::ENUM => PARQUET_TEXT,
        ConvertedType::JSON => PARQUET_JSON,
        _ => DataType::Binary,
    });
    let bytes = Type::primitive_type_builder(info.name(), PhysicalType::BYTE_ARRAY);
    Ok(Arc::new(bytes.with_repetition(info.repetition()).build()?))
}

fn retyped(field: &FieldRef, leaves: &mut impl Iterator<Item = DataType>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Binary => leaves.next().unwrap_or(DataType::Binary),
        DataType::List(item) => DataType::List(retyped(item, leaves)),
        DataType::Map(entry, is_sorted) => DataType::Map(retyped(entry, leaves), *is_sorted),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| retyped(field, leaves)).collect())
        }
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}
