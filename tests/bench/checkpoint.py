"""The suite of distributed checkpoints. It imports PyTorch and the package only when it runs."""

import importlib.util
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from compare import Bench, Failure, Sample, Skip
from service import TENANT, service, top_cores, volume

MOST_CORES = 14
OURS, THEIRS = "Forebay: GCM in RAM", "FileSystemWriter and reader: /dev/shm"


def suite(bench: Bench) -> None:
    """torch.distributed.checkpoint on one rank, beside PyTorch's files in RAM. It needs the Python package."""
    for package in ("torch", "forebay"):
        if not importlib.util.find_spec(package):
            raise Skip(f"the Python package {package} is not installed")
    import torch
    from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

    import forebay
    from forebay.checkpoint import Reader, Writer

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    cores = max(min(MOST_CORES, len(os.sched_getaffinity(0)) - 2), 1)
    document = TENANT + volume("data", "ram:", "aes-256-gcm", size=2 * bench.size_bytes + (64 << 20))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with (
        service(bench, document, top_cores(cores)) as served,
        forebay.attach(served.control, "bench", device=device) as client,
    ):
        state = _weights(bench.size_bytes, device)
        url = "forebay://data/step"

        def ours() -> Sample:
            sample = _round_trip(state, partial(Writer, url, client), partial(Reader, url, client))
            client.remove_files("data", "step")
            return sample

        def theirs() -> Sample:
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                return _round_trip(state, partial(FileSystemWriter, folder), partial(FileSystemReader, folder))

        # The first run of each loads code, and the volume's first takes its RAM.
        ours(), theirs()
        place = f"{torch.cuda.get_device_name()}, {client.path} path" if device == "cuda" else "CPU lanes"
        title = f"A checkpoint of {len(state)} tensors, {place}, service cores: {cores}"
        found = bench.compare(title, {OURS: ours, THEIRS: theirs})
    if device == "cpu":
        bench.skipped.append("the targets of the suite checkpoint, since they are for a GPU")
        return
    for step in ("Save", "Load"):
        bench.at_least(f"{step} of a checkpoint, against PyTorch's", found.ratio(OURS, THEIRS, f"{step}, GB/s"), 3)


def _weights(size_bytes: int, device: str) -> dict[str, Any]:
    """In the shapes of a decoder's 32 layers, as wide as fits."""
    import torch

    heights = {"q": 1, "k": 0.25, "v": 0.25, "o": 1, "gate": 3.5, "up": 3.5, "down": 3.5}
    width = int((size_bytes / 2 / 32 / sum(heights.values())) ** 0.5) // 64 * 64
    shapes = {name: [int(height * width), width] for name, height in heights.items()} | {"norm": [width]}
    return {
        f"layers.{layer}.{name}": torch.randn(shape, dtype=torch.bfloat16, device=device)
        for layer in range(32)
        for name, shape in shapes.items()
    }


def _round_trip(state: dict[str, Any], writer: Callable[[], Any], reader: Callable[[], Any]) -> Sample:
    import torch
    from torch.distributed.checkpoint.state_dict_loader import load
    from torch.distributed.checkpoint.state_dict_saver import save

    def await_gpu() -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def rate(step: Callable[[], object]) -> float:
        await_gpu()
        began = time.perf_counter()
        step()
        await_gpu()
        return float(sum(tensor.nbytes for tensor in state.values())) / (time.perf_counter() - began) / 1e9

    loaded = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    sample = {
        "Save, GB/s": rate(lambda: save(state, storage_writer=writer())),
        "Load, GB/s": rate(lambda: load(loaded, storage_reader=reader())),
    }
    if not all(torch.equal(loaded[key], tensor) for key, tensor in state.items()):
        raise Failure("a checkpoint has loaded other values than were saved")
    return sample
