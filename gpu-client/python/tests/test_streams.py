"""What only a GPU has: streams, graphs and other work that runs alongside."""

import gc
import json
import signal
import subprocess
import sys
import time
import weakref

import pytest
import torch

import forebay


@pytest.fixture
def device(gpu):
    return gpu


@pytest.fixture
def table(client):
    table = torch.randn(4096, 96)
    client.write_from("data", table)
    return table.to(client.device)


def test_calls_keep_their_place_on_the_stream_and_do_not_wait(daemon, gpu):
    with daemon.attach() as client, torch.cuda.stream(torch.cuda.Stream()):
        assert client.device == gpu
        source, out = torch.zeros(1 << 18, device=gpu), client.empty(1 << 18, torch.float32)

        def round_trip():
            source.add_(1)
            client.write_from("data", source)
            source.add_(1)
            return client.read_into("data", out).add_(10)

        # PyTorch loads its kernels lazily, which would wait for ours.
        assert (round_trip() == 11).all()
        daemon.process.send_signal(signal.SIGSTOP)
        round_trip()
        assert not torch.cuda.current_stream().query()
        daemon.process.send_signal(signal.SIGCONT)
        assert (out == 13).all()


def test_a_named_stream_is_used_and_holds_its_tensor(client, table):
    stream, source = torch.cuda.Stream(), table + 1
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
    client.write_from("data", source, stream=stream)
    del source
    torch.zeros_like(table)
    assert torch.equal(client.read_into("data", torch.empty(table.shape)), table.cpu() + 1)


def test_a_failure_is_raised_by_the_next_call_or_by_close(client, gpu):
    bad, out = torch.tensor([-1], device=gpu), torch.zeros(1, 4, device=gpu)
    for later in (lambda: client.read_into("data", out), client.close):
        client.gather("data", bad, out)
        torch.cuda.synchronize()
        with pytest.raises(IndexError, match="data"):
            later()


def test_tensors_on_other_devices_are_refused(client, service, gpu):
    with pytest.raises(ValueError, match="indices are on cpu"):
        client.gather("data", torch.tensor([0]), torch.zeros(1, 4, device=gpu))
    with service.attach(device="cpu") as other, pytest.raises(ValueError, match="not the client's"):
        other.read_into("data", torch.zeros(4, device=gpu))


# The longer calls have more parts than lanes, and more indices than the moving kernel checks itself.
@pytest.mark.parametrize("count", [500, 40_000])
def test_a_graph_replays_with_new_indices_and_reports_bad_ones(client, table, gpu, count):
    indices, graph = torch.zeros(count, dtype=torch.int64, device=gpu), torch.cuda.CUDAGraph()
    client.read_into("data", torch.empty(4, device=gpu))
    with torch.cuda.graph(graph):
        doubled = client.gather("data", indices, client.empty((count, 96), torch.float32), rows=4096) * 2
        client.write_from("files", doubled, 3)
        back = client.read_into("files", torch.empty_like(doubled), 3)
        for forbidden in (client.synchronize, lambda: client.read_into("data", bytearray(1))):
            with pytest.raises(ValueError, match="capture"):
                forbidden()
    for _ in range(3):
        indices.random_(4096)
        graph.replay()
        assert torch.equal(back, table[indices] * 2)
        indices[7] = 4096
        graph.replay()
        with pytest.raises(IndexError, match="position 7"):
            client.synchronize()


def test_a_failed_replay_stops_later_ones_until_it_is_raised(client, table, gpu):
    indices, graph = torch.tensor([1, 4096], device=gpu), torch.cuda.CUDAGraph()
    out = torch.zeros(2, 96, device=gpu)
    with torch.cuda.graph(graph):
        client.gather("data", indices, out, rows=4096)
    graph.replay()
    indices[1] = 2
    graph.replay()
    assert not out.any()
    with pytest.raises(IndexError, match="position 1"):
        client.synchronize()
    graph.replay()
    assert torch.equal(out, table[1:3])


def test_a_pinned_tensor_is_written_after_its_copy(client, table):
    pinned = torch.zeros(table.shape).pin_memory()
    torch.cuda._sleep(200_000_000)
    client.write_from("files", pinned.copy_(table, non_blocking=True))
    assert torch.equal(client.read_into("files", torch.empty(table.shape)), table.cpu())


def test_a_graph_keeps_its_tensors_for_as_long_as_it_lives(client, table):
    source, graph = client.register(table + 1), torch.cuda.CUDAGraph()
    memory = weakref.ref(source.untyped_storage())
    with torch.cuda.graph(graph):
        client.write_from("files", source)
    del source
    client.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    graph.replay()
    assert torch.equal(client.read_into("files", torch.empty(table.shape)), table.cpu() + 1)
    assert memory()
    del graph
    while memory():
        client.synchronize()
        time.sleep(0.01)


def test_an_attachment_goes_with_the_last_graph_of_its_closed_client(service, gpu):
    def attachments():
        command = [sys.executable, "-m", "forebay", "status", "--json", "--control", service.control]
        return len(json.loads(subprocess.check_output(command))["attachments"])

    out, graph = torch.ones(1000, device=gpu), torch.cuda.CUDAGraph()
    with service.attach() as client, torch.cuda.graph(graph):
        client.read_into("data", out)
    del client
    gc.collect()
    del graph
    while attachments():
        service.attach().close()


def test_transfers_run_beside_a_matrix_product(client, table, gpu):
    matrix, side = torch.randn(8192, 8192, dtype=torch.bfloat16, device=gpu), torch.cuda.Stream()
    expected, indices = matrix @ matrix, torch.randint(4096, (20, 50_000), device=gpu)
    outs = torch.empty(20, 50_000, 96, device=gpu)
    torch.cuda.synchronize()
    for step in range(20):
        with torch.cuda.stream(side):
            for _ in range(10):
                product = matrix @ matrix
        client.gather("data", indices[step], outs[step])
    client.synchronize()
    side.synchronize()
    assert torch.equal(outs, table[indices])
    assert torch.equal(product, expected)


def test_cupy_arrays_use_cupys_stream(client, table):
    cupy = pytest.importorskip("cupy", reason="the test of CuPy's arrays, since CuPy is not installed")
    with cupy.cuda.Stream(non_blocking=True):
        out = client.register(cupy.zeros((3, 96), cupy.float32))
        rows = client.gather("data", cupy.asarray([5, 0, 9]), out).get()
    assert (rows == table[[5, 0, 9]].cpu().numpy()).all()


def test_another_signal_ends_only_the_wait(daemon, gpu):
    def interrupt(*_):
        raise TimeoutError

    with daemon.attach() as client:
        out = torch.ones(4, device=gpu)
        daemon.process.send_signal(signal.SIGSTOP)
        client.read_into("data", out)
        before = signal.signal(signal.SIGUSR1, interrupt)
        with subprocess.Popen(["sh", "-c", "sleep 0.3; kill -USR1 $PPID"]), pytest.raises(TimeoutError):
            client.synchronize()
        signal.signal(signal.SIGUSR1, before)
        daemon.process.send_signal(signal.SIGCONT)
    assert not out.any()
    with pytest.raises(forebay.Error, match="closed"):
        client.synchronize()
