//! Chat templates rendered as transformers renders them, with assistant masks.
