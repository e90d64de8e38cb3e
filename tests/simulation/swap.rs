//! Storage that trades places: an array that gives its NSIDs to other namespaces, and disks whose names change
//! across a restart. The oracle fails any read or write that reaches the wrong place.

use crate::faults::{trouble, work_for};
use crate::plan::BackEnd;
use crate::testbed::Testbed;

pub const REFUSED: &str = "other data that was found at an opening";

pub fn swap_storage(testbed: &Testbed) -> String {
    let world = &testbed.world;
    let restarts = world.random.one_in(2);
    trouble(testbed, BackEnd::Remote);
    if restarts {
        trouble(testbed, BackEnd::Disk);
        testbed.restart(|| set_swapped(testbed, &[BackEnd::Remote, BackEnd::Disk]));
    } else {
        set_swapped(testbed, &[BackEnd::Remote]);
    }
    world.trace.log(format!("storage has traded places; the service restarts: {restarts}"));
    work_for(testbed, 8);
    set_swapped(testbed, &[]);
    "storage is back in its places".into()
}

fn set_swapped(testbed: &Testbed, back_ends: &'static [BackEnd]) {
    let world = &testbed.world;
    world.storage.crash_node(&testbed.simulation);
    world.storage.swapped.set(back_ends);
    world.storage.start_node(&testbed.simulation, &world.net, &world.random);
}
