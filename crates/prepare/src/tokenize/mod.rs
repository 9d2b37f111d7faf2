//! Documents to Megatron's token files.
