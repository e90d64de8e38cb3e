"""Reads, writes, gathers and scatters, and what they make of bad input."""

import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import forebay
from python_support import OnlyDLPack


def stored(client, volume, nbytes):
    return client.read_into(volume, torch.empty(nbytes, dtype=torch.uint8))


@pytest.mark.parametrize("registered", [False, True])
def test_any_offset_and_length_moves_exactly_its_bytes(client, device, noise, registered):
    model = noise(5 << 20)
    client.write_from("data", model)
    memory = (
        client.empty(4 << 20, torch.uint8) if registered else torch.empty(4 << 20, dtype=torch.uint8, device=device)
    )
    for offset, skip, size in [
        (0, 0, 0),
        (1, 3, 1),
        (4095, 0, 2),
        (8, 0, 131072),
        (4090, 4, 131073),
        (7, 1, 3_000_001),
    ]:
        before = noise(len(memory))
        memory.copy_(before)
        client.write_from("data", memory[skip : skip + size], offset)
        model[offset : offset + size] = before[skip : skip + size]
        client.read_into("data", memory[skip : skip + size], offset + 5)
        before[skip : skip + size] = model[offset + 5 : offset + 5 + size]
        assert torch.equal(memory.cpu(), before)
    client.flush("data")
    assert torch.equal(stored(client, "data", len(model)), model)


def test_every_kind_of_tensor_is_taken(client, device):
    values = torch.arange(24, dtype=torch.float32).reshape(2, 3, 4)
    there = values.to(device)
    for source in [torch.nn.Parameter(there), OnlyDLPack(there), values.numpy(), values.numpy().tobytes()]:
        client.write_from("data", bytes(96))
        client.write_from("data", source)
        assert client.read_into("data", bytearray(96)) == values.numpy().tobytes()
    out = torch.zeros_like(there)
    client.read_into("data", OnlyDLPack(out[1:]), 48)
    assert torch.equal(out[1], there[1])
    assert not out[0].any()
    assert client.read_into("data", client.empty((), torch.float32), 20).item() == 5
    assert client.read_into("data", client.empty(2, np.float32), 8).tolist() == [2, 3]


