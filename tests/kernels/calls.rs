//! The blocking calls.

use forebay_gpu_client::{Buffer, Error, Options, Shape, Status};

use crate::rig::*;

const WRITE: u32 = 1;
const READ: u32 = 2;
const WRITE_ZEROES: u32 = 8;
const TRIM: u32 = 9;
const MIB: usize = 1 << 20;

fn one_call(rig: &Rig, opcode: u32, nsid: u32, offset: u64, address: u64, len: u64) -> u32 {
    let status = rig.results(1);
    rig.launch("one_call", Shape::new(1, 32), &[&opcode, &nsid, &offset, &address, &len, &status.address()]);
    words(&status)[0]
}

pub fn any_number_of_threads_share_tiny_rings(build: Build) {
    let many: u32 = match (build.threads, build.route) {
        (Threads::Gpu, Route::Shared) => 1_000_000,
        (Threads::Gpu, _) => 50_000,
        (Threads::Cpu, Route::Shared) => 10_000,
        _ => 100,
    };
    let mut launches = [1, 31, 32, 33].map(|count| (count, Shape::new(1, count))).to_vec();
    launches.push((90, Shape { grid: [1, 2, 1], block: [3, 5, 3] }));
    if build.is_gpu() {
        launches.push((1024, Shape::new(1, 1024)));
    }
    for (queues, depth) in [(1, 1), (1, 2), (3, 4)] {
        let rig = Rig::new(build, MIB, Options::default().queues(queues).depth(depth));
        let block = if build.is_gpu() { 256 } else { 32 };
        let crowd = (queues == 3).then(|| (many, Shape::new(many.div_ceil(block), block)));
        for (count, shape) in launches.iter().copied().chain(crowd) {
            let len = 24u32;
            let stride = 4099u64;
            let span = (MIB - 24) as u64;
            let data = rig.client.alloc((count * len) as usize).unwrap();
            let statuses = rig.results(count as usize);
            let before = rig.counter("read_bytes");
            rig.launch(
                "read_each",
                shape,
                &[&1u32, &count, &len, &stride, &span, &data.address(), &statuses.address()],
            );
            assert!(words(&statuses).iter().all(|status| *status == 0), "{count} threads");
            let piece =
                |thread: u32| &rig.model[(u64::from(thread) * stride % span) as usize..][..len as usize];
            assert_same(
                &download(&data),
                &(0..count).map(piece).collect::<Vec<_>>().concat(),
                "what was read",
            );
            assert_eq!(rig.counter("read_bytes") - before, u64::from(count * len));
        }
    }
}

pub fn divergent_callers_move_exactly_their_bytes(build: Build) {
    let blocks = if build.is_gpu() { 64 } else { 2 };
    let len = 5003;
    let count = blocks as usize * 50;
    let options = || Options::default().queues(2).depth(8);
    let mut rig = Rig::new(build, (count * len).next_multiple_of(4096), options());
    let mut expected = noise(2, count * len);
    let data = rig.buffer(&expected);
    let statuses = rig.results(count);
    let second = rig.second_client(options());
    // SAFETY: `data` outlives the registration.
    let _registered: Buffer = unsafe { second.register(data.address(), data.len_bytes()) }.unwrap();
    rig.launch(
        "diverge",
        Shape::new(blocks, 50),
        &[&second.address(), &1u32, &(len as u32), &data.address(), &statuses.address()],
    );
    for (thread, status) in words(&statuses).into_iter().enumerate() {
        let mine = thread * len..(thread + 1) * len;
        assert_eq!(status, if thread % 5 == 4 { UNSET } else { 0 }, "thread {thread}");
        match thread % 5 {
            0 | 2 => expected[mine.clone()].copy_from_slice(&rig.model[mine]),
            1 | 3 => rig.model[mine.clone()].copy_from_slice(&expected[mine]),
            _ => {}
        }
    }
    assert_same(&download(&data), &expected, "the buffer");
    rig.assert_stored();
}

/// What is stored is then anybody's guess, but it must be what its tags say.
pub fn buffers_that_overlap_and_change_in_flight_damage_no_block(build: Build) {
    let rig = Rig::new(build, MIB, Options::default());
    let len = 8192u32;
    let data = rig.buffer(&noise(3, 8192));
    let statuses = rig.results(8);
    rig.launch("scribble", Shape::new(2, 4), &[&1u32, &len, &data.address(), &statuses.address()]);
    assert_eq!(words(&statuses), [0; 8]);
    let whole = rig.client.alloc(8 * len as usize).unwrap();
    assert_eq!(one_call(&rig, READ, 1, 0, whole.address(), 8 * u64::from(len)), 0);
}

