//! Counters and histograms. Each reactor writes its own, so that counting needs no atomic addition.

pub(crate) mod latency;
pub(crate) mod meter;
pub(crate) mod stats;
