//! Fine-tuning rows to packed files.
