//! On a NIC, making a memory window is a slow firmware command.

use crate::fabric;
use crate::node::*;

#[test]
fn a_queue_makes_only_as_many_windows_as_it_has_had_commands_at_once() {
    let Some(_alone) = alone() else { return };
    use_windows(None);
    let (_target, host) = (Node::start(FAR), Node::start(NEAR));
    let device = host.connect(address(FAR, 4420), PATIENCE);
    host.threads.block_on(move |reactor| async move {
        for stamp in 0..50 {
            round_trip(&reactor, &device, 1, stamp).await.unwrap();
        }
        match fabric::windows(std::process::id().into()) {
            Some(windows) => {
                assert!((2..=4).contains(&windows), "{windows} for an admin queue and an I/O queue")
            }
            None => fabric::skip("counting memory windows on soft-RoCE, which does not show them"),
        }
    });
}
