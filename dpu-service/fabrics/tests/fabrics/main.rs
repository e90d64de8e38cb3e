//! The real target and initiator, on a simulated network and clock unless a test says otherwise.

mod admin;
mod claims;
mod connections;
mod data;
mod discovery;
mod failover;
mod fencing;
mod gated;
mod limits;
mod live_changes;
mod multipath;
mod other_targets;
mod quotas;
mod raw;
mod read_back;
mod reservations;
mod restarts;
mod security;
mod strays;
mod takeover;
mod world;
mod writers;
