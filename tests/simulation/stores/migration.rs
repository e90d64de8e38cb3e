//! The first change of a full volume of release 0.1, cut short by a power cut at each of its writes in turn.

use std::rc::Rc;
use std::time::Duration;

use forebay_calls::{Call, Group, Kind, Reply};
use forebay_reactor::Simulation;

use super::client::Client;
use super::contents::numbered;
use super::files::Folder;
use super::service::{self, Service};
use super::world::{BLOCK, Reporter, World};
use super::{released, values};
use crate::plan::{Cipher, ms};
use crate::random::Random;
use crate::trace::Summary;

pub const EFFECTS: [&str; 2] = ["a migration that was cut short", "a migration that finished"];
const STEP: Duration = Duration::from_micros(10);

fn first_change(world: &World) -> Call {
    match world.kind {
        Kind::Objects => {
            let steps = vec![forebay_calls::Step::Remove { name: "unused".into() }];
            Call::Change { change: 0, earlier: 0, steps, commit: true }
        }
        Kind::Cache => Call::Reserve {
            hold: 0,
            group: Group::NONE,
            size_bytes: BLOCK,
            values: vec![(numbered(999), world.new_stamp())],
        },
    }
}

/// Says whether the change had finished before that write.
fn crash_at(seed: u64, write: u64) -> (bool, Rc<World>) {
    let simulation = Simulation::repeatable(seed);
    let cipher = [Cipher::Gcm, Cipher::Xts, Cipher::None][seed as usize % 3];
    let kind = [Kind::Objects, Kind::Cache][seed as usize / 3 % 2];
    let world = World::new(&simulation, Random::new(seed << 8 | write), cipher, kind, 64);
    let _reporter = Reporter(world.clone());
    service::format(&simulation, &world);
    let (names, frames) = released::write(&simulation, &world);
    let folder = Rc::new(Folder::new(&world, released::FOLDER.into(), names));
    let verify = |client: Rc<Client>, evictable: u64| {
        let folder = folder.clone();
        simulation.block_on(&world.reactor, async move {
            if kind == Kind::Objects {
                return folder.read_all(&client).await.unwrap();
            }
            for frame in 0..frames {
                let is_hit = values::retrieve(&client, numbered(frame)).await.unwrap().is_some();
                assert!(is_hit == (frame + 1 < frames) || frame < evictable, "the KV block {frame}");
            }
        })
    };

    let service = Service::start(&simulation, &world, false);
    let client = Client::attach(&world, &service, false);
    let before = world.disk.counts().writes;
    verify(client.clone(), 0);
    simulation.run_for(ms(20));
    assert_eq!(world.disk.counts().writes, before, "reading has changed the volume");

    let (sender, outcome) = std::sync::mpsc::channel();
    let (changing, call) = (client.clone(), first_change(&world));
    world.reactor.spawn(async move { sender.send(changing.call(call).await).unwrap_or_default() });
    let mut reply = None;
    while reply.is_none() && world.disk.counts().writes <= before + write {
        simulation.run_for(STEP);
        reply = outcome.try_recv().ok();
    }
    simulation.crash(&service.reactors[0]);
    world.cut_power();

    // The client's command is resumed, and the first change takes effect once.
    let service = Service::start(&simulation, &world, false);
    // The store's log, its reserve and the new block take the place of the oldest.
    let evictable = 5;
    verify(Client::attach(&world, &service, false), evictable);
    client.resume(&service);
    let has_finished = reply.is_some();
    while reply.is_none() {
        simulation.run_for(ms(1));
        reply = outcome.try_recv().ok();
    }
    match reply.unwrap() {
        Ok(Reply::Done | Reply::Reserved(_)) => {}
        // A store that is as full as this has had no room to record the command.
        Err(forebay_calls::Error::NotFound(_)) if !has_finished => {}
        other => panic!("{other:?}"),
    }
    verify(client, evictable);
    (has_finished, world)
}

pub fn crash_at_each_write(seed: u64) -> Summary {
    for write in 0.. {
        let (has_finished, world) = crash_at(seed, write);
        if has_finished {
            world.trace.saw_if(write > 0, EFFECTS[0]);
            world.trace.saw(EFFECTS[1]);
            return world.trace.summary();
        }
    }
    unreachable!("a migration has an end")
}
