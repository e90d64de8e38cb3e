"""The KV block store."""

import hashlib
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

import forebay


def hashes(*numbers):
    return [b"block %d" % number for number in numbers]


@pytest.fixture
def caches(noise, device):
    """A block has 160,001 bytes, so the volume "small" holds six."""
    return [noise(16, 2, 70_000).to(device), noise(16, 20_001).to(device)]


def same_pages(caches, first, second):
    return all(torch.equal(cache[first], cache[second]) for cache in caches)


def test_blocks_come_back_into_other_pages_and_touch_no_more(client, caches):
    before = [cache.clone() for cache in caches]
    with client.kv_store("small", caches, model="m") as store:
        assert (store.capacity, store.block_bytes, len(store)) == (6, 160_001, 0)
        store.put(hashes(1, 2, 3), [4, 0, 2])
        store.put(hashes(2), [15]).wait()
        store.put([], []).wait()
        job = store.get(hashes(3, 1, 2), np.array([8, 9, 10]))
        while not job.done():
            pass
        job.wait()
        assert [store.lookup(hashes(*numbers)) for numbers in [(1, 2, 3), (1, 9, 3), (9,), ()]] == [3, 1, 0, 0]
        with pytest.raises(KeyError, match="position 1"):
            store.get(hashes(1, 9), [11, 12])
    for cache, expected in zip(caches, before, strict=True):
        expected[8:11] = expected[[2, 4, 0]]
        assert torch.equal(cache, expected)
    with pytest.raises(forebay.Error, match="closed"):
        store.lookup([])


def test_addresses_may_cut_a_block_in_any_way(client, device, noise):
    cache = client.register(noise(8, 1000).to(device))
    start = cache.data_ptr()
    with client.kv_store("small", [cache], model="m", pages_per_block=2) as store:
        store.put_at(hashes(1), [[start + 3000, start + 3007, start]], [7, 993, 1000]).wait()
        store.get(hashes(1), [[7, 5]]).wait()
        assert same_pages([cache], [7, 5], [3, 0])
        before = cache.clone()
        for kind, words, call in [
            (ValueError, "outside the store's caches", lambda: store.get_at(hashes(1), [[start + 6001]], 2000)),
            (ValueError, "outside the store's caches", lambda: store.get_at(hashes(1), [[start - 1]], 2000)),
            (ValueError, "add up to 2000", lambda: store.get_at(hashes(1), [[start]], 1999)),
            (ValueError, "add up to 2000", lambda: store.get_at(hashes(1), [[start, start]], [2001, -1])),
            (IndexError, "outside the 8", lambda: store.get(hashes(1), [1, 8])),
            (ValueError, "have 2 pages", lambda: store.get(hashes(1), [1])),
            (TypeError, "integers", lambda: store.get(hashes(1), [1.0, 2.0])),
            (TypeError, "must be bytes", lambda: store.lookup([1])),
        ]:
            with pytest.raises(kind, match=words):
                call()
        assert torch.equal(cache, before)


def test_the_least_recently_used_go_first_and_pinned_ones_stay(client, caches):
    def held():
        return [number for number in range(20) if store.lookup(hashes(number))]

    with client.kv_store("small", caches, model="m") as store:
        store.put(hashes(*range(6)), range(6)).wait()
        store.pin(hashes(5, 5))
        store.lookup(hashes(4))
        store.put(hashes(6, 7), [6, 7]).wait()
        assert held() == [0, 1, 4, 5, 6, 7]
        store.unpin(hashes(5))
        with pytest.raises(forebay.Error, match="no room for 6"):
            store.put(hashes(*range(10, 16)), range(6))
        assert held() == [0, 1, 4, 5, 6, 7]
        store.unpin(hashes(5))
        for call in (store.unpin, store.pin):
            with pytest.raises(KeyError):
                call(hashes(5, 3))
        store.lookup(hashes(0))
    with client.kv_store("small", caches, model="m") as store:
        store.put(hashes(10, 11, 12, 13), range(4)).wait()
        assert held() == [0, 7, 10, 11, 12, 13]
        store.get(hashes(7, 13), [14, 15]).wait()
        assert same_pages(caches, [14, 15], [7, 3])


def test_a_key_holds_the_model_the_layout_and_the_rank(client, caches):
    names = {"model": "m", "layout": "a", "rank": 0, "ranks": 2}
    with client.kv_store("small", caches, **names) as store:
        store.put(hashes(1), [0])
    for other, found in [({"model": "n"}, 0), ({"layout": "b"}, 0), ({"rank": 1}, 0), ({}, 1)]:
        with client.kv_store("small", caches, **names | other) as store:
            assert store.lookup(hashes(1)) == found
    with client.kv_store("small", [cache.view(torch.int8) for cache in caches], **names) as store:
        assert store.lookup(hashes(1)) == 0


def test_a_block_that_has_changed_fails_its_read_and_is_dropped(client, caches):
    with client.kv_store("small", caches, model="m") as store:
        store.put(hashes(1, 2, 3), [1, 2, 3]).wait()
        # The second slot gets the first one's bytes.
        client.write_from("small", client.read_into("small", bytearray(160_001), 3 * 4096), 3 * 4096 + 163_840)
        with pytest.raises(forebay.Error, match="position 1 in volume 'small' is not what was stored"):
            store.get(hashes(1, 2, 3), [5, 6, 7]).wait()
        assert [store.lookup(hashes(number)) for number in (1, 2, 3)] == [1, 0, 1]
        client.write_from("small", b"\1\2\3\4", 3 * 4096)
        store.get(hashes(1), [5])
        with pytest.raises(forebay.Error, match="not what was stored"):
            store.close()


