"""Failures that could pass unseen: behind another call, in another thread, in autograd, at Ctrl-C and at the end."""

import contextlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import forebay


@contextlib.contextmanager
def ctrl_c(after_seconds):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(after_seconds, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


def script(text, *args):
    return subprocess.run([sys.executable, "-c", text, *map(str, args)], capture_output=True, text=True, check=False)


def test_a_row_that_is_named_twice_gets_its_last_source(client, device, noise):
    for row_bytes, count in [(384, 3000), (6144, 64), (200_000, 16)]:
        indices, source = (noise(count) % 5).long(), noise(count, row_bytes)
        client.scatter("data", indices.to(device), source.to(device))
        expected = client.read_into("data", np.empty((5, row_bytes), np.uint8)).copy()
        found = expected.copy()
        expected[indices.numpy()] = source.numpy()
        assert (found == expected).all()


def test_autograd_learns_that_a_read_has_changed_a_tensor(client, device):
    weight, rows = torch.ones(1, device=device, requires_grad=True), torch.ones(2, 1, device=device)
    first = torch.zeros(2, dtype=torch.int64, device=device)
    store = client.kv_store("small", [rows], model="m")
    store.put([b"h"], [0]).wait()
    for refill in (
        lambda: client.read_into("data", rows[1]),
        lambda: client.gather("data", first, rows),
        lambda: store.get([b"h"], [1]).wait(),
    ):
        loss = (rows * weight).sum()
        refill()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    loss = (rows * weight).sum()
    client.write_from("data", rows)
    loss.backward()

    with pytest.raises(ValueError, match="detach"):
        client.read_into("data", rows * weight)
    client.read_into("data", weight[:1])
    with torch.inference_mode():
        client.read_into("data", torch.empty(1, device=device))


def test_a_registered_cpu_tensor_keeps_its_memory(service):
    with service.attach(device="cpu") as client:
        with pytest.raises(RuntimeError, match="not resizable"):
            client.empty(8, torch.float32).resize_(1 << 20)
        with pytest.raises(ValueError, match="cannot resize"):
            client.empty(8, np.float32).resize(1 << 20, refcheck=False)


def test_ctrl_c_leaves_a_call_to_a_service_that_stands_still(daemon):
    with daemon.attach(device="cpu", deadline=3600) as client:
        out = np.ones(1 << 20, np.uint8)
        for call in (lambda: client.read_into("data", out), lambda: client.flush("data"), client.volumes):
            daemon.process.send_signal(signal.SIGSTOP)
            with ctrl_c(0.2):
                call()
            daemon.process.send_signal(signal.SIGCONT)
            assert client.read_into("data", bytearray(b"x")) == b"\0"
        # The answer came after the call had raised, and so was not delivered.
        assert out.all()


def test_ctrl_c_leaves_a_with_block_whose_service_stands_still(daemon, device, caplog):
    client = daemon.attach(device=device, deadline=3600)
    ones = torch.ones(8, device=device)
    client.write_from("data", ones)
    client.synchronize()
    daemon.process.send_signal(signal.SIGSTOP)
    with ctrl_c(0.2), client:
        client.read_into("data", ones)
        client.synchronize()
    assert "writes may be lost" in caplog.text


def test_each_thread_gets_the_failure_of_its_own_flush(daemon, device):
    client = daemon.attach(device=device)
    client.write_from("data", torch.ones(8, device=device))
    client.synchronize()
    (daemon.folder / "data.img").unlink()
    while daemon.volume_status("data")["health"] != "failed":
        pass

    def flush(_):
        with pytest.raises(forebay.Error):
            client.flush("data")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(flush, range(100)))
    with contextlib.suppress(forebay.Error):
        client.close()


@pytest.mark.parametrize("call", ["load", "save", "put"])
def test_ctrl_c_stops_a_throttled_call_and_leaves_the_old_file_whole(daemon, device, call, tmp_path):
    old = torch.ones(3 << 20, dtype=torch.uint8, device=device)
    (tmp_path / "m").write_bytes(bytes(len(old)))
    with daemon.attach(device=device, queues=2, depth=32) as client:
        calls = {
            "load": lambda: client.load_safetensors("data", "m"),
            "save": lambda: client.save_safetensors("data", "m", {"w": old + 1}),
            "put": lambda: client.put_files("data", tmp_path / "m"),
        }
        client.save_safetensors("data", "m", {"w": old})
        name = "read_bytes" if call == "load" else "written_bytes"
        daemon.limit("limit = { bandwidth = '256KiB/s' }")
        before = daemon.counter(name)
        with ctrl_c(1):
            calls[call]()
        daemon.limit("")
        client.synchronize()
        assert daemon.counter(name) - before < len(old)
        assert torch.equal(client.load_safetensors("data", "m")["w"], old)
        client.save_safetensors("data", "m", {"w": old[:8]})


ENDINGS = """
import os, sys, torch, forebay
control, device, ending, victim = sys.argv[1:]
client = forebay.attach(control, "t", device=device, deadline=2)
client.write_from("data", torch.ones(8, device=device))
if victim != "0":
    client.synchronize()
    os.kill(int(victim), 9)
exec(ending)
"""


