//! What an attachment remembers of its volumes, across restarts of the service and changes of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Slice;
use forebay_block::Device;
use forebay_doubles::archive::MemoryArchive;
use forebay_doubles::disk::Disk;
use forebay_doubles::ring::RingClient;
use forebay_nvme::Status;
use forebay_nvme::nvm::ReservationKind;
use forebay_queue::{Command, DataPointer, Layout, MARKS_PER_QUEUE, Mark};
use forebay_reactor::{Reactor, Simulation};
use forebay_rings::{Attachment, Place, Resumption};
use forebay_volume::{Export, HostId, Reservation, Tenant, Volume, local_cache};
use uuid::Uuid;

const VOLUMES: u32 = MARKS_PER_QUEUE + 1;
const DATA: DataPointer = DataPointer { region: 1, offset: 0 };
const OK: Option<Status> = Some(Status::SUCCESS);
const LOST: Option<Status> = Some(Status::WRITE_FAULT);
const SECOND: Duration = Duration::from_secs(1);

fn layout() -> Layout {
    Layout::new(2, 4).unwrap()
}

fn write(nsid: u32) -> Command {
    Command::write(nsid, 0, 1, DATA)
}

fn read(nsid: u32) -> Command {
    Command::read(nsid, 0, 1, DATA)
}

/// A service whose volumes are the blocks of one disk. Each has its NSID for a UUID.
struct Machine {
    reactors: Vec<Reactor>,
    tenant: Arc<Tenant>,
    disk: Arc<Disk>,
    archive: MemoryArchive,
    simulation: Simulation,
}

impl Machine {
    fn new(seed: u64) -> Self {
        Self::polling(seed, Duration::from_micros(50))
    }

    fn polling(seed: u64, idle_poll: Duration) -> Self {
        let simulation = Simulation::new(seed);
        let machine = Self {
            reactors: simulation.add_service_polling(2, idle_poll),
            tenant: Tenant::new("t", Default::default()),
            disk: Disk::new(seed, 1 << 20),
            archive: MemoryArchive::default(),
            simulation,
        };
        (1..=VOLUMES).for_each(|nsid| machine.export(nsid, machine.open(nsid)));
        machine
    }

    fn open(&self, number: u32) -> Arc<Volume> {
        let volume = Volume::new("v", Uuid::from_u128(number.into()));
        let disk: Arc<dyn Device> = self.disk.clone();
        let probe = local_cache(&disk, disk.loss_count());
        let device = Slice::new(disk, u64::from(number) * 4096, Some(4096)).unwrap();
        let archive = self.archive.shared();
        self.simulation.block_on(&self.reactors[0], async move {
            volume.open_record(&archive, &*device, probe).await.unwrap();
            volume.bring_online(device);
            volume
        })
    }

    fn export(&self, nsid: u32, volume: Arc<Volume>) {
        let mut exports = BTreeMap::clone(&self.tenant.exports());
        exports.insert(nsid, Export { volume, read_only: false });
        self.tenant.set_exports(exports);
    }

    fn volume(&self, nsid: u32) -> Arc<Volume> {
        self.tenant.exports()[&nsid].volume.clone()
    }

    fn close(&self, volume: Arc<Volume>) {
        let reactor = self.reactors[0].clone();
        let close = async move { volume.close_device(&reactor, volume.take_offline().await.unwrap()).await };
        self.simulation.block_on(&self.reactors[0], close).unwrap();
    }

    /// The next process has another number of reactors.
    fn crash(&mut self, cuts_power: bool) {
        self.simulation.crash(&self.reactors[0]);
        if cuts_power {
            self.disk.power_cut();
            self.archive.reboot();
        }
        self.reactors = self.simulation.add_service(3 - self.reactors.len());
        self.tenant = Tenant::new("t", Default::default());
        (1..=VOLUMES).for_each(|nsid| self.export(nsid, self.open(nsid)));
    }

    fn attach(&self) -> Rings {
        let client = RingClient::remote(layout(), 0, &[4096], false);
        Rings { attachment: client.attach(self.reactors[0].peers(), &self.tenant, None), client }
    }
}

/// A client with one command at a time on each queue.
struct Rings {
    client: Arc<RingClient>,
    attachment: Attachment,
}

