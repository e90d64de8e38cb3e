//! libFuzzer over the target that `FOREBAY_FUZZ` names. It first writes the seeds into `corpus`.

#![no_main]

use std::sync::LazyLock;

use forebay_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FOREBAY_FUZZ").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FOREBAY_FUZZ names a target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        for (index, seed) in (TARGET.seeds)().iter().enumerate() {
            std::fs::write(format!("corpus/seed-{index}"), seed).expect("there is a folder named corpus");
        }
    },
    |input: &[u8]| {
        (TARGET.run)(input);
    }
);
