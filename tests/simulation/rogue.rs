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

use crate::dice::Dice;
use crate::load::LANES;
use crate::misdeeds::Rogue;
use crate::plan::{ROGUE, ROGUE_VOLUME, ms};
use crate::session::Door;
use crate::stage::Stage;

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
fn time_the_others(stage: &Stage, seed: u64) -> Duration {
    let total = Rc::new(Cell::new(Duration::ZERO));
    let start = stage.world.reactor.now();
    for (tenant, client) in stage.clients.iter().enumerate() {
        client.host.disconnect();
        for lane in 0..LANES {
            let total = total.clone();
            let reactor = stage.world.reactor.clone();
            client.start(lane, async move |client| {
                client.run_random(lane, &Dice::new(seed ^ (tenant * LANES + lane) as u64), 6).await;
                total.update(|total| total + (reactor.now() - start));
            });
        }
    }
    stage.wait_for_commands();
    total.get()
}

/// Times the others alone, and then beside each misdeed in turn.
fn compare(stage: &Stage, misdeeds: &[(&str, Misdeed)]) {
    let world = &stage.world;
    let seed = stage.world.dice.seed();
    // The first writes to a GCM volume set it up.
    time_the_others(stage, seed);
    let alone = (0..2).map(|_| time_the_others(stage, seed)).sum::<Duration>() / 2;
    for (name, misdeed) in misdeeds {
        world.diary.log(format!("the rogue {name}"));
        // The others' places are free for the rogue to take.
        stage.clients.iter().for_each(|client| client.host.disconnect());
        let rogue = Rogue::new(world, &stage.service());
        let running = misdeed(rogue.clone());
        let is_over = Rc::new(Cell::new(false));
        let ended = is_over.clone();
        world.reactor.spawn(async move {
            running.await;
            ended.set(true);
        });
        stage.wait_until("the rogue is at work", || rogue.is_at_work());
        // The disks' slow operations spoil a run now and then. What a rogue costs shows in every one.
        let is_unharmed = (0..4).any(|_| {
            let beside = time_the_others(stage, seed);
            world.diary.log(format!("the others took {beside:?}, and {alone:?} alone"));
            assert!(beside < alone * 5, "the others stalled while the rogue {name}");
            beside < alone * 3 / 2
        });
        assert!(is_unharmed, "the others were slower while the rogue {name}");

        stage.service().reopen(ROGUE_VOLUME, None);
        stage.wait_until("a change of the rogue's volume is through", || stage.service().is_settled());
        rogue.stop();
        stage.wait_until("the rogue has stopped", || is_over.get());
        stage.simulation.block_on(&world.reactor, async move { rogue.read_volume().await });
    }
    stage.calm();
    assert_eq!(stage.service().tenants[ROGUE].ledger().held(), Holdings::default());
}

pub fn misbehave(stage: &Stage) {
    compare(
        stage,
        &[
            ("scribbles over its rings", |rogue| Op::new(async move { rogue.scribble().await })),
            ("stops reading its socket", |rogue| Op::new(async move { rogue.go_deaf().await })),
            ("floods the port", |rogue| Op::new(async move { rogue.flood().await })),
            ("dies mid-command", |rogue| Op::new(async move { rogue.keep_dying().await })),
            ("gives wrong lengths", |rogue| Op::new(async move { rogue.misstate_lengths().await })),
        ],
    );
}

pub fn hoard(stage: &Stage) {
    compare(stage, &[("hoards connections", |rogue| Op::new(take_all_connections(rogue)))]);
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
    door.world.diary.log(format!("the rogue holds {} connections", held.len()));
    door.world.diary.saw_if(refusal == Some(Status::CONNECT_BUSY) && held.len() > 1000, HOARD_REFUSED);
    while rogue.goes_on() {
        door.world.reactor.sleep(ms(5)).await;
    }
}
