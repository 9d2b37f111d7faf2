//! Sample lengths to packs.
