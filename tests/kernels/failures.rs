//! What a failed launch stops, who hears of it, rows that are named twice, and the flush at a client's end.

use std::sync::mpsc;
use std::time::Duration;

use forebay_gpu_client::{
    Argument, Buffer, Client, Direction, Error, Extent, Indices, Job, Launcher, Options, Shape, Table, Work,
};
use rustix::process::Signal;
use zerocopy::IntoBytes;

use crate::harness::eventually;
use crate::launcher::{in_turns, launch, start, start_with};
use crate::rig::{self, Build, Rig, assert_same, download, noise};

const TABLE: Table = Table { offset: 0, rows: 8, row_bytes: 16, stride: 16 };

/// Two rows of [`TABLE`], and the indices for a call that works and for one that fails.
struct Calls<'a> {
    rig: &'a Rig,
    launcher: &'a Launcher,
    rows: Buffer,
    good: Buffer,
    bad: Buffer,
}

impl<'a> Calls<'a> {
    fn new(rig: &'a Rig, launcher: &'a Launcher) -> Self {
        let [good, bad] = [[0i32, 1], [0, 8]].map(|indices| rig.buffer(indices.as_bytes()));
        Self { rig, launcher, rows: rig.buffer(&[7; 32]), good, bad }
    }

    fn run(&self, direction: Direction, indices: &Buffer) -> Job {
        let indices = Some(Indices::I32(indices.address(), 2));
        let work = Work::Rows { table: TABLE, indices, address: self.rows.address() };
        launch(self.rig, self.launcher, direction, work, None).unwrap()
    }

    fn bad_gather(&self) -> Job {
        self.run(Direction::Read, &self.bad)
    }

    fn scatter(&self) -> Job {
        self.run(Direction::Write, &self.good)
    }
}

pub fn a_failed_launch_stops_those_behind_it_until_it_is_reported(build: Build) {
    let (mut rig, launcher) = start(build);
    let calls = Calls::new(&rig, &launcher);
    calls.bad_gather();
    calls.scatter();
    let extents = &[Extent { offset: 100, address: calls.rows.address(), len_bytes: 32 }];
    let watched = launch(&rig, &launcher, Direction::Write, Work::List { extents, summed: false }, None);
    assert!(matches!(launcher.synchronize(|| true), Err(Error::BadIndex { position: 1, .. })));
    assert!(launcher.synchronize(|| true).unwrap());
    assert!(matches!(watched.unwrap().result(), Err(Error::Stopped { .. })));
    rig.assert_stored();

    // A job's own report does not speak for the launches behind it.
    let failed = calls.bad_gather();
    calls.scatter();
    assert!(matches!(failed.result(), Err(Error::BadIndex { .. })));
    assert!(matches!(launcher.synchronize(|| true), Err(Error::Stopped { .. })));
    rig.assert_stored();

    calls.scatter().result().unwrap();
    drop(calls);
    rig.model[..32].fill(7);
    rig.assert_stored();
}

pub fn a_failure_goes_to_the_thread_that_launched(build: Build) {
    let (rig, launcher) = start(build);
    let calls = Calls::new(&rig, &launcher);
    calls.bad_gather();
    let bystander = || {
        assert!(launcher.wait(|| true));
        launcher.check().unwrap();
        let overheard = launcher.synchronize(|| true);
        assert!(
            matches!(overheard, Err(Error::OtherThread(cause)) if matches!(*cause, Error::BadIndex { .. }))
        );
        assert!(launcher.synchronize(|| true).unwrap());
        let own = Calls::new(&rig, &launcher);
        own.run(Direction::Read, &own.good).result().unwrap();
    };
    std::thread::scope(|scope| scope.spawn(bystander).join().unwrap());
    // That the bystander knows does not let this thread go on.
    calls.scatter();
    assert!(matches!(launcher.synchronize(|| true), Err(Error::BadIndex { .. })));
    assert!(launcher.synchronize(|| true).unwrap());
    rig.assert_stored();

    std::thread::scope(|scope| scope.spawn(|| drop(calls.bad_gather())).join().unwrap());
    assert!(matches!(launcher.synchronize(|| true), Err(Error::BadIndex { .. })));
}

/// Only a GPU's threads can share a stream.
pub fn a_failure_stops_other_threads_on_its_stream(build: Build) {
    let (rig, launcher) = start(build);
    let calls = Calls::new(&rig, &launcher);
    calls.bad_gather();
    let stopped = std::thread::scope(|scope| scope.spawn(|| calls.scatter().result()).join().unwrap());
    assert!(matches!(stopped, Err(Error::Stopped { .. })));
    assert!(matches!(launcher.check(), Err(Error::BadIndex { .. })));
    rig.assert_stored();
}

