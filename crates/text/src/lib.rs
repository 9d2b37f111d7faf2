//! Fine-tuning rows to token ids and trained spans.
