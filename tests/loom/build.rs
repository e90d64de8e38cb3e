//! Copies the service's files for the models to include, with their atomics and locks exchanged for ours.
//! Lines keep their numbers.

use std::path::Path;
use std::{env, fs};

const FILES: [&str; 9] = [
    "cipher/src/gcm/cache.rs",
    "qos/src/budget.rs",
    "qos/src/limits.rs",
    "qos/src/meter.rs",
    "qos/src/share.rs",
    "qos/src/terms.rs",
    "qos/src/backlog.rs",
    "reactor/src/handle.rs",
    "rings/src/shared_memory.rs",
];
const EXCHANGES: [(&str, &str); 5] = [
    ("std::sync::atomic", "crate::atomic"),
    // A static outlives an execution, so it cannot be loom's.
    (": AtomicU64 = AtomicU64::", ": std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::"),
    ("parking_lot::", "crate::lock::"),
    ("crossbeam::utils::Backoff", "crate::lock::Backoff"),
    ("//!", "//"),
];

fn main() {
    for file in FILES {
        let source = Path::new("../../dpu-service").join(file);
        println!("cargo::rerun-if-changed={}", source.display());
        let text = fs::read_to_string(&source).unwrap();
        let text = text.split("#[cfg(test)]").next().unwrap().to_owned();
        let text = EXCHANGES.iter().fold(text, |text, (from, to)| text.replace(from, to));
        fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join(source.file_name().unwrap()), text).unwrap();
    }
}
