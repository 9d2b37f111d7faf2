//! Packed fine-tuning files.
