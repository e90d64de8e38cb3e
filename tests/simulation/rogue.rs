//! The scenarios of a tenant that misbehaves while the others work, with no other fault.
//!
//! Virtual time charges nothing for the CPU, so what the others' time shows is waiting: for memory, for a
//! lock or for a place.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use forebay_nvme::Status;
use forebay_nvme::fabrics::{ANY_CONTROLLER, DISCOVERY_NQN};
use forebay_reactor::Op;
use forebay_volume::Holdings;
use futures_util::future::join_all;

use crate::abuse::Rogue;
use crate::load::LANES;
use crate::plan::{ROGUE, ROGUE_VOLUME, ms};
use crate::random::Random;
use crate::session::Door;
use crate::testbed::Testbed;

pub const EFFECTS: [&str; 8] = [
    "rings that were found mangled",
    "a scribbled command that got a status",
    "rings that went with commands in flight",
    "reads that waited for their host",
    "a stranger that was pushed out",
    "a write that was cut off",
    "a request for more than there is to give",
    "a write that was longer than its data",
];
pub const HOARD_REFUSED: &str = "a tenant that was refused one more connection";

/// It goes on until it is told to stop.
type Misdeed = fn(Rc<Rogue>) -> Op<'static, ()>;

/// How long the honest tenants' lanes take, in sum, to connect anew and run the commands that `seed` gives.
fn time_the_others(testbed: &Testbed, seed: u64) -> Duration {
    let total = Rc::new(Cell::new(Duration::ZERO));
    let start = testbed.world.reactor.now();
    for (tenant, client) in testbed.clients.iter().enumerate() {
        client.host.disconnect();
        for lane in 0..LANES {
            let total = total.clone();
            let reactor = testbed.world.reactor.clone();
            client.start(lane, async move |client| {
                client.run_random(lane, &Random::new(seed ^ (tenant * LANES + lane) as u64), 6).await;
                total.update(|total| total + (reactor.now() - start));
            });
        }
    }
    testbed.wait_for_commands();
    total.get()
}

/// Times the others alone, and then beside each misdeed in turn.
fn compare(testbed: &Testbed, abuse: &[(&str, Misdeed)]) {
    let world = &testbed.world;
    let seed = testbed.world.random.seed();
    // The first writes to a GCM volume set it up.
    time_the_others(testbed, seed);
    let alone = (0..2).map(|_| time_the_others(testbed, seed)).sum::<Duration>() / 2;
    for (name, misdeed) in abuse {
        world.trace.log(format!("the rogue {name}"));
        // The others' places are free for the rogue to take.
        testbed.clients.iter().for_each(|client| client.host.disconnect());
        let rogue = Rogue::new(world, &testbed.service());
        let running = misdeed(rogue.clone());
        let is_over = Rc::new(Cell::new(false));
        let ended = is_over.clone();
        world.reactor.spawn(async move {
            running.await;
            ended.set(true);
        });
        testbed.wait_until("the rogue is at work", || rogue.is_at_work());
        // The disks' slow operations spoil a run now and then. What a rogue costs shows in every one.
        let is_unharmed = (0..4).any(|_| {
            let beside = time_the_others(testbed, seed);
            world.trace.log(format!("the others took {beside:?}, and {alone:?} alone"));
            assert!(beside < alone * 5, "the others stalled while the rogue {name}");
            beside < alone * 3 / 2
        });
        assert!(is_unharmed, "the others were slower while the rogue {name}");

        testbed.service().reopen(ROGUE_VOLUME, None);
        testbed.wait_until("a change of the rogue's volume is through", || testbed.service().is_settled());
        rogue.stop();
        testbed.wait_until("the rogue has stopped", || is_over.get());
        testbed.simulation.block_on(&world.reactor, async move { rogue.read_volume().await });
    }
    testbed.calm();
    assert_eq!(testbed.service().tenants[ROGUE].ledger().held(), Holdings::default());
}

pub fn misbehave(testbed: &Testbed) {
    compare(
        testbed,
        &[
            ("scribbles over its rings", |rogue| Op::new(async move { rogue.scribble().await })),
            ("stops reading its socket", |rogue| Op::new(async move { rogue.go_deaf().await })),
            ("floods the port", |rogue| Op::new(async move { rogue.flood().await })),
            ("dies mid-command", |rogue| Op::new(async move { rogue.keep_dying().await })),
            ("gives wrong lengths", |rogue| Op::new(async move { rogue.misstate_lengths().await })),
        ],
    );
}

pub fn hoard(testbed: &Testbed) {
    compare(testbed, &[("hoards connections", |rogue| Op::new(take_all_connections(rogue)))]);
}

/// Its host is listed, and no cap is set. Takes I/O queues, and then controllers for discovery.
async fn take_all_connections(rogue: Rc<Rogue>) {
    let door = rogue.door();
    let mut held = Vec::new();
    let mut refusal = None;
    while refusal.is_none() {
        let attempts = match door.controller(128).await {
            Ok((admin, cntlid, count)) => {
                held.push(admin);
                join_all((1..=count).map(|qid| door.queue(qid, cntlid))).await
            }
            Err(status) => vec![Err(status)],
        };
        refusal = attempts.iter().find_map(|attempt| attempt.as_ref().err().copied());
        held.extend(attempts.into_iter().flatten().map(|(session, _)| session));
    }
    let discovery = Door { nqn: DISCOVERY_NQN, ..door };
    // More than the target keeps. It refuses none, but closes the oldest.
    for _ in 0..600 {
        held.push(discovery.queue(0, ANY_CONTROLLER).await.unwrap().0);
    }
    door.world.trace.log(format!("the rogue holds {} connections", held.len()));
    door.world.trace.saw_if(refusal == Some(Status::CONNECT_BUSY) && held.len() > 1000, HOARD_REFUSED);
    while rogue.goes_on() {
        door.world.reactor.sleep(ms(5)).await;
    }
}
