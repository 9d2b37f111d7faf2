//! Results that are built once, under a lock, and kept by key.