impl Rings {
    fn resume(&mut self, machine: &Machine) {
        let bindings = (1..=VOLUMES).map(|nsid| (nsid, Uuid::from_u128(nsid.into()))).collect();
        self.attachment = self.client.attach(
            machine.reactors[0].peers(),
            &machine.tenant,
            Some(Resumption { bindings, has_lapsed: false }),
        );
    }

    fn submit(&mut self, queue: u32, command: Command) {
        self.client.submit(queue, 0, command);
    }

    fn status(&self, queue: u32) -> Option<Status> {
        self.client.status(queue, 0, self.client.tail(queue)).map(Status::kind)
    }

    fn wait(&self, machine: &Machine, queue: u32) -> Option<Status> {
        (0..100).find_map(|_| {
            machine.simulation.run_for(Duration::from_millis(1));
            self.status(queue)
        })
    }

    fn run(&mut self, machine: &Machine, queue: u32, command: Command) -> Option<Status> {
        self.submit(queue, command);
        self.wait(machine, queue)
    }

    /// The NSIDs that have marks, once the reactors have had time to take theirs back.
    fn marked(&self, machine: &Machine) -> Vec<u16> {
        machine.simulation.run_for(Duration::from_millis(10));
        let places = layout().marks();
        let bytes = self.client.load(Place::Rings(places.start), (places.end - places.start) as usize);
        Mark::places(&bytes).flatten().map(|mark| mark.nsid).collect()
    }
}

#[test]
fn every_writer_hears_of_a_loss_once_and_nobody_else_does() {
    for restarts in [false, true] {
        let mut machine = Machine::new(0);
        let mut clients = [(); 4].map(|()| machine.attach());
        for (client, command) in clients.iter_mut().zip([write(1), Command::write_zeroes(1, 0, 1), write(1)])
        {
            assert_eq!(client.run(&machine, 0, command), OK);
        }
        assert_eq!(clients[2].run(&machine, 1, Command::flush(1)), OK);
        assert_eq!(clients[3].run(&machine, 0, write(1).force_unit_access()), OK);
        assert_eq!(clients.each_ref().map(|client| client.marked(&machine).len()), [1, 1, 0, 0]);
        if restarts {
            machine.crash(true);
            clients.iter_mut().for_each(|client| client.resume(&machine));
        } else {
            machine.disk.power_cut();
        }
        for expected in [[LOST, LOST, OK, OK], [OK; 4]] {
            assert_eq!(clients.each_mut().map(|client| client.run(&machine, 1, Command::flush(1))), expected);
        }
        assert!(clients.iter().all(|client| client.marked(&machine).is_empty()));
    }
}

#[test]
fn a_crash_alone_is_no_loss_but_the_writes_stay_unflushed() {
    for cuts_power_later in [false, true] {
        let mut machine = Machine::new(1);
        let mut client = machine.attach();
        assert_eq!(client.run(&machine, 1, write(1)), OK);
        for cuts_power in [false, cuts_power_later, false] {
            machine.crash(cuts_power);
            client.resume(&machine);
            assert_eq!(client.run(&machine, 0, read(1)), OK);
        }
        assert_eq!(client.run(&machine, 0, Command::flush(1)), if cuts_power_later { LOST } else { OK });
    }
}

#[test]
fn a_failed_flush_whose_completion_never_arrives_fails_again() {
    let mut outcomes = [0; 2];
    for steps in 0..60 {
        let mut machine = Machine::new(steps);
        let mut client = machine.attach();
        // Only the other reactor has the mark.
        assert_eq!(client.run(&machine, 0, write(1)), OK);
        machine.disk.power_cut();
        assert_eq!(machine.attach().run(&machine, 0, Command::flush(1)), OK);
        client.submit(1, Command::flush(1));
        machine.simulation.run_for(Duration::from_micros(6 * steps));
        outcomes[usize::from(client.status(1).is_some())] += 1;
        machine.crash(false);
        client.resume(&machine);
        assert_eq!(client.wait(&machine, 1), LOST, "after {steps} steps");
    }
    assert!(outcomes.iter().all(|count| *count > 0), "the crashes fall on both sides: {outcomes:?}");
}

