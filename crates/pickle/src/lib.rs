//! Python pickles read as data, and written.
