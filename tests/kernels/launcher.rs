//! The ready-made kernels, on memory that is registered and on memory that is not.

use cudarc::driver::{CudaContext, result, sys};
use forebay_gpu_client::{
    Buffer, Direction, Error, Extent, Indices, Job, Launcher, Options, Stream, Table, Work,
};
use forebay_kernels::moves;
use zerocopy::IntoBytes;

use crate::rig::{Build, Rig, Threads, WRITE_PROTECTED, assert_same, download, noise};

const VOLUME_BYTES: usize = 1 << 20;

pub fn start(build: Build) -> (Rig, Launcher) {
    start_with(build, Options::default().queues(2).depth(32))
}

/// The whole volume, in parts at which four lanes of each warp take turns if it has those rings.
pub fn in_turns(memory: &Buffer) -> Work<'static> {
    const ROW_BYTES: u64 = 32 << 10;
    let table =
        Table { offset: 0, rows: VOLUME_BYTES as u64 / ROW_BYTES, row_bytes: ROW_BYTES, stride: ROW_BYTES };
    Work::Rows { table, indices: None, address: memory.address() }
}

pub fn start_with(build: Build, options: Options) -> (Rig, Launcher) {
    let rig = Rig::new(build, VOLUME_BYTES, options);
    let warps = || rig.client.compile(&build.threads.source(moves::SOURCE), &moves::KERNELS).unwrap();
    let launcher =
        Launcher::with_module(&rig.client, (build.threads == Threads::CpuWarps).then(warps)).unwrap();
    (rig, launcher)
}

/// The launcher takes a buffer that it is not told of for memory that is not registered.
pub fn launch(
    rig: &Rig,
    launcher: &Launcher,
    direction: Direction,
    work: Work,
    known: Option<&Buffer>,
) -> Result<Job, Error> {
    // SAFETY: each case keeps its buffers until the kernel has run, and stays within them.
    unsafe { launcher.launch(Stream::default(), &rig.volume, direction, work, known.as_slice(), ()) }
}

