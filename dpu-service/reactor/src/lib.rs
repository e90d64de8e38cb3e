//! Pinned single-threaded executors for the data path, on a real or a virtual clock.