pub fn any_length_and_alignment_moves_exactly_its_bytes(build: Build) {
    const GUARD: usize = 64;
    let largest = match build.route {
        _ if build.is_gpu() => 64 * MIB,
        Route::Rdma(_) => 200 << 10,
        _ => 2 * MIB,
    };
    let mut rig = Rig::new(build, largest + 16384, Options::default());
    let lengths = [1, 15, 17, 512, 4095, 4096, 4097, 128 << 10, (128 << 10) + 1, MIB + 3, largest];
    let mut seed = 1;
    for len in lengths.into_iter().filter(|len| *len <= largest) {
        for (offset, shift, from_host) in [(0, 0, false), (4095, 1, false), (8192, 0, true), (777, 8, true)] {
            seed += 1;
            let source = noise(seed, len + 2 * GUARD);
            let part = GUARD + shift..GUARD + shift + len;
            let mut buffer = rig.buffer(&source);
            let address = buffer.address() + part.start as u64;
            if from_host {
                rig.client.write(&rig.volume, offset as u64, &buffer, part.clone()).unwrap();
            } else {
                assert_eq!(one_call(&rig, WRITE, 1, offset as u64, address, len as u64), 0);
            }
            rig.model[offset..offset + len].copy_from_slice(&source[part.clone()]);

            // One byte further on, so that the read also shows the write's neighbour.
            if from_host {
                rig.client.read(&rig.volume, offset as u64 + 1, &mut buffer, part.clone()).unwrap();
            } else {
                assert_eq!(one_call(&rig, READ, 1, offset as u64 + 1, address, len as u64), 0);
            }
            let expected =
                [&source[..part.start], &rig.model[offset + 1..][..len], &source[part.end..]].concat();
            assert_same(&download(&buffer), &expected, &format!("the buffer after {len} bytes at {offset}"));
        }
        rig.assert_stored();
    }
}

pub fn trimmed_and_zeroed_blocks_read_as_zeros(build: Build) {
    let mut rig = Rig::new(build, MIB, Options::default());
    assert_eq!(one_call(&rig, TRIM, 1, 4096, 0, 8192), 0);
    assert_eq!(one_call(&rig, WRITE_ZEROES, 1, 65536, 0, 300 << 10), 0);
    rig.client.trim(&rig.volume, MIB as u64 - 4096, 4096).unwrap();
    for range in [4096..12288, 65536..65536 + (300 << 10), MIB - 4096..MIB] {
        rig.model[range].fill(0);
    }
    rig.assert_stored();
}

pub fn a_bad_call_fails_and_touches_nothing(build: Build) {
    let rig = Rig::new(build, MIB, Options::default());
    let contents = noise(2, MIB);
    let mut buffer = rig.buffer(&contents);
    let kept = rig.second_client(Options::default()).alloc(8).unwrap();
    // SAFETY: `kept` outlives the registration, which ends at once.
    drop(unsafe { rig.client.register(kept.address(), 8) }.unwrap());
    let address = buffer.address();
    let size = MIB as u64;
    for opcode in [READ, WRITE] {
        for (nsid, offset, address, len, status) in [
            (1, 1, address, size, OUT_OF_RANGE),
            (1, size, address, 1, OUT_OF_RANGE),
            (1, u64::MAX, address, 2, OUT_OF_RANGE),
            (1, 0, address + 1, size, UNREGISTERED_BUFFER),
            (1, 0, kept.address(), 8, UNREGISTERED_BUFFER),
            (1, 0, 0, 8, UNREGISTERED_BUFFER),
            (FOREIGN_NSID, 0, address, 8, INVALID_NAMESPACE),
            (0, 0, address, 8, INVALID_NAMESPACE),
        ] {
            assert_eq!(
                one_call(&rig, opcode, nsid, offset, address, len),
                status,
                "{len} bytes at {offset} of {nsid}"
            );
        }
    }
    assert_eq!(one_call(&rig, WRITE, LENT_NSID, 0, address, 8), WRITE_PROTECTED);
    assert_eq!(one_call(&rig, TRIM, LENT_NSID, 0, 0, 4096), WRITE_PROTECTED);
    assert_eq!(one_call(&rig, TRIM, 1, 0, 0, 4097), INVALID_FIELD);

    let error = rig.client.write(&rig.volume, 1, &buffer, ..).unwrap_err();
    assert!(
        matches!(error, Error::Io { status, .. } if status.kind() == Status::LBA_OUT_OF_RANGE),
        "{error}"
    );
    assert!(matches!(rig.client.read(&rig.volume, 0, &mut buffer, ..=MIB), Err(Error::InvalidArgument(_))));
    assert!(matches!(rig.client.volume("foreign"), Err(Error::NoSuchVolume { .. })));
    assert_same(&download(&buffer), &contents, "the buffer");
    rig.assert_stored();
}

pub fn buffers_come_and_go_while_a_kernel_runs(build: Build) {
    let rig = Rig::new(build, MIB, Options::default());
    rig.client.trim(&rig.volume, 0, 8192).unwrap();
    // Allocated beforehand, since freeing GPU memory would wait for the kernel.
    let memory = rig.client.alloc(1 << 16).unwrap();
    let word = rig.buffer(&[0; 16]);
    let status = rig.results(1);
    let go = rig.buffer(b"8 bytes!");
    rig.launch_beside("echo", Shape::new(1, 1), &[&1u32, &word.address(), &status.address()], || {
        rig.wait_for("reads", rig.counter("reads") + 5);
        for round in 0..10 {
            // SAFETY: `memory` outlives the registration.
            let mut part = unsafe { rig.client.register(memory.address() + 1000 * round, 5000) }.unwrap();
            rig.client.read(&rig.volume, 9000 + round, &mut part, ..).unwrap();
            assert_same(&download(&part), &rig.model[9000 + round as usize..][..5000], "what was read");
        }
        rig.client.write(&rig.volume, 0, &go, ..).unwrap();
    });
    assert_eq!((words(&status)[0], &download(&word)[..8]), (0, &b"8 bytes!"[..]));
}