/// As docs/formats.md defines it.
fn checksum(offset: u64, bytes: &[u8]) -> u64 {
    let weight = |word: u64| {
        let bits = (word + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    let terms = (offset..)
        .zip(bytes)
        .map(|(at, byte)| (u64::from(*byte) << (at % 4 * 8)).wrapping_mul(weight(at / 4)));
    terms.fold(0, u64::wrapping_add)
}

pub fn ready_made_kernels_move_exactly_their_bytes(build: Build) {
    let (mut rig, launcher) = start(build);
    for (seed, registered, direction) in [
        (2, true, Direction::Write),
        (3, false, Direction::Write),
        (4, true, Direction::Read),
        (5, false, Direction::Read),
    ] {
        let mut memory = noise(seed, 300_000);
        let buffer = rig.buffer(&memory);
        let address = buffer.address();
        let known = registered.then_some(&buffer);
        let mut expect = |model: &mut [u8], offset: u64, at: u64, len: u64| {
            let stored = &mut model[offset as usize..][..len as usize];
            let held = &mut memory[at as usize..][..len as usize];
            if direction == Direction::Read {
                held.copy_from_slice(stored)
            } else {
                stored.copy_from_slice(held)
            }
            checksum(offset, held)
        };
        for (row_bytes, stride, count, skip) in
            [(3, 3, 70, 0), (520, 1000, 40, 8), (5000, 5000, 9, 1), (140_001, 150_000, 2, 4)]
        {
            let table = Table { offset: 4093 + seed, rows: count + 3, row_bytes, stride };
            let chosen: Vec<_> = (0..count).map(|at| (count + 2 - at) as i32).collect();
            let indices = rig.buffer(chosen.as_bytes());
            let work = Work::Rows {
                table,
                indices: Some(Indices::I32(indices.address(), count)),
                address: address + skip,
            };
            launch(&rig, &launcher, direction, work, known).unwrap().result().unwrap();
            for (at, row) in (0..).zip(chosen) {
                expect(&mut rig.model, table.offset + row as u64 * stride, skip + at * row_bytes, row_bytes);
            }
        }
        let ranges = [(800_001, 5, 7), (810_000, 16, 0), (820_000, 20, 4096), (830_004, 5000, 140_002)];
        let extents =
            &ranges.map(|(offset, at, len_bytes)| Extent { offset, address: address + at, len_bytes });
        let sums =
            launch(&rig, &launcher, direction, Work::List { extents, summed: true }, known).unwrap().result();
        assert_eq!(sums.unwrap(), ranges.map(|(offset, at, len)| expect(&mut rig.model, offset, at, len)));
        assert_same(&download(&buffer), &memory, "the memory");
    }

    // A bad call moves nothing, and the failure of one that nobody watches is reported once.
    let source = rig.buffer(&[1; 64]);
    let indices = rig.buffer([0i64, 1, -1, 2].as_bytes());
    let table = Table { offset: 0, rows: 9, row_bytes: 16, stride: 16 };
    let address = source.address();
    let work = Work::Rows { table, indices: Some(Indices::I64(indices.address(), 4)), address };
    drop(launch(&rig, &launcher, Direction::Write, work, None).unwrap());
    assert!(matches!(launcher.synchronize(|| true), Err(Error::BadIndex { position: 2, rows: 9, .. })));
    assert!(launcher.synchronize(|| true).unwrap());
    let extents = &[0, VOLUME_BYTES as u64 - 15].map(|offset| Extent { offset, address, len_bytes: 16 });
    let refused = launch(&rig, &launcher, Direction::Write, Work::List { extents, summed: false }, None);
    assert!(matches!(refused, Err(Error::Io { .. })));
    rig.assert_stored();

    rig.client.abort();
    let aborted =
        launch(&rig, &launcher, Direction::Read, Work::List { extents: &extents[..1], summed: false }, None);
    assert!(matches!(aborted.unwrap().result(), Err(Error::Unfinished { volume, .. }) if volume == "data"));
}

/// The moving kernel checks few indices, and another before it checks many. Lanes claim the rows of both.
pub fn a_bad_index_moves_nothing_and_leaves_the_next_gather_whole(build: Build) {
    const ROW_BYTES: usize = 16;
    let (rig, launcher) = start(build);
    let rows = (VOLUME_BYTES / ROW_BYTES) as u64;
    let table = Table { offset: 0, rows, row_bytes: ROW_BYTES as u64, stride: ROW_BYTES as u64 };
    for count in [1, 1024, 1025] {
        let out = rig.buffer(&vec![0; count as usize * ROW_BYTES]);
        let gather = |chosen: &[u64]| {
            let chosen = rig.buffer(chosen.as_bytes());
            let indices = Some(Indices::I64(chosen.address(), count));
            let work = Work::Rows { table, indices, address: out.address() };
            launch(&rig, &launcher, Direction::Read, work, Some(&out)).unwrap().result()
        };
        let chosen = Vec::from_iter((0..count).map(|at| at * 997 % rows));
        let refusal = gather(&[&chosen[1..], &[rows]].concat());
        assert!(
            matches!(refusal, Err(Error::BadIndex { position, .. }) if position == count - 1),
            "{refusal:?}"
        );
        assert!(download(&out).iter().all(|byte| *byte == 0));
        gather(&chosen).unwrap();
        let expected = chosen.iter().flat_map(|row| rig.model.as_chunks::<ROW_BYTES>().0[*row as usize]);
        assert_same(&download(&out), &Vec::from_iter(expected), "the rows");
        let indices = Some(Indices::I64(out.address() + 8, count));
        let onto_indices = Work::Rows { table, indices, address: out.address() };
        let refusal = launch(&rig, &launcher, Direction::Read, onto_indices, None);
        assert!(matches!(refusal, Err(Error::InvalidArgument(_))));
    }
}

/// A warp's lanes take turns at these, while another thread's reads take the slots of a queue from them.
pub fn many_long_parts_move_exactly_their_bytes(build: Build) {
    const ROW_BYTES: u64 = 40_968;
    const ROWS: u64 = 21;
    let (mut rig, launcher) = start(build);
    for (seed, direction, as_list) in [
        (2, Direction::Write, true),
        (3, Direction::Read, false),
        (4, Direction::Write, false),
        (5, Direction::Read, true),
    ] {
        let mut memory = noise(seed, (ROWS * ROW_BYTES) as usize);
        let buffer = rig.buffer(&memory);
        let table = Table { offset: 4093 + seed, rows: ROWS, row_bytes: ROW_BYTES, stride: 45_000 };
        let extent = |row| Extent {
            offset: table.offset + row * table.stride,
            address: buffer.address() + row * ROW_BYTES,
            len_bytes: ROW_BYTES,
        };
        let extents = &Vec::from_iter((0..ROWS).map(extent));
        let work = match as_list {
            true => Work::List { extents, summed: false },
            false => Work::Rows { table, indices: None, address: buffer.address() },
        };
        let mut other = rig.buffer(&vec![0; 128 << 10]);
        std::thread::scope(|scope| {
            let moving = scope.spawn(|| launch(&rig, &launcher, direction, work, Some(&buffer))?.result());
            while !moving.is_finished() {
                rig.client.read(&rig.volume, 0, &mut other, ..).unwrap();
            }
            moving.join().unwrap().unwrap();
        });
        for (extent, held) in extents.iter().zip(memory.chunks_mut(ROW_BYTES as usize)) {
            let stored = &mut rig.model[extent.offset as usize..][..held.len()];
            if direction == Direction::Read {
                held.copy_from_slice(stored)
            } else {
                stored.copy_from_slice(held)
            }
        }
        assert_same(&download(&buffer), &memory, "the memory");
    }
    rig.assert_stored();
}

/// On a staged path a command takes many of these rows. A shallow ring cuts it, also within a row.
pub fn columns_of_close_rows_arrive_without_their_gaps(build: Build) {
    for depth in [32, 2] {
        let (rig, launcher) = start_with(build, Options::default().queues(2).depth(depth));
        let mut memory = noise(7, 800_000);
        let buffer = rig.buffer(&memory);
        let mut at = 0;
        let shapes = [
            (4093, 70, 512, 4096, 0),
            (8, 4100, 16, 48, 8),
            (40, 5, 30_000, 30_400, 3),
            (4096, 3, 4096, 4096, 0),
            (1, 33, 2048, 2560, 4),
            // These go row by row.
            (5, 3, 24, 48, 1),
            (7, 3, 64, 8192, 0),
            (9, 1, 200_001, 0, 2),
            (0, 9, 0, 0, 0),
        ];
        let tables = &shapes.map(|(offset, rows, row_bytes, stride, skip)| {
            at += skip;
            let address = buffer.address() + at;
            for start in (0..rows).map(|row| offset + row * stride) {
                let row = &rig.model[start as usize..][..row_bytes as usize];
                memory[at as usize..][..row.len()].copy_from_slice(row);
                at += row_bytes;
            }
            (None, Table { offset, rows, row_bytes, stride }, address)
        });
        launch(&rig, &launcher, Direction::Read, Work::Tables { tables }, Some(&buffer))
            .unwrap()
            .result()
            .unwrap();
        assert_same(&download(&buffer), &memory, &format!("the memory at depth {depth}"));
    }
}

/// On a GPU with a staged path, each part has a team of warps. A shallow ring cuts it into several commands.
pub fn a_few_long_parts_arrive_and_a_failure_ends_their_teams(build: Build) {
    for depth in [32, 2] {
        let (rig, launcher) = start_with(build, Options::default().queues(8).depth(depth));
        let mut memory = noise(7, 700_000);
        let buffer = rig.buffer(&memory);
        let ranges = [(4093, 3, 131_072), (0, 140_000, 8192), (500_000, 150_008, 400_001), (77, 600_000, 1)];
        let extents = &ranges.map(|(offset, at, len_bytes)| Extent {
            offset,
            address: buffer.address() + at,
            len_bytes,
        });
        let list = Work::List { extents, summed: false };
        launch(&rig, &launcher, Direction::Read, list, Some(&buffer)).unwrap().result().unwrap();
        for (offset, at, len) in ranges.map(|(offset, at, len)| (offset as usize, at as usize, len as usize))
        {
            memory[at..][..len].copy_from_slice(&rig.model[offset..][..len]);
        }
        assert_same(&download(&buffer), &memory, &format!("the memory at depth {depth}"));

        let indices = rig.buffer([1i32, 9, 0].as_bytes());
        let table = Table { offset: 0, rows: 9, row_bytes: 20_000, stride: 20_000 };
        let rows = Work::Rows {
            table,
            indices: Some(Indices::I32(indices.address(), 3)),
            address: buffer.address(),
        };
        let refused = launch(&rig, &launcher, Direction::Read, rows, Some(&buffer)).unwrap().result();
        assert!(matches!(refused, Err(Error::BadIndex { position: 1, .. })), "{refused:?}");
        assert_same(&download(&buffer), &memory, "the memory after a refusal");
        rig.client.abort();
        let aborted = launch(&rig, &launcher, Direction::Read, list, Some(&buffer)).unwrap().result();
        assert!(matches!(aborted, Err(Error::Unfinished { .. })), "{aborted:?}");
    }
}

pub fn a_failure_among_many_long_parts_is_reported_and_frees_every_slot(build: Build) {
    let (rig, launcher) = start(build);
    let buffer = rig.buffer(&vec![0; VOLUME_BYTES]);
    let (lent, work) = (rig.client.volume("lent").unwrap(), in_turns(&buffer));
    // SAFETY: the buffer outlives the kernel, which stays within it.
    let refused =
        unsafe { launcher.launch(Stream::default(), &lent, Direction::Write, work, &[&buffer], ()) };
    let failure = refused.unwrap().result();
    assert!(
        matches!(failure, Err(Error::Io { status, .. }) if u32::from(status.0) == WRITE_PROTECTED),
        "{failure:?}"
    );
    // Each of its commands takes all the slots of a queue.
    let table = Table { offset: 0, rows: 1, row_bytes: VOLUME_BYTES as u64, stride: 0 };
    let work = Work::Rows { table, indices: None, address: buffer.address() };
    launch(&rig, &launcher, Direction::Read, work, Some(&buffer)).unwrap().result().unwrap();
    assert_same(&download(&buffer), &rig.model, "what was read");
}

pub fn a_thread_that_has_no_context_is_left_with_none(build: Build) {
    let (rig, launcher) = start(build);
    let read = || {
        let buffer = rig.buffer(&[0; 8]);
        let extents = &[Extent { offset: 0, address: buffer.address(), len_bytes: 8 }];
        let work = Work::List { extents, summed: false };
        launch(&rig, &launcher, Direction::Read, work, Some(&buffer)).unwrap().result().unwrap();
        assert_same(&download(&buffer), &rig.model[..8], "what was read");
        result::ctx::get_current().unwrap().is_none()
    };
    assert!(std::thread::scope(|scope| scope.spawn(read).join().unwrap()));
}

pub fn memory_that_takes_a_registered_address_gets_its_bytes(build: Build) {
    const BYTES: usize = 64 << 20;
    let (rig, launcher) = start(build);
    let context = CudaContext::new(0).unwrap();
    context.bind_to_thread().unwrap();
    let mut found = vec![0u8; 4096];
    // SAFETY: the address has memory whenever it is used, and the launch is waited for.
    unsafe {
        let address = result::malloc_sync(BYTES).unwrap();
        let buffer = rig.client.register(address, BYTES).unwrap();
        result::free_sync(address).unwrap();
        assert_eq!(result::malloc_sync(BYTES).unwrap(), address, "the driver has chosen another address");
        let extents = &[Extent { offset: 0, address, len_bytes: 4096 }];
        let work = Work::List { extents, summed: false };
        launch(&rig, &launcher, Direction::Read, work, Some(&buffer)).unwrap().result().unwrap();
        result::memcpy_dtoh_sync(&mut found, address).unwrap();
        // A kernel looks this one up by its address, and must not find the old region.
        let mut renewed = rig.client.register(address, BYTES).unwrap();
        rig.client.read(&rig.volume, 1, &mut renewed, ..4096).unwrap();
        let mut again = vec![0; 4096];
        renewed.download(0, &mut again).unwrap();
        assert_same(&again, &rig.model[1..4097], "what was read into the new registration");
        drop((buffer, renewed));
        result::free_sync(address).unwrap();
    }
    assert_same(&found, &rig.model[..4096], "what was read");
}

pub fn managed_memory_bounces(build: Build) {
    let (rig, launcher) = start(build);
    let context = CudaContext::new(0).unwrap();
    context.bind_to_thread().unwrap();
    // SAFETY: the memory outlives the buffer, and the launch is waited for.
    unsafe {
        let address = result::malloc_managed(8192, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL).unwrap();
        assert!(matches!(rig.client.register(address, 8192), Err(Error::Unregistrable(_))));
        let mut buffer = rig.client.register_or_bounce(address, 8192).unwrap();
        assert!(buffer.bounce_reason().unwrap().contains("managed"));
        let work = Work::List { extents: &[Extent { offset: 0, address, len_bytes: 4096 }], summed: false };
        launch(&rig, &launcher, Direction::Read, work, Some(&buffer)).unwrap().result().unwrap();
        rig.client.read(&rig.volume, 4096, &mut buffer, 4096..).unwrap();
        assert_same(&download(&buffer), &rig.model[..8192], "what was read");
        drop(buffer);
        result::free_sync(address).unwrap();
    }
}
