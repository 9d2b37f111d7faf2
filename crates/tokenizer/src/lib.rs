//! Text to the token ids of tokenizers 0.23, fast.
