//! What an execution backend computes: resources, batch size search, cache keys.
