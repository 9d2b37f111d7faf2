//! Model families between Hugging Face, NeMo, Megatron-Bridge and Megatron.
