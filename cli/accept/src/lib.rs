//! The acceptance test of `forebay accept`: three workloads at once on scratch volumes, reads that the service must
//! refuse, the gates that judge the figures, and the report as JSON and HTML.
//!
//! [`Test`] holds the order of the steps. Each step blocks its caller.

#![forbid(unsafe_code)]

mod attach;
mod error;
mod folder;
mod gates;
mod isolation;
mod latency;
mod mix;
mod page;
mod report;
mod steps;
mod topology;
mod units;
mod workload;

pub use error::Error;
pub use gates::{Gate, Thresholds};
pub use report::{Report, Verdict};
pub use steps::Test;
pub use workload::{IoPattern, Kind, Plan};