def test_other_data_and_other_owners_are_respected(client, caches):
    client.save_safetensors("small", "m", {})
    with pytest.raises(forebay.Error, match="other data than KV blocks"):
        client.kv_store("small", caches, model="m")
    first = client.kv_store("small", caches, model="m", erase_volume=True)
    with pytest.raises(forebay.Error, match="in 1 partitions"):
        client.kv_store("small", caches, model="m", ranks=2)
    with pytest.raises(forebay.Error, match="other data than a catalogue"):
        client.save_safetensors("small", "m", {})
    second = client.kv_store("small", caches, model="m")
    second.put(hashes(1), [1]).wait()
    with pytest.raises(forebay.Error, match="another store has opened rank 0"):
        first.put(hashes(2), [2])
    first.close()
    second.get(hashes(1), [3]).wait()
    with pytest.raises(ValueError, match="no room"):
        client.kv_store("data", caches, model="m", ranks=1000)


def test_a_store_has_at_most_4096_ranks(device):
    caches = [torch.ones(1, 8, device=device)]
    with forebay.loopback({"v": "128MiB"}, cores=1) as service, service.attach(device=device) as client:
        with pytest.raises(ValueError, match="among 4097, of at most 4096"):
            client.kv_store("v", caches, model="m", ranks=4097)
        with client.kv_store("v", caches, model="m", rank=4095, ranks=4096) as store:
            store.put(hashes(1), [0]).wait()
            assert store.lookup(hashes(1)) == 1


def test_the_stored_format_is_the_documented_one(client, device):
    cache = torch.tensor([[3, 0]], dtype=torch.int32, device=device)
    with client.kv_store("small", [cache], model="m", layout="l", rank=1, ranks=2) as store:
        store.put([b"h"], [0])
    stored, start = client.read_into("small", bytearray(1 << 20)), 4096 + 520_192
    assert struct.unpack_from("<8sIIQ", stored) == (b"FOREBAYK", 1, 2, 520_192)
    assert struct.unpack_from("<8sQQ", stored, start) == (b"FOREBAYP", 8, 123)
    slot = start + 4096 + 8192
    assert struct.unpack_from("<2i", stored, slot) == (3, 0)
    weight = (slot // 4 + 1) * 0x9E3779B97F4A7C15 % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        weight = (weight ^ weight >> shift) * factor % 2**64
    key = hashlib.blake2b(b'["m","l",1,2,1,[["int32",[2]]]]\0h', digest_size=32).digest()
    assert struct.unpack_from("<32sQQ", stored, start + 4096) == (key, 3 * weight % 2**64, 1)


RANK = """
import os, sys, numpy as np, forebay
control, device, rank, step = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
expected = np.random.default_rng(rank).integers(1 << 30, size=(40, 4096), dtype=np.int32)
cache = expected.copy() if step == "put" else np.zeros_like(expected)
if device != "cpu":
    import torch
    cache = torch.from_numpy(cache).to(device)
hashes = [bytes([number]) for number in range(40)]
with forebay.attach(control, "t", device=device) as client:
    print("attached", flush=True)
    sys.stdin.read()
    store = client.kv_store("data", [cache], model="m", rank=rank, ranks=8)
    if step == "put":
        for first in range(0, 40, 10):
            store.put(hashes[first : first + 10], range(first, first + 10)).wait()
        if rank % 2:
            os._exit(0)
    else:
        assert store.lookup(hashes) == 40
        store.get(hashes, range(40)).wait()
        assert cache.tolist() == expected.tolist()
"""


def test_eight_ranks_at_once_survive_their_restart_and_the_services(daemon, device):
    def run_ranks(step):
        commands = [[sys.executable, "-c", RANK, daemon.control, device, str(rank), step] for rank in range(8)]
        ranks = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for command in commands]
        attached = [process.stdout.readline() for process in ranks]
        for process in ranks:
            process.stdin.close()
            process.stdout.close()
        assert (attached, [process.wait() for process in ranks]) == ([b"attached\n"] * 8, [0] * 8)

    # Every other rank dies without closing its store.
    run_ranks("put")
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    daemon.start()
    run_ranks("get")


def test_a_get_into_overlapping_places_is_refused_and_drops_nothing(client, caches):
    with client.kv_store("small", caches, model="m") as store:
        store.put(hashes(1, 2), [0, 1])
        with pytest.raises(ValueError, match="overlap"):
            store.get(hashes(1, 2), [5, 5])
        store.get(hashes(1, 2), [5, 6]).wait()


@pytest.mark.parametrize("ending", ["client.flush('small'); os._exit(0)", "pass"])
def test_a_put_that_nobody_waited_for_outlives_its_process(service, ending):
    script = f"""
import os, forebay, numpy
client = forebay.attach({service.control!r}, {service.tenant!r}, device="cpu")
store = client.kv_store("small", [numpy.ones((4, 4096), "uint8")], model="m")
store.put([b"block"], [0])
{ending}"""
    subprocess.run([sys.executable, "-c", script], check=True)
    with service.attach(device="cpu") as client:
        assert client.kv_store("small", [np.ones((4, 4096), "uint8")], model="m").lookup([b"block"]) == 1
