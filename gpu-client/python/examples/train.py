"""Trains a sharded model on samples in a volume, and saves it there. A second run resumes, on any number of ranks.

It takes the service and the tenant from FOREBAY_CONTROL and FOREBAY_TENANT, and uses GPUs if each rank can have one.
"""

import argparse
import os
import tempfile

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import forebay
from forebay.checkpoint import Reader, Writer


class Samples(torch.utils.data.Dataset):
    def __init__(self, volume):
        self.client = forebay.attach(device="cpu")
        self.files = [file for name, file in self.client.files(volume).items() if name.startswith("samples/")]

    def __len__(self):
        return len(self.files)

    def __getitems__(self, indices):
        samples = self.client.read_many(self.files[index] for index in indices)
        return [sample.view(torch.float32) for sample in samples]


def train(rank, ranks, volume, meeting_place):
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, meeting_place, rank=rank, world_size=ranks)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(device)
    fully_shard(model, mesh=dist.init_device_mesh(device, (ranks,)))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    url = f"forebay://{volume}/checkpoint"
    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True), epochs=0)
    if fsspec.filesystem("forebay").exists(url):
        dcp.load(state, storage_reader=Reader(url))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    samples = Samples(volume)
    sampler = torch.utils.data.DistributedSampler(samples)
    loader = torch.utils.data.DataLoader(samples, 16, sampler=sampler, num_workers=1, persistent_workers=True)
    for epoch in range(state["epochs"], state["epochs"] + 3):
        sampler.set_epoch(epoch)
        for batch in loader:
            batch = batch.to(device)
            loss = torch.nn.functional.mse_loss(model(batch[:, :8]), batch[:, 8:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch} on {ranks} ranks: loss {loss.item():.3f}", flush=True)

    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True), epochs=epoch + 1)
    dcp.save(state, storage_writer=Writer(url))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volume")
    parser.add_argument("--ranks", type=int, default=1, choices=range(1, 9))
    arguments = parser.parse_args()

    files = fsspec.filesystem("forebay")
    if not files.exists(f"{arguments.volume}/samples"):
        for number in range(96):
            inputs = torch.randn(8)
            sample = torch.cat([inputs, inputs.sum(0, keepdim=True)])
            files.pipe(f"{arguments.volume}/samples/{number}", sample.numpy().tobytes())

    # All ranks are on this machine.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    with tempfile.TemporaryDirectory() as folder:
        shared = arguments.ranks, arguments.volume, f"file://{folder}/store"
        torch.multiprocessing.start_processes(train, shared, arguments.ranks, start_method="fork")
