//! A peer that is our host and our target at once dies, or is cut off, with I/O in flight both ways.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use forebay_block::{Device, IoError, buffers_in_use};
use forebay_rdma_sys::{Census, census};

use crate::fabric::rounds;
use crate::node::*;

const WORKERS: u64 = 4;
/// Set in the peer's process, to its keep-alive time in seconds.
const PEER: &str = "FOREBAY_TEST_PEER";

/// Runs I/O until it fails. Each worker reports its first success, and then its error.
fn start_load(node: &Node, device: &Arc<dyn Device>) -> mpsc::Receiver<Result<(), IoError>> {
    let (sender, reports) = mpsc::channel();
    for worker in 0..WORKERS {
        let device = device.clone();
        let sender = sender.clone();
        drop(node.threads.handles()[0].call(move |reactor| async move {
            for turn in 0u64.. {
                let result = round_trip(&reactor, &device, worker, turn as u8).await;
                if (turn == 0 || result.is_err()) && (sender.send(result).is_err() || result.is_err()) {
                    return;
                }
            }
        }));
    }
    reports
}

struct Peer(Child);

impl Peer {
    fn start(keep_alive: Duration) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--nocapture", "dying_peers"]).env(PEER, keep_alive.as_secs().to_string());
        // Soft-RoCE takes minutes to clean up after a process that is killed with a window open.
        command.env("FOREBAY_RDMA_WINDOWS", "off");
        let mut peer = Self(command.stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(peer.0.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("busy")), "the peer did not start");
        peer
    }

    fn run(keep_alive: Duration) {
        let node = Node::start(FAR);
        let reports = start_load(&node, &node.connect(address(NEAR, 4420), keep_alive));
        let _ = reports.recv();
        println!("busy");
        std::thread::sleep(3 * PATIENCE);
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn dying_peers_and_dead_links_give_errors_and_leak_nothing() {
    let Some(_alone) = alone() else { return };
    if let Ok(seconds) = std::env::var(PEER) {
        return Peer::run(Duration::from_secs(seconds.parse().unwrap()));
    }
    let node = Node::start(NEAR);
    let mut descriptors_before = None;
    for round in 0..=rounds() {
        let cuts_link = matches!(round % 50, 2 | 3);
        let windows = ["on", "off"][round as usize % 2];
        // Only silence shows a dead link, and a kill must be noticed without it.
        let keep_alive = if cuts_link { Duration::from_secs(1) } else { 4 * PATIENCE };
        use_windows(Some(windows));
        let peer = Peer::start(keep_alive);
        let reports = start_load(&node, &node.connect(address(FAR, 4420), keep_alive));
        let first = reports.recv_timeout(PATIENCE).unwrap();
        assert!(first.is_ok() || cuts_link, "round {round}: {first:?}");
        // Unless the link is cut, this kills the peer.
        let cut_off = cuts_link.then_some(peer).map(|peer| (peer, fabric().cut_both_interfaces()));
        let rest = std::iter::from_fn(|| reports.recv_timeout(PATIENCE).ok());
        let errors: Vec<_> = [first].into_iter().chain(rest).filter_map(Result::err).collect();
        assert_eq!(errors, [IoError::Unreachable; WORKERS as usize], "round {round}");
        settles(|| node.target.report().connections, 0);
        drop(cut_off);
        let listener = Census { endpoints: 1, ..Census::default() };
        settles(|| (census(), buffers_in_use()), (listener, 0));
        // The first round opens the devices, which stay open.
        let most = *descriptors_before.get_or_insert_with(descriptors);
        settles(|| descriptors().saturating_sub(most), 0);
        println!("round {round} left nothing behind");
    }
}
