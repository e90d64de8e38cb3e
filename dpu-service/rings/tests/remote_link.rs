//! The front end over a link that shares no memory with the client, on the virtual clock.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_doubles::link::{Client, Memory};
use forebay_kernels::state;
use forebay_nvme::Status;
use forebay_qos::Limits;
use forebay_queue::{Command, DataPointer, Layout};
use forebay_reactor::{Reactor, Simulation};
use forebay_rings::{Attachment, End};
use forebay_volume::{Export, Tenant, Volume};
use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};
use zerocopy::{FromBytes, IntoBytes};

const SIZE: usize = 2 << 20;
const TICK: Duration = Duration::from_micros(3);

struct Service {
    simulation: Simulation,
    reactors: Vec<Reactor>,
    tenant: Arc<Tenant>,
    seed: u64,
}

impl Service {
    fn new(seed: u64) -> Self {
        let simulation = Simulation::new(seed);
        let (reactors, tenant) = (simulation.add_service(2), Tenant::new("t", Limits::default()));
        let volume = Volume::new("v", Default::default());
        volume.bring_online(Ram::new(SIZE as u64).unwrap());
        tenant.set_exports(BTreeMap::from([(1, Export { volume, read_only: false })]));
        Self { simulation, reactors, tenant, seed }
    }

    fn attach(&self, queues: u32, depth: u32, claims_order: bool) -> Driver<'_> {
        let layout = Layout::new(queues, depth).unwrap();
        let client = Client::new(self.seed, &[layout.ring_bytes() as usize, SIZE, SIZE], claims_order);
        let remote = client.clone();
        let attachment = Attachment::start(self.reactors[0].peers(), &self.tenant, layout, move |reactor| {
            remote.link(reactor)
        });
        Driver {
            service: self,
            client,
            attachment: Arc::new(attachment),
            layout,
            tails: vec![0; queues as usize],
        }
    }
}

/// A client that fills its rings by hand.
struct Driver<'a> {
    service: &'a Service,
    client: Arc<Client>,
    attachment: Arc<Attachment>,
    layout: Layout,
    tails: Vec<u64>,
}

impl Driver<'_> {
    fn rings(&self) -> &Memory {
        &self.client.memories[0]
    }

    fn word(&self, offset: u64) -> u64 {
        u64::read_from_bytes(&self.rings().load(offset, 8)).unwrap()
    }

    fn submit(&mut self, queue: u32, slot: u16, command: Command) -> u64 {
        let position = self.tails[queue as usize];
        self.tails[queue as usize] += 1;
        let command = Command { slot: slot.into(), sequence: (position + 1).into(), ..command };
        self.rings().store(self.layout.entry(queue, position), command.as_bytes());
        self.rings().store(self.layout.doorbell(queue), &(position as u32 + 1).to_le_bytes());
        position + 1
    }

    fn status(&self, queue: u32, slot: u16, sequence: u64) -> Option<Status> {
        let word = self.word(self.layout.completion(queue, slot.into()));
        (word >> 16 == sequence).then_some(Status(word as u16))
    }

    fn run(&mut self, command: Command) -> Status {
        let sequence = self.submit(0, 0, command);
        let poll = |_| {
            self.service.simulation.run_for(10 * TICK);
            self.status(0, 0, sequence)
        };
        (0..10_000).find_map(poll).expect("the command completes").kind()
    }

    fn end(&self) -> End {
        let attachment = self.attachment.clone();
        self.service.simulation.block_on(&self.service.reactors[0], async move { attachment.drained().await })
    }
}

fn at(region: u32, offset: usize) -> DataPointer {
    DataPointer { region, offset: offset as u64 }
}