@pytest.mark.parametrize(("row_bytes", "count"), [(1, 300), (100, 1000), (4096, 300), (5001, 70), (300_001, 5)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gather_and_scatter_match_indexing(client, device, noise, row_bytes, count, dtype):
    table, guard = noise(2 * count, row_bytes), noise(11)
    client.write_from("data", torch.cat([guard, table.flatten(), guard]))
    distinct, source = torch.randperm(2 * count)[:count], noise(count, row_bytes)
    client.scatter("data", distinct.to(device, dtype), source.to(device), 11, rows=len(table))
    table[distinct] = source
    indices = torch.randint(2 * count, (count, 2))
    out = client.gather("data", indices.to(device, dtype), client.empty((count, 2, row_bytes), torch.uint8), 11)
    assert torch.equal(out.cpu(), table[indices])
    assert torch.equal(stored(client, "data", table.numel() + 22), torch.cat([guard, table.flatten(), guard]))
    client.gather("data", indices[:0].to(device), out[:0])


@pytest.mark.parametrize("bad", [-1, 10, 1 << 62])
def test_an_index_out_of_range_raises_once_and_moves_nothing(client, device, bad):
    indices, rows = torch.tensor([1, 2, bad, 3], device=device), torch.ones(4, 8, device=device)
    for call in (client.gather, client.scatter):
        with pytest.raises(IndexError, match='position 2 is outside the 10 rows of a table in volume "data"'):  # noqa: PT012
            call("data", indices, rows, rows=10)
            client.synchronize()
        client.synchronize()
    assert rows.all()
    assert not stored(client, "data", 4096).any()


def test_bad_arguments_are_refused_at_once(client, device):
    ones, indices = torch.ones(4, 8, device=device), torch.zeros(4, dtype=torch.int64, device=device)
    shrunk, frozen = ones.clone(), np.frombuffer(bytes(8))
    shrunk.untyped_storage().resize_(0)
    cases = [
        (ValueError, "not contiguous", lambda: client.write_from("small", ones.T)),
        (ValueError, "not contiguous", lambda: client.write_from("small", OnlyDLPack(ones[:, ::2]))),
        (ValueError, "not contiguous", lambda: client.write_from("small", np.ones((4, 4))[:, 0])),
        (ValueError, "not contiguous", lambda: client.write_from("small", ones.to_sparse())),
        (ValueError, "meta", lambda: client.read_into("small", ones.to("meta"))),
        (ValueError, "no memory", lambda: client.read_into("small", shrunk)),
        (ValueError, "read-only", lambda: client.read_into("small", frozen)),
        (ValueError, "read-only", lambda: client.read_into("small", b"12345678")),
        (ValueError, "Python objects", lambda: client.read_into("small", np.array([None]))),
        (TypeError, "not list", lambda: client.write_from("small", [1])),
        (ValueError, "offset must be", lambda: client.write_from("small", ones, -1)),
        (ValueError, "do not fit in volume 'small'", lambda: client.write_from("small", ones, (1 << 20) - 127)),
        (ValueError, "do not fit", lambda: client.scatter("small", indices, ones, rows=1 << 62)),
        (ValueError, "int32 or int64", lambda: client.scatter("small", indices.float(), ones)),
        (TypeError, "None", lambda: client.scatter("small", None, ones)),
        (ValueError, "must start with", lambda: client.scatter("small", indices[:3], ones)),
        (ValueError, "own indices", lambda: client.gather("small", indices, indices)),
        (ValueError, "cuda:7 is not the client's", lambda: client.load_safetensors("small", device="cuda:7")),
        (forebay.Error, 'no volume "absent"', lambda: client.read_into("absent", ones)),
    ]
    for kind, words, call in cases:
        with pytest.raises(kind, match=words):
            call()
    assert ones.all()
    assert not stored(client, "small", 1 << 20).any()


def test_bad_options_are_refused(service):
    for options in ({"device": "tpu"}, {"path": "fast"}, {"deadline": -1}, {"deadline": 0.01}, {"queues": -1}):
        with pytest.raises(ValueError, match=r"must|outside"):
            service.attach(**options)
    with pytest.raises(forebay.Error, match="no GPU can be used"):
        service.attach(device=99)
    with pytest.raises(forebay.Error, match="stranger"):
        forebay.attach(service.control, "stranger")


def test_a_registration_ends_with_its_memory(client):
    views = [client.empty(16, torch.uint8).detach()[8:] for _ in range(255 - (client.path == "direct"))]
    client.register(views[0])
    with pytest.raises(ValueError, match="at most 255 buffers"):
        client.empty(16, torch.uint8)
    client.read_into("data", views.pop())
    client.synchronize()
    gc.collect()
    client.empty(16, torch.uint8)


def test_a_failure_names_the_volume_and_the_cause(daemon, device):
    ones = torch.ones(8, device=device)
    client = daemon.attach(device=device, deadline=2)
    assert client.volumes()["lent"].read_only
    with pytest.raises(forebay.Error, match=r'volume "lent" failed: .*write protected'):  # noqa: PT012
        client.write_from("lent", ones)
        client.synchronize()
    client.write_from("data", ones)
    client.synchronize()
    daemon.kill()
    with pytest.raises(forebay.Error, match=r'volume "data" failed: .*attach again'), client:
        client.read_into("data", ones)


def test_a_waiting_call_lets_other_threads_run(daemon):
    with daemon.attach(device="cpu") as client:
        daemon.process.send_signal(signal.SIGSTOP)
        # Only a thread that gets the GIL can end the wait.
        threading.Timer(0.3, daemon.process.send_signal, [signal.SIGCONT]).start()
        assert not stored(client, "data", 8).any()


def test_threads_share_a_client(client, device):
    def work(number):
        for step in range(10):
            values = torch.full((5000,), number * 100 + step, device=device)
            client.write_from("data", values, number * 40_000)
            assert torch.equal(client.read_into("data", torch.empty_like(values), number * 40_000), values)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_use_after_close_raises(client, device):
    tensor = client.empty(8, torch.float32)
    client.close()
    client.close()
    for call in (client.read_into, client.write_from):
        with pytest.raises(forebay.Error, match="closed"):
            call("data", tensor)
    for call in (client.synchronize, client.volumes, lambda: client.files("files"), lambda: client.register(tensor)):
        with pytest.raises(forebay.Error, match="closed"):
            call()
    assert tensor.fill_(2).sum() == 16
