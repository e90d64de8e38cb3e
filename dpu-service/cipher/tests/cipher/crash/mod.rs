//! The crash simulator: the real volume code on a disk that drops, reorders, tears and fails writes.
//!
//! `FOREBAY_CRASH_SEEDS=0..100000` makes a long run, and `FOREBAY_CRASH_SEEDS=17..18` replays a failure.

mod commands;
mod sabotage;
mod schedule;

use sabotage::Barrier;

#[test]
fn volumes_survive_crashes() {
    for seed in forebay_doubles::seeds::chosen_by("FOREBAY_CRASH_SEEDS").unwrap_or(0..1500) {
        let outcome = std::panic::catch_unwind(|| schedule::run(seed, None));
        let violation = outcome.unwrap_or(Some("a panic".into()));
        assert_eq!(violation, None, "replay with FOREBAY_CRASH_SEEDS={seed}..{}", seed + 1);
    }
}

#[test]
fn the_simulator_notices_each_missing_barrier() {
    use Barrier::*;
    for barrier in [
        SlotBeforeData,
        DataBeforeSlotReuse,
        MarkersBeforeMap,
        MapBeforeData,
        FlushAtOpen,
        NoticingLostWrites,
        OneHeaderAtATime,
        OneSectorAtATime,
        DataBeforeProgress,
    ] {
        let caught = (0..3000).find_map(|seed| Some((seed, schedule::run(seed, Some(barrier))?)));
        let (seed, violation) = caught.unwrap_or_else(|| panic!("{barrier:?} was not missed"));
        println!("without {barrier:?}, seed {seed}: {violation}");
    }
}
