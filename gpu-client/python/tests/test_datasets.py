"""What a data loader needs: batches of samples, copies of a client in other processes, and waits that cost no core."""

import multiprocessing
import os
import pickle
import resource
import time

import numpy as np
import pytest
import torch

import forebay

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_files_and_ranges_of_any_length_come_in_one_call(client, device, noise, tmp_path):
    samples = {f"{size}": noise(size).numpy().tobytes() for size in (0, 1, 4095, 4097, 300_001)}
    for name, sample in samples.items():
        (tmp_path / name).write_bytes(sample)
    client.put_files("files", tmp_path, "set")
    files = [client.files("files")[f"set/{name}"] for name in samples]
    found = client.read_many([*files, (files[-1], 7, 200_000), files[1]])
    assert {str(sample.device) for sample in found} == {device}
    expected = [*samples.values(), samples["300001"][7:200_007], samples["1"]]
    assert [sample.cpu().numpy().tobytes() for sample in found] == expected

    client.write_from("data", b"0123456789")
    ranges, out = [("data", 8, 2), ("data", 1, 3)], bytearray(b"------")
    assert [bytes(sample) for sample in client.read_many(ranges, framework="numpy")] == [b"89", b"123"]
    assert ([bytes(sample) for sample in client.read_many(ranges, out)], out) == ([b"89", b"123"], b"89123-")
    assert client.read_many([]) == []
    for kind, words, sources, out in [
        (ValueError, "one volume", [files[1], ("data", 0, 1)], None),
        (ValueError, "do not fit in file", [(files[1], 1, 1)], None),
        (ValueError, "length must be", [("data", 0, -1)], None),
        (ValueError, "at least 5 bytes", ranges, bytearray(4)),
        (ValueError, "flat tensor", ranges, torch.empty(8)),
        (ValueError, "read-only", ranges, bytes(8)),
        (TypeError, "a source must be", ["set/1"], None),
    ]:
        with pytest.raises(kind, match=words):
            client.read_many(sources, out)
    client.remove_files("files", "set/1")
    with pytest.raises(FileNotFoundError):  # noqa: PT012
        client.read_many(files)
        client.synchronize()


def test_a_forked_child_attaches_by_itself_and_leaves_its_parent_alone(service, device):
    client = service.attach(device=device)
    array = client.empty(4, np.uint8)
    client.save_safetensors("files", "m", {"w": np.arange(3)})
    file, store = client.safe_open("files", "m", "numpy"), client.kv_store("small", [np.ones((2, 8))], model="m")
    if (child := os.fork()) == 0:
        try:
            assert file.get_tensor("w").tolist() == [0, 1, 2]
            client.write_from("data", b"kid!")
            assert (bytes(client.read_into("data", array)), client.device) == (b"kid!", "cpu")
            with pytest.raises(forebay.Error, match="before a fork"):
                store.lookup([b"h"])
            for closable in (file, store, client, service):
                closable.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with client, file:
        assert bytes(client.read_into("data", torch.empty(4, dtype=torch.uint8, device=device)).tolist()) == b"kid!"
        assert (file.get_tensor("w").tolist(), store.lookup([b"h"])) == ([0, 1, 2], 0)


def test_a_pickled_client_finds_its_service_from_another_folder(daemon, monkeypatch):
    monkeypatch.chdir(daemon.folder)
    with forebay.attach("unix:state/control.sock", "t", device="cpu") as client:
        client.write_from("data", b"here")
        monkeypatch.chdir("/")
        with pickle.loads(pickle.dumps(client)) as copy:
            assert copy.read_into("data", bytearray(4)) == b"here"
            with pytest.raises(ValueError, match="attach in this process"):
                copy.load_safetensors("data", device="cuda:0")
        assert client.read_into("data", bytearray(4)) == b"here"
    with pytest.raises(forebay.Error, match="closed"):
        pickle.loads(pickle.dumps(client)).volumes()


def test_a_worker_flushes_its_writes_as_it_ends(daemon):
    with daemon.attach(device="cpu") as client:
        before = daemon.counter("metadata_ops")
        worker = multiprocessing.get_context("fork").Process(target=client.write_from, args=("data", b"kept"))
        worker.start()
        worker.join()
        assert (worker.exitcode, daemon.counter("metadata_ops")) == (0, before + 1)


def test_a_throttled_client_sleeps(daemon):
    """The bound is on wake-ups for each second, which a slow machine only lowers."""
    daemon.limit("limit = { bandwidth = '4MiB/s' }")
    with daemon.attach(device="cpu") as client:
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw, time.monotonic()
        client.read_into("data", bytearray(8 << 20))
        wake_ups = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
    assert wake_ups < 3000 * max(time.monotonic() - began, 1)