pub fn a_row_that_is_named_twice_gets_its_last_source(build: Build) {
    let (mut rig, launcher) = start(build);
    let many = if build.is_gpu() { 50_000 } else { 300 };
    for (seed, rows, row_bytes, count) in
        [(2, 1, 1, 2), (3, 40, 384, many), (4, 3, 6144, 40), (5, 2, 140_001, 5)]
    {
        let chosen: Vec<_> = noise(seed, 8 * count).chunks(8).map(|word| i64::from(word[7]) % rows).collect();
        let source = noise(seed + 10, count * row_bytes);
        let [indices, memory] = [chosen.as_bytes(), &source].map(|bytes| rig.buffer(bytes));
        let table =
            Table { offset: 5, rows: rows as u64, row_bytes: row_bytes as u64, stride: row_bytes as u64 };
        let named = Some(Indices::I64(indices.address(), count as u64));
        let work = Work::Rows { table, indices: named, address: memory.address() };
        launch(&rig, &launcher, Direction::Write, work, None).unwrap().result().unwrap();
        for (row, bytes) in chosen.iter().zip(source.chunks(row_bytes)) {
            rig.model[5 + *row as usize * row_bytes..][..row_bytes].copy_from_slice(bytes);
        }
        rig.assert_stored();
    }

    let memory = rig.buffer(&[1; 128]);
    let address = memory.address();
    let extents = &[9, 0].map(|offset| Extent { offset, address, len_bytes: 10 });
    let crowded = Work::Rows { table: Table { stride: 15, ..TABLE }, indices: None, address };
    let endless = Work::Rows { table: TABLE, indices: Some(Indices::I32(address, (1 << 31) + 1)), address };
    for work in [Work::List { extents, summed: false }, crowded, endless] {
        assert!(matches!(
            launch(&rig, &launcher, Direction::Write, work, None),
            Err(Error::InvalidArgument(_))
        ));
    }
    rig.assert_stored();
}

pub fn an_interrupted_launch_starts_no_further_command(build: Build) {
    let (rig, launcher) = start(build);
    rig.reconfigure("limit = { read_bandwidth = '256KiB/s' }\nburst = '1ms'");
    let memory = rig.client.alloc(rig.model.len()).unwrap();
    let read = || launch(&rig, &launcher, Direction::Read, in_turns(&memory), None);
    let (launching, launched) = mpsc::channel();
    let result = std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            launching.send(std::thread::current().id()).unwrap();
            read().unwrap().result()
        });
        rig.wait_for("reads", 1);
        launcher.interrupt(launched.recv().ok());
        reader.join().unwrap()
    });
    assert!(matches!(result, Err(Error::Interrupted { .. })), "{result:?}");
    assert!(rig.counter("read_bytes") < rig.model.len() as u64);
    rig.reconfigure("");
    read().unwrap().result().unwrap();
    assert_same(&download(&memory), &rig.model, "what was read");
}

pub fn a_long_launch_times_out_when_the_service_is_killed(build: Build) {
    let options = Options::default().queues(2).depth(32).deadline(Duration::from_secs(2));
    let (rig, launcher) = start_with(build, options);
    rig.reconfigure("limit = { read_bandwidth = '64KiB/s' }\nburst = '1ms'");
    let memory = rig.client.alloc(rig.model.len()).unwrap();
    let result = std::thread::scope(|scope| {
        let reader = scope
            .spawn(|| launch(&rig, &launcher, Direction::Read, in_turns(&memory), Some(&memory))?.result());
        rig.wait_for("reads", 1);
        rig.service().signal(Signal::KILL);
        reader.join().unwrap()
    });
    assert!(
        matches!(&result, Err(Error::Unfinished { cause, .. }) if matches!(**cause, Error::TimedOut)),
        "{result:?}"
    );
}

/// From a kernel of the application's, of which the host library knows nothing.
fn write_from_a_kernel(client: &Client, build: Build) {
    const WRITE_ZEROES: u32 = 8;
    let status = client.alloc(4).unwrap();
    let module = rig::module(client, build.threads);
    let args: [&dyn Argument; 6] = [&WRITE_ZEROES, &1u32, &0u64, &0u64, &4096u64, &status.address()];
    rig::launch(module, client, "one_call", Shape::new(1, 1), &args);
    assert_eq!(rig::words(&status), [0]);
}

pub fn closing_flushes_what_kernels_have_written(build: Build) {
    let rig = Rig::on("file:data.img", build, 1 << 20, Options::default());
    // Flushes and write-zeroes.
    let count_ops = || rig.counter("metadata_ops");
    let before = count_ops();
    let reader = rig.second_client(Options::default());
    reader.read(&rig.volume, 0, &mut reader.alloc(8).unwrap(), ..).unwrap();
    reader.close().unwrap();
    assert!(matches!(reader.check(), Err(Error::Aborted)));
    assert_eq!(count_ops(), before);

    let endings: [fn(Client); 3] = [|it| it.close().unwrap(), |it| it.close_now().unwrap(), drop];
    for (count, end) in (1..).zip(endings) {
        let writer = rig.second_client(Options::default());
        write_from_a_kernel(&writer, build);
        end(writer);
        eventually("the flush is counted", || (count_ops() == before + 2 * count).then_some(()));
    }

    let writer = rig.second_client(Options::default().deadline(std::time::Duration::from_secs(2)));
    write_from_a_kernel(&writer, build);
    rig.service().signal(Signal::KILL);
    let lost = writer.close();
    assert!(matches!(&lost, Err(Error::Unflushed { volume, .. }) if volume == "data"), "{lost:?}");
    writer.close().unwrap();
    // With nothing to flush, it needs no service.
    rig.client.close().unwrap();
}
