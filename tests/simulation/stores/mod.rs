//! Stores under faults: ring clients, one service that writes the volume, and one that follows it.

mod cache;
mod client;
mod contents;
mod files;
pub mod migration;
mod released;
pub mod schedule;
mod service;
mod values;
mod world;
