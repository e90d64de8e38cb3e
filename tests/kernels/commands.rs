//! Prepared commands: tickets and batches.

use forebay_gpu_client::{Command, DataPointer, Options, Shape};
use zerocopy::IntoBytes;

use crate::rig::*;

pub const EXAMPLE: &str = include_str!("../../kernels/examples/gather_rows.cu");

pub fn commands_complete_out_of_order_around_a_failing_one(build: Build) {
    let reads = 70u32;
    let mut rig = Rig::new(build, 1 << 20, Options::default().queues(1).depth(32));
    rig.reconfigure("limit = { write_bandwidth = 4096 }");
    let source = noise(2, 1 << 20);
    let data = rig.buffer(&source);
    let results = rig.buffer(&[0; 24]);
    let flushes = rig.counter("metadata_ops");
    let lift_limit = || {
        rig.wait_for("metadata_ops", flushes + 1);
        rig.reconfigure("");
    };
    rig.launch_beside(
        "overtake",
        Shape::new(1, 1),
        &[&1u32, &LENT_NSID, &reads, &data.address(), &results.address()],
        lift_limit,
    );
    // The fourth is whether the first command had finished by the time that all later ones had.
    assert_eq!(words(&results), [0, 0, WRITE_PROTECTED, 0, 0, 0]);
    let read = 4096..4096 * (reads as usize + 1);
    let written = 1 << 19..(1 << 19) + 28 * 4096;
    assert_same(&download(&data)[read.clone()], &rig.model[read], "what was read");
    rig.model[written.clone()].copy_from_slice(&source[written]);
    rig.assert_stored();
}

pub fn submit_is_busy_while_no_slot_is_free(build: Build) {
    let rig = Rig::new(build, 2 << 20, Options::default().queues(2).depth(2));
    let data = rig.client.alloc(2 << 20).unwrap();
    let results = rig.buffer(&[0; 32]);
    rig.launch("fill_slots", Shape::new(1, 1), &[&1u32, &data.address(), &results.address()]);
    assert_eq!(words(&results), [0, 0, 0, 0, BUSY, 0, 0, INVALID_FIELD]);
    assert_same(&download(&data)[..2560], &rig.model[..2560], "what was read");
}

pub fn a_batch_gives_each_command_its_own_status(build: Build) {
    let mut rig = Rig::new(build, 2 << 20, Options::default().queues(2).depth(8));
    let mut expected = noise(2, 2 << 20);
    let data = rig.buffer(&expected);
    let at = |block: u64| data.data_pointer(4096 * block);
    let mut batch: Vec<_> = (0..52).map(|index| (Command::read(1, 100 + index, 1, at(index)), 0)).collect();
    expected[..52 * 4096].copy_from_slice(&rig.model[100 * 4096..152 * 4096]);
    expected[1 << 20..].copy_from_slice(&rig.model[1 << 20..2 << 20]);
    expected[60 * 4096..][..10].copy_from_slice(&rig.model[4090..4100]);
    rig.model[8 * 4096..10 * 4096].copy_from_slice(&expected[70 * 4096..72 * 4096]);
    rig.model[20 * 4096..23 * 4096].fill(0);
    let others = [
        (Command::read(1, 256, 256, at(256)), 0),
        (Command::read(1, 0, 2, at(60)).only_bytes(4090, 10), 0),
        (Command::write(1, 8, 2, at(70)).force_unit_access(), 0),
        (Command::trim(1, 20, 2), 0),
        (Command::write_zeroes(1, 22, 1), 0),
        (Command::flush(1), 0),
        (Command::write(LENT_NSID, 0, 1, at(80)), WRITE_PROTECTED),
        (Command::read(1, u64::MAX, 1, at(80)), OUT_OF_RANGE),
        (Command::read(FOREIGN_NSID, 0, 1, at(80)), INVALID_NAMESPACE),
        (Command::read(1, 0, 1, DataPointer { region: 0, offset: 0 }), UNREGISTERED_BUFFER),
        (Command::read(1, 0, 257, at(0)), INVALID_FIELD),
        (Command { opcode: 0x7e, ..Command::flush(1) }, INVALID_OPCODE),
    ];
    for (index, other) in others.into_iter().enumerate() {
        batch.insert(1 + 5 * index, other);
    }
    let (commands, wanted): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
    let commands = rig.buffer(commands.as_bytes());
    let statuses = rig.results(64);
    let seen = rig.buffer(&[0]);
    let run = |threads| {
        let args = [commands.address(), statuses.address(), data.address() + 7, seen.address()];
        rig.launch("batch", Shape::new(1, threads), &[&args[0], &64u32, &args[1], &args[2], &args[3]]);
        words(&statuses)
    };
    assert_eq!(run(63), [INVALID_FIELD; 64]);
    for threads in [70, 64] {
        assert_eq!(run(threads), wanted);
        assert_eq!(download(&seen), [expected[7]]);
    }
    assert_same(&download(&data), &expected, "the buffer");
    rig.assert_stored();
}

pub fn the_example_sums_its_rows(build: Build) {
    let rig = Rig::new(build, 1 << 20, Options::default().queues(2).depth(32));
    let table: Vec<f32> = (0..500 * 128).map(|index| (index % 1009) as f32).collect();
    rig.client.write(&rig.volume, 0, &rig.buffer(table.as_bytes()), ..).unwrap();
    let rows: Vec<u32> = (0..300).map(|index| index * 7919 % 500).collect();
    let wanted = rig.buffer(rows.as_bytes());
    let scratch = rig.client.alloc(40 * 1024).unwrap();
    let sums = rig.results(rows.len());
    let failure = rig.results(1);
    let module = rig.client.compile(&build.threads.source(EXAMPLE), &["sum_rows"]).unwrap();
    let [wanted_at, scratch_at, sums_at, failure_at] =
        [&wanted, &scratch, &sums, &failure].map(|buffer| buffer.address());
    launch(
        &module,
        &rig.client,
        "sum_rows",
        Shape::new(1, 40),
        &[&1u32, &wanted_at, &300u32, &scratch_at, &sums_at, &failure_at],
    );
    let sum = |row: &u32| table[*row as usize * 128..][..128].iter().sum::<f32>().to_bits();
    assert_eq!((words(&failure), words(&sums)), (vec![UNSET], rows.iter().map(sum).collect()));
}