/// Keeps every slot busy with reads and writes of its own stretch of the volume, and looks at a read's
/// data the moment its completion shows. Says whether all of it was right.
fn exchange(seed: u64, claims_order: bool) -> bool {
    const STRETCH: usize = 3 * 4096 + 1000;
    let service = Service::new(seed);
    let mut driver = service.attach(3, 4, claims_order);
    let (mut random, mut model) = (SmallRng::seed_from_u64(seed), vec![0; SIZE]);
    let mut flights = [const { None }; 12];
    let mut completed = 0;
    while completed < 100 {
        for (index, flight) in flights.iter_mut().enumerate() {
            let (queue, slot, region) = (index as u32 / 4, index as u16 % 4, 1 + index % 2);
            if let Some((sequence, offset, len)) = *flight {
                let Some(status) = driver.status(queue, slot, sequence) else { continue };
                assert_eq!(status, Status::SUCCESS, "seed {seed}");
                if driver.client.memories[region].load(offset as u64, len) != model[offset..offset + len] {
                    return false;
                }
                completed += 1;
            }
            let skip = random.random_range(0..STRETCH);
            let (offset, len) = (index * STRETCH + skip, random.random_range(1..=STRETCH - skip));
            let mut bytes = vec![0; len];
            random.fill_bytes(&mut bytes);
            driver.client.memories[region].store(offset as u64, &bytes);
            let build = if random.random_bool(0.5) {
                model[offset..offset + len].copy_from_slice(&bytes);
                Command::write
            } else {
                Command::read
            };
            let command = build(
                1,
                offset as u64 / 4096,
                (offset % 4096 + len).div_ceil(4096) as u32,
                at(region as u32, offset),
            );
            *flight = Some((
                driver.submit(queue, slot, command.only_bytes(offset as u32 % 4096, len as u32)),
                offset,
                len,
            ));
        }
        service.simulation.run_for(TICK);
    }
    true
}

#[test]
fn a_completion_never_shows_before_its_data() {
    for seed in 0..20 {
        assert!(exchange(seed, false), "seed {seed}");
    }
}

#[test]
fn it_does_once_the_front_end_trusts_the_order_of_writes() {
    assert!((0..20).any(|seed| !exchange(seed, true)));
}

#[test]
fn the_service_refuses_bad_commands_itself_and_touches_nothing() {
    let service = Service::new(1);
    let mut driver = service.attach(1, 2, false);
    driver.client.memories[1].store(0, &vec![7; SIZE]);
    let blocks = SIZE as u64 / 4096;
    for build in [Command::read, Command::write] {
        for (command, status) in [
            (build(1, blocks - 1, 2, at(1, 0)), Status::LBA_OUT_OF_RANGE),
            (build(1, u64::MAX / 4096 + 1, 1, at(1, 0)), Status::LBA_OUT_OF_RANGE),
            (build(2, 0, 1, at(1, 0)), Status::INVALID_NAMESPACE),
            (build(u32::MAX, 0, 1, at(1, 0)), Status::INVALID_NAMESPACE),
            (build(1, 0, 1, at(0, 0)), Status::SGL_OFFSET_INVALID),
            (build(1, 0, 1, at(3, 0)), Status::SGL_OFFSET_INVALID),
            (build(1, 0, 1, at(1, SIZE - 4095)), Status::SGL_OFFSET_INVALID),
            (build(1, 0, 1, at(1, usize::MAX)), Status::SGL_OFFSET_INVALID),
            (build(1, 0, 257, at(1, 0)), Status::INVALID_FIELD),
            (build(1, 0, 1, at(1, 0)).only_bytes(1, 4096), Status::INVALID_FIELD),
            (Command { opcode: 0x81, ..build(1, 0, 1, at(1, 0)) }, Status::INVALID_OPCODE),
        ] {
            assert_eq!(driver.run(command), status, "{command:?}");
        }
    }
    assert_eq!(driver.run(Command::trim(1, 1, blocks as u32)), Status::LBA_OUT_OF_RANGE);
    assert!(driver.client.memories[1].load(0, SIZE).iter().all(|byte| *byte == 7));
    let stats = service.tenant.stats();
    assert_eq!((stats.reads, stats.writes, stats.metadata_ops), (0, 0, 0));
}

#[test]
fn a_mangled_ring_ends_that_attachment_alone() {
    let manglings: [fn(&mut Driver); 4] = [
        |driver| driver.rings().store(driver.layout.doorbell(1), &5u32.to_le_bytes()),
        |driver| driver.rings().store(driver.layout.doorbell(1), &1u32.to_le_bytes()),
        |driver| _ = driver.submit(1, 4, Command::flush(1)),
        |driver| _ = [driver.submit(1, 0, Command::flush(1)), driver.submit(1, 0, Command::flush(1))],
    ];
    let service = Service::new(1);
    let mut neighbour = service.attach(2, 4, false);
    for mangle in manglings {
        let mut driver = service.attach(2, 4, false);
        mangle(&mut driver);
        assert!(matches!(driver.end(), End::Mangled { queue: 1, .. }));
        assert_eq!(neighbour.run(Command::read(1, 0, 1, at(1, 0))), Status::SUCCESS);
        service.simulation.run_for(Duration::from_millis(1));
        assert_eq!(driver.word(Layout::ABORT), 1);
    }
}

