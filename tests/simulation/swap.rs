//! Storage that trades places: an array that gives its NSIDs to other namespaces, and disks whose names change
//! across a restart. The oracle fails any read or write that reaches the wrong place.

use crate::faults::{trouble, work_for};
use crate::plan::BackEnd;
use crate::stage::Stage;

pub const REFUSED: &str = "other data that was found at an opening";

pub fn swap_storage(stage: &Stage) -> String {
    let world = &stage.world;
    let restarts = world.dice.one_in(2);
    trouble(stage, BackEnd::Remote);
    // Even without a restart, a change that is under way may open a disk by its name.
    trouble(stage, BackEnd::Disk);
    if restarts {
        stage.restart(|| set_swapped(stage, true));
    } else {
        set_swapped(stage, true);
    }
    world.diary.log(format!("storage has traded places; the service restarts: {restarts}"));
    work_for(stage, 8);
    set_swapped(stage, false);
    "storage is back in its places".into()
}

fn set_swapped(stage: &Stage, is_swapped: bool) {
    let world = &stage.world;
    world.storage.crash_node(&stage.simulation);
    world.storage.is_swapped.set(is_swapped);
    world.storage.start_node(&stage.simulation, &world.net, &world.dice);
}
