//! Commands that meet a change of their volume's device.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::{Ram, Slice};
use forebay_block::IoBuf;
use forebay_nvme::Status;
use forebay_reactor::{Reactor, Simulation};
use forebay_volume::{Direction, Export, Tenant, Volume};

const SECOND: Duration = Duration::from_secs(1);

type Outcome = Rc<Cell<Option<Result<(), Status>>>>;

struct Rig {
    simulation: Simulation,
    reactors: Vec<Reactor>,
    ram: Arc<Ram>,
    volume: Arc<Volume>,
    tenant: Arc<Tenant>,
}

impl Rig {
    /// A paused volume of one block, which the first of two reactors has used.
    fn paused() -> Self {
        let simulation = Simulation::new(1);
        let reactors = simulation.add_service(2);
        let ram = Ram::new(8192).unwrap();
        let volume = Volume::new("v", uuid::Uuid::max());
        volume.bring_online(Slice::new(ram.clone(), 0, Some(4096)).unwrap());
        let tenant = Tenant::new("t", Default::default());
        tenant.set_exports([(1, Export { volume: volume.clone(), read_only: false })].into());
        let rig = Self { simulation, reactors, ram, volume: volume.clone(), tenant };
        assert_eq!(rig.write(0, 0).get(), Some(Ok(())));
        rig.simulation.block_on(&rig.reactors[0], async move { volume.pause().await });
        rig
    }

    fn write(&self, reactor: usize, offset: u64) -> Outcome {
        let io = self.tenant.io(&self.reactors[reactor]);
        let outcome = Outcome::default();
        let write = async move {
            let namespace = io.namespace(1)?;
            namespace
                .admit(Direction::Write, offset, 4096)
                .await?
                .write(&mut IoBuf::zeroed(4096), false)
                .await
        };
        let slot = outcome.clone();
        self.reactors[reactor].spawn(async move { slot.set(Some(write.await)) });
        self.simulation.run_for(SECOND);
        outcome
    }
}

#[test]
fn a_pause_delays_commands_and_the_larger_device_serves_them() {
    let rig = Rig::paused();
    let held = [rig.write(0, 0), rig.write(1, 0)];
    assert!(held.iter().all(|outcome| outcome.get().is_none()));
    rig.volume.resume(rig.ram.clone());
    assert_eq!(rig.write(0, 4096).get(), Some(Ok(())));
    assert!(held.iter().all(|outcome| outcome.get() == Some(Ok(()))));
}

#[test]
fn a_held_command_never_reaches_a_device_that_came_after_going_offline() {
    let rig = Rig::paused();
    let held = rig.write(1, 0);
    let volume = rig.volume.clone();
    let other = rig.ram.clone();
    rig.simulation.block_on(&rig.reactors[0], async move {
        volume.take_offline().await;
        volume.bring_online(other);
    });
    rig.simulation.run_for(SECOND);
    assert_eq!(held.get(), Some(Err(Status::NAMESPACE_NOT_READY)));
}
