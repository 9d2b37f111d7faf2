//! Token files to samples.
