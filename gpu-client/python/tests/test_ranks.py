"""Several ranks, and the workers of data loaders. Each test runs this file as a program, on the CPU."""

import multiprocessing
import os
import runpy
import signal
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import forebay


def run(daemon, scenario):
    """This process may have started CUDA, so another forks the scenarios. It imports PyTorch once for all ranks."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.tensor", "forebay.checkpoint"])
    given = {"control": daemon.control, "scenario": scenario.__name__}
    process = context.Process(target=runpy.run_path, args=(__file__, {"given": given}, "__main__"))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0


def begin(control, scenario):
    os.environ.update(FOREBAY_CONTROL=control, FOREBAY_TENANT="t", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    globals()[scenario]()


def on_ranks(count, work):
    def join(rank):
        dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), count, rank)
        work()
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(join, nprocs=count, start_method="fork")


def weights():
    generator = torch.Generator().manual_seed(1)
    shapes = {"rows": (7, 1500), "columns": (5, 3001), "cube": (3, 4, 2100), "narrow": (50, 7), "one": (1,)}
    return {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}


def reshard():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    from forebay.checkpoint import DeviceStager, Reader, Writer

    url = "forebay://data/step"

    def spread(axes, scale):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        places = [Replicate() if axis is None else Shard(axis) for axis in axes]
        pairs = zip(weights().items(), places, strict=True)
        return {key: distribute_tensor(scale * tensor, mesh, [place]) for (key, tensor), place in pairs}

    def save():
        state = spread([0, 1, 1, 1, None], 1) | {"step": 7}
        dcp.async_save(state, storage_writer=Writer(url), async_stager=DeviceStager()).result()

    def die_while_saving():
        class Dying(Writer):
            def finish(self, *args, **kwargs):
                os.kill(os.getpid(), signal.SIGKILL)

        dcp.save(spread([0] * 5, 2) | {"step": 8}, storage_writer=Dying(url))

    def load():
        for axes in ([0, 1, 1, 1, 0], [1, 0, 2, 0, None]):
            state = spread(axes, 0) | {"step": 0}
            dcp.load(state, storage_reader=Reader(url))
            assert state["step"] == 7
            for key, tensor in weights().items():
                assert torch.equal(state[key].full_tensor(), tensor), key

    on_ranks(2, save)
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="SIGKILL"):
        on_ranks(1, die_while_saving)
    on_ranks(3, load)


def test_two_ranks_save_and_three_load_though_a_later_save_was_killed(daemon):
    run(daemon, reshard)
    with daemon.attach(device="cpu") as client:
        assert list(client.files("data")) == ["step/.metadata", "step/0.distcp", "step/1.distcp", "step/objects.distcp"]


def share():
    def load():
        group = dist.group.WORLD
        with forebay.attach() as client:
            found = client.load_safetensors("data", "m", group=group)
            assert found.pop("large").sum() == 1 << 20
            assert all(torch.equal(found[key], tensor) for key, tensor in weights().items())
            with pytest.raises(FileNotFoundError if group.rank() == 2 else forebay.Error, match="absent"):
                client.load_safetensors("data", "absent" if group.rank() == 2 else "m", group=group)
            with pytest.raises(KeyError if group.rank() == 2 else forebay.Error, match="absent"):
                client.load_safetensors("data", "m", keys=["absent" if group.rank() == 2 else "one"], group=group)
            with pytest.raises(TypeError, match="must be a process group"):
                client.load_safetensors("data", "m", group=dist.GroupMember.NON_GROUP_MEMBER)
            with client.safe_open("data", "m", "numpy") as file:
                ((_, narrow), (_, one)) = file.tensors(["one", "narrow"], buffer_bytes=1, group=group)
                assert (narrow.tolist(), one.tolist()) == (found["narrow"].tolist(), found["one"].tolist())
                with pytest.raises(ValueError, match="must have the same files"):
                    next(file.tensors(["one" if group.rank() else "rows"], group=group))
                if group.rank() == 1:
                    file.close()
                with pytest.raises(forebay.Error, match="closed" if group.rank() == 1 else "rank 1 .*closed"):
                    next(file.tensors(["one"], group=group))

    on_ranks(3, load)


def test_the_ranks_of_a_group_read_each_byte_once_between_them(daemon):
    tensors = weights() | {"large": torch.ones(1 << 20)}
    with daemon.attach(device="cpu") as client:
        client.save_safetensors("data", "m", tensors)
    before = daemon.counter("read_bytes")
    run(daemon, share)
    # Each rank also reads the first 64 KiB, up to four times, for the header.
    extra = daemon.counter("read_bytes") - before - sum(tensor.nbytes for tensor in tensors.values())
    assert 0 < extra < 3 * 5 * (64 << 10)


class Samples(torch.utils.data.Dataset):
    def __init__(self, client):
        self.client, self.files = client, list(client.files("data").values())

    def __len__(self):
        return len(self.files)

    def __getitems__(self, indices):
        return [sample.view(torch.float32) for sample in self.client.read_many(self.files[at] for at in indices)]


def train():
    import fsspec

    inputs, truth = torch.randn(64, 3, generator=torch.Generator().manual_seed(1)), torch.tensor([1.0, -2.0, 3.0])
    rows = torch.column_stack([inputs, inputs @ truth])
    fsspec.filesystem("forebay").pipe({f"data/{at}": row.numpy().tobytes() for at, row in enumerate(rows)})
    for method in ("fork", "spawn"):
        options = {"num_workers": 2 if method == "fork" else 1, "multiprocessing_context": method}
        loader = torch.utils.data.DataLoader(Samples(forebay.attach()), 8, persistent_workers=True, **options)
        weight = torch.zeros(3, requires_grad=True)
        for batch in (batch for _ in range(8) for batch in loader):
            loss = (batch[:, :3] @ weight - batch[:, 3]).square().mean()
            weight.data -= 0.2 * torch.autograd.grad(loss, weight)[0]
        assert torch.allclose(weight, truth, atol=1e-3), (method, weight)


def test_a_data_loader_with_workers_trains_from_a_volume(daemon):
    run(daemon, train)


if __name__ == "__main__":
    begin(**globals()["given"])
