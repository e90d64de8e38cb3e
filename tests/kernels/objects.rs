//! Values by key, from kernels.

use forebay_gpu_client::{Options, Shape};

use crate::rig::*;

const NO_SUCH_KEY: u32 = 0x4087;
const KEY_EXISTS: u32 = 0x4089;
const INVALID_KEY: u32 = 0x4086;
const IS_A_STORE: u32 = 0x40d1;
const UNWRITTEN: u32 = 0x40d3;

pub fn threads_store_and_retrieve_values_of_any_size(build: Build) {
    store_and_retrieve(build, Rig::blank(build, 2 << 20, Options::default().queues(2).depth(8)));
}

pub fn each_refusal_of_a_key_has_its_status(build: Build) {
    misuse_keys(Rig::blank(build, 1 << 20, Options::default()), NO_SUCH_KEY);
}

pub fn a_shared_cache_is_to_kernels_as_any_other(build: Build) {
    store_and_retrieve(build, Rig::on_shared_cache(build, Options::default().queues(2).depth(8)));
    // In a cache, a write to a draft that is gone stores nothing.
    misuse_keys(Rig::on_shared_cache(build, Options::default()), 0);
}

fn store_and_retrieve(build: Build, rig: Rig) {
    const STRIDE: usize = 20_000;
    let shape = Shape::new(1, if build.is_gpu() { 64 } else { 12 });
    let threads = shape.block[0] as usize;
    let source = noise(3, threads * STRIDE);
    let values = rig.buffer(&source);
    let fetched = rig.buffer(&vec![0; source.len()]);
    let statuses = rig.results(threads);
    let stride = STRIDE as u32;
    rig.launch("store_each", shape, &[&1u32, &stride, &values.address(), &statuses.address()]);
    assert_eq!(words(&statuses), vec![0; threads]);
    rig.launch("retrieve_next", shape, &[&1u32, &stride, &fetched.address(), &statuses.address()]);
    assert_eq!(words(&statuses), vec![0; threads]);
    let mut expected = vec![0; source.len()];
    for thread in 0..threads {
        // As in the kernels.
        let next = (thread + 1) % threads;
        let bytes = next % 3 * 700..next * 1777 % STRIDE;
        let value = source[next * STRIDE..].get(bytes).unwrap_or_default();
        expected[thread * STRIDE..][..value.len()].copy_from_slice(value);
    }
    assert_same(&download(&fetched), &expected, "what was retrieved");
}

fn misuse_keys(rig: Rig, without_draft: u32) {
    let data = rig.buffer(&noise(4, 32 << 10));
    let statuses = rig.results(16);
    rig.launch("misuse_keys", Shape::new(1, 1), &[&1u32, &data.address(), &statuses.address()]);
    let expected = [
        [NO_SUCH_KEY, 0, KEY_EXISTS, OUT_OF_RANGE],
        [INVALID_KEY, IS_A_STORE, 0, 0],
        [UNWRITTEN, 0, 0, NO_SUCH_KEY],
        [WRITE_PROTECTED, 0, NO_SUCH_KEY, without_draft],
    ];
    assert_eq!(words(&statuses), expected.as_flattened());
}