@pytest.mark.parametrize("ending", ["with client: pass", "del client", "pass"])
def test_every_end_of_a_client_flushes_and_tells_if_it_cannot(daemon, device, ending):
    before = daemon.counter("metadata_ops")
    done = script(ENDINGS, daemon.control, device, ending, 0)
    assert (done.returncode, daemon.counter("metadata_ops")) == (0, before + 1), done.stderr
    done = script(ENDINGS, daemon.control, device, ending, daemon.process.pid)
    assert done.returncode == (1 if "with" in ending else 120)
    assert 'writes may be lost, since the last flush of volume "data" failed' in done.stderr


class TestOnStreams:
    @pytest.fixture
    def device(self, gpu):
        return gpu

    @pytest.fixture
    def calls(self, client, gpu):
        """A gather that fails, a scatter of its buffer, and whether that has been written."""
        rows = torch.ones(2, 96, device=gpu)
        bad, good = torch.tensor([1, 5000], device=gpu), torch.tensor([0, 1], device=gpu)
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        return (
            lambda: client.gather("data", bad, rows, rows=1000),
            lambda: client.scatter("data", good, rows, rows=1000),
            lambda: any(client.read_into("data", bytearray(768))),
        )

    def test_a_failed_gather_never_feeds_a_scatter(self, client, calls):
        gather, scatter, is_written = calls
        torch.cuda._sleep(500_000_000)
        gather()
        scatter()
        with pytest.raises(IndexError):
            client.synchronize()
        assert not is_written()
        scatter()
        assert is_written()

    def test_another_thread_is_stopped_only_on_the_same_stream(self, client, calls):
        gather, scatter, is_written = calls

        def scatter_on(stream):
            with torch.cuda.stream(stream):
                scatter()
                return is_written()

        with ThreadPoolExecutor(1) as other:
            for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
                gather()
                result = other.submit(scatter_on, stream)
                if stream == torch.cuda.current_stream():
                    with pytest.raises(forebay.Error, match="an earlier call on its stream"):
                        result.result()
                    assert not other.submit(is_written).result()
                else:
                    assert result.result()
                    with pytest.raises(forebay.Error, match="another thread"):
                        other.submit(client.synchronize).result()
                with pytest.raises(IndexError):
                    client.synchronize()

    @pytest.mark.parametrize("captured", ["gather", "scatter", "both"])
    def test_graphs_stop_calls_and_are_stopped_by_them(self, client, calls, captured):
        gather, scatter, is_written = calls
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            if captured != "scatter":
                gather()
            if captured != "gather":
                scatter()
        torch.cuda._sleep(500_000_000)
        for step in {"gather": (graph.replay, scatter), "scatter": (gather, graph.replay)}.get(
            captured, [graph.replay]
        ):
            step()
        with pytest.raises(IndexError):
            client.synchronize()
        if captured == "scatter":
            with pytest.raises(forebay.Error, match="an earlier call on its stream"):
                client.synchronize()
        assert not is_written()
        (graph.replay if captured == "scatter" else scatter)()
        assert is_written()

    def test_a_replayed_scatter_ranks_its_new_indices(self, client, gpu):
        indices, graph = torch.zeros(500, dtype=torch.int32, device=gpu), torch.cuda.CUDAGraph()
        source = torch.arange(500, device=gpu)
        with torch.cuda.graph(graph):
            client.scatter("data", indices, source)
        expected = np.zeros(50, np.int64)
        for _ in range(3):
            indices.random_(50)
            graph.replay()
            expected[indices.cpu().numpy()] = np.arange(500)
            assert (client.read_into("data", np.empty_like(expected)) == expected).all()

    def test_a_replay_after_close_is_an_error(self, service, gpu):
        done = script(REPLAY, service.control, service.tenant)
        assert (done.stdout, done.returncode != 0) == ("closed\n", True)
        assert "replayed after its client was closed" in done.stderr

    def test_ctrl_c_stops_the_calls_that_it_waited_for_and_says_so(self, daemon, gpu):
        with daemon.attach(queues=2, depth=32) as client:
            out = torch.ones(8 << 20, dtype=torch.uint8, device=gpu)
            daemon.limit("limit = { bandwidth = '256KiB/s' }")
            client.read_into("data", out)
            with ctrl_c(0.5):
                client.synchronize()
            daemon.limit("")
            with pytest.raises(forebay.Error, match="interrupted"):
                client.synchronize()
            assert out.any()
            assert not client.read_into("data", out).any()

    def test_a_call_on_a_tensor_of_an_unknown_framework_waits(self, client, gpu):
        class Unknown:
            def __init__(self, tensor):
                self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

        out = Unknown(torch.ones(8, device=gpu))
        torch.cuda._sleep(500_000_000)
        client.read_into("data", out)
        assert torch.cuda.current_stream().query()


REPLAY = """
import sys, torch, forebay
out, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
with forebay.attach(*sys.argv[1:]) as client:
    with torch.cuda.graph(graph):
        client.read_into("data", out)
    graph.replay()
torch.cuda.synchronize()
print("closed", flush=True)
graph.replay()
print(out.cpu())
"""