#[test]
fn a_write_that_cannot_be_remembered_is_made_durable() {
    let machine = Machine::new(2);
    let mut client = machine.attach();
    machine.archive.set_full(true);
    assert_eq!(client.run(&machine, 0, write(1)), OK);
    assert_eq!(machine.disk.counts().flushes, 1);
    machine.archive.set_full(false);
    for nsid in (1..=VOLUMES).chain(1..VOLUMES) {
        assert_eq!(client.run(&machine, 0, write(nsid)), OK);
    }
    assert_eq!(client.marked(&machine).len(), MARKS_PER_QUEUE as usize);
    assert_eq!(machine.disk.counts().flushes, 2);
    assert_eq!(machine.archive.saves(), u64::from(VOLUMES), "only a volume's first write saves its record");
}

#[test]
fn an_nsid_that_names_another_volume_is_refused_also_after_a_restart() {
    let mut machine = Machine::new(3);
    let mut client = machine.attach();
    client.attachment.bind(&[(2, Uuid::from_u128(2))].into());
    assert_eq!(client.run(&machine, 0, write(1)), OK);
    let dropped = machine.volume(1);
    let replace = |machine: &Machine| [1, 2].map(|nsid| machine.export(nsid, machine.open(100 + nsid)));
    replace(&machine);
    machine.close(dropped);
    assert_eq!(client.marked(&machine), [0; 0], "the close has flushed the write");
    for _ in 0..2 {
        for command in [write(1), read(1), write(2), Command::flush(1)] {
            assert_eq!(client.run(&machine, 1, command), Some(Status::INVALID_NAMESPACE));
        }
        assert_eq!(machine.attach().run(&machine, 0, write(1)), OK);
        machine.crash(false);
        replace(&machine);
        client.resume(&machine);
    }
    machine.export(1, machine.open(1));
    assert_eq!(client.run(&machine, 0, read(1)), OK);
}

#[test]
fn commands_wait_for_a_volume_that_is_opening_but_not_for_ever() {
    let machine = Machine::polling(4, Duration::from_millis(20));
    let mut client = machine.attach();
    let stand_in = Volume::stand_in("v");
    machine.export(20, stand_in.clone());
    machine.export(21, stand_in.clone());
    assert_eq!(client.run(&machine, 0, write(20)), Some(Status::NAMESPACE_NOT_READY));
    stand_in.set_opening(true);
    assert_eq!([20, 21].map(|nsid| client.run(&machine, nsid - 20, write(nsid))), [None; 2]);
    machine.export(20, machine.open(20));
    assert_eq!([0, 1].map(|queue| client.wait(&machine, queue)), [OK, None]);
    machine.simulation.run_for(60 * SECOND);
    assert_eq!(client.status(1), Some(Status::NAMESPACE_NOT_READY));
}

#[test]
fn a_reservation_binds_rings_also_after_a_restart() {
    let conflict = Some(Status::RESERVATION_CONFLICT);
    for (tenant, kind, reads, writes) in [
        ("t", ReservationKind::WRITE_EXCLUSIVE, OK, conflict),
        ("t", ReservationKind::EXCLUSIVE_ACCESS_ALL_REGISTRANTS, conflict, conflict),
        ("reader", ReservationKind::EXCLUSIVE_ACCESS, OK, OK),
    ] {
        let mut machine = Machine::new(5);
        let mut client = machine.attach();
        assert_eq!(client.run(&machine, 0, write(1)), OK);
        let volume = machine.volume(1);
        let reserve = move |reservation: &mut Reservation| {
            reservation.register(HostId::max(), 7)?;
            reservation.acquire(HostId::max(), 7, kind)
        };
        let reserving = async move { volume.change_reservation(tenant, reserve).await };
        machine.simulation.block_on(&machine.reactors[0], reserving).unwrap();
        for _ in 0..2 {
            assert_eq!(client.run(&machine, 0, read(1)), reads);
            for command in [write(1), Command::write_zeroes(1, 0, 1), Command::trim(1, 0, 1)] {
                assert_eq!(client.run(&machine, 0, command), writes);
            }
            machine.crash(true);
            client.resume(&machine);
        }
    }
}
