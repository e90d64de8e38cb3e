//! Replays the seeds, and the inputs that once failed.

use std::fs;

use forebay_fuzz::TARGETS;

#[test]
fn each_seed_gets_all_the_way_through_and_no_finding_fails_again() {
    for target in TARGETS {
        for (index, seed) in (target.seeds)().iter().enumerate() {
            assert!((target.run)(seed), "seed {index} of {}", target.name);
        }
    }
    // A finding's name starts with its target's.
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/findings")).into_iter().flatten() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        println!("{name}");
        let target = TARGETS.iter().find(|target| name.starts_with(target.name)).unwrap();
        (target.run)(&fs::read(entry.path()).unwrap());
    }
}
