//! Fuzz targets for what the service parses. Each runs the real code in a simulation, and panics at a fault.

mod authentication;
mod commands;
mod documents;
mod headers;
mod initiator;
mod line;
mod node;
mod relay;
mod rings;
mod script;
mod store;
mod target;

pub struct Target {
    pub name: &'static str,
    /// Says whether the input got all the way through, as each seed does.
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 8] = [
    Target { name: "target", run: target::run, seeds: target::seeds },
    Target { name: "initiator", run: initiator::run, seeds: initiator::seeds },
    Target { name: "commands", run: commands::run, seeds: commands::seeds },
    Target { name: "rings", run: rings::run, seeds: rings::seeds },
    Target { name: "authentication", run: authentication::run, seeds: authentication::seeds },
    Target { name: "headers", run: headers::run, seeds: headers::seeds },
    Target { name: "store", run: store::run, seeds: store::seeds },
    Target { name: "documents", run: documents::run, seeds: documents::seeds },
];