#[test]
fn random_entries_each_get_a_status() {
    let service = Service::new(1);
    let mut driver = service.attach(1, 1, false);
    let mut random = SmallRng::seed_from_u64(1);
    let mut outcomes = std::collections::HashSet::new();
    for _ in 0..500 {
        let mut command = [Command::read, Command::write][random.random_range(0..2)](1, 3, 2, at(1, 64));
        for _ in 0..random.random_range(1..6) {
            command.as_mut_bytes()[random.random_range(0..64)] =
                random.random::<u8>() >> random.random_range(0..8);
        }
        outcomes.insert(driver.run(command));
    }
    assert!(outcomes.len() >= 6, "{outcomes:?}");
}

#[test]
fn a_throttled_queue_shows_progress_and_its_writes_die_with_the_link() {
    let service = Service::new(1);
    service.tenant.set_limits(Limits { write_bandwidth: NonZeroU64::new(1), ..Limits::default() });
    let mut driver = service.attach(1, 2, false);
    let sequence = driver.submit(0, 0, Command::write(1, 0, 1, at(1, 0)));
    let mut progress = 0;
    for _ in 0..5 {
        service.simulation.run_for(Duration::from_millis(10));
        let now = driver.word(driver.layout.progress(0));
        assert!(now > std::mem::replace(&mut progress, now));
    }
    assert_eq!(driver.status(0, 0, sequence), None);
    driver.client.down.store(true, Ordering::Relaxed);
    assert_eq!(driver.end(), End::LinkDown);
    service.tenant.set_limits(Limits::default());
    service.simulation.run_for(Duration::from_secs(1));
    assert_eq!(service.tenant.stats().writes, 0);
}

/// The device header in its direct mode, which no staging stands behind.
#[test]
fn kernels_move_data_directly() {
    let service = Service::new(1);
    let driver = service.attach(2, 2, false);
    let (memories, shared) = (&driver.client.memories, Memory::new(state::len_bytes(driver.layout)));
    let head = state::initialize(
        shared.address(),
        driver.layout,
        memories[0].address(),
        None,
        Duration::from_secs(60),
    );
    let regions = (1..3)
        .flat_map(|region| state::set_region(region, memories[region as usize].address(), SIZE as u64, 3));
    for patch in [head].into_iter().chain(regions).chain(state::Volumes::default().set(1, 4096, SIZE as u64))
    {
        shared.store(patch.offset as u64, &patch.bytes);
    }
    let (len, mut bytes) = (SIZE as u64 - 5000, vec![0; SIZE - 5000]);
    SmallRng::seed_from_u64(1).fill_bytes(&mut bytes);
    memories[1].store(3, &bytes);

    let (_, transfer) =
        forebay_kernels::BUILTIN.into_iter().find(|(name, _)| *name == "forebay_transfer").unwrap();
    for (opcode, buffer, chunk) in
        [(1u32, memories[1].address() + 3, 1u64 << 30), (2, memories[2].address() + 9, 1 << 16)]
    {
        let client = shared.address();
        let kernel = std::thread::spawn(move || {
            let mut status = 0u32;
            let result = std::ptr::from_mut(&mut status).expose_provenance();
            let args = [
                client.as_bytes(),
                opcode.as_bytes(),
                1u32.as_bytes(),
                777u64.as_bytes(),
                buffer.as_bytes(),
                len.as_bytes(),
                chunk.as_bytes(),
                result.as_bytes(),
            ];
            let mut args = args.map(|arg| arg.as_ptr().cast_mut().cast::<c_void>());
            // SAFETY: the kernel's arguments; the memories outlive the thread, which is joined below.
            assert!(unsafe { transfer(&[6, 1, 1], &[1, 1, 1], args.as_mut_ptr()) });
            status
        });
        while !kernel.is_finished() {
            service.simulation.run_for(100 * TICK);
        }
        assert_eq!(kernel.join().unwrap(), 0);
    }
    assert!(memories[2].load(0, SIZE) == [&[0; 9], &bytes[..], &[0; 4991]].concat());
}
