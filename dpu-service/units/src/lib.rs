//! Sizes, rates, times and core lists as people write them, for documents and command-line flags.
//!
//! It lies below both the document and the scheduler, so that the scheduler's own types can be fields of the
//! document. It does no I/O.

#![forbid(unsafe_code)]

mod amount;
mod text;

pub use amount::{Amount, Number, OutOfRange, Unit, nanos};
pub use text::{
    UnitError, format_bandwidth, format_duration, format_size, parse_bandwidth, parse_cores, parse_count,
    parse_duration, parse_size,
};
