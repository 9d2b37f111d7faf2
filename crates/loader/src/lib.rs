//! Token files to training batches.
