//! Rows from JSON, Parquet, CSV and text files.
