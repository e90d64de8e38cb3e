"""Storing, loading and saving a model, beside loaders that read it from a file in RAM."""

import filecmp
import importlib.util
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial

import safetensors.torch
import torch

from compare import Bench, Failure, Sample
from forebay import Client

from .timing import check_equal, median_seconds

Weights = dict[str, torch.Tensor]
NAME = "model.safetensors"
RANKS = 8
# The service trims a file that has been replaced, which would slow the next contender.
TRIM_SECONDS = 1
LOAD, INSTANT, SLICES, PUT = "Forebay: load", "InstantTensor", "Forebay: one of 8 ranks' columns", "Forebay: put_files"


def measure(bench: Bench, client: Client) -> None:
    weights = _weights()
    size_bytes = sum(tensor.nbytes for tensor in weights.values())
    columns = {key: tensor.chunk(RANKS, 1)[1] for key, tensor in weights.items() if tensor.ndim == 2}

    def load(loader: Callable[[], Weights], expected: Weights = weights) -> Sample:
        loaded = loader()
        for key, tensor in expected.items():
            check_equal(loaded.pop(key), tensor, "a load")
        # Each run allocates its tensors from the driver, as a program that has just started does.
        seconds = median_seconds(loader, 1, torch.cuda.empty_cache)
        return {"GB/s": sum(tensor.nbytes for tensor in expected.values()) / seconds / 1e9}

    def store(action: Callable[[], object]) -> Sample:
        seconds = median_seconds(action, 1)
        load(ours)
        time.sleep(TRIM_SECONDS)
        return {"GB/s": size_bytes / seconds / 1e9}

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = f"{folder}/{NAME}"
        safetensors.torch.save_file(weights, path)
        client.put_files("models", path)
        ours = partial(client.load_safetensors, "models", NAME)
        contenders = {
            LOAD: partial(load, ours),
            "safetensors: load_file": partial(load, partial(safetensors.torch.load_file, path, "cuda")),
            SLICES: partial(load, partial(ours, keys=list(columns), rank=1, ranks=RANKS, split=1), columns),
            "safetensors: those columns": partial(load, partial(_columns, path, list(columns)), columns),
            "Forebay: save": partial(store, partial(client.save_safetensors, "models", NAME, weights)),
            PUT: partial(store, partial(client.put_files, "models", path)),
            "A copy of the file, in RAM": partial(_copy, path),
        }
        if importlib.util.find_spec("instanttensor"):
            contenders[INSTANT] = partial(load, partial(_instant_tensor, path))
        else:
            bench.skipped.append("InstantTensor, since it is not installed")
        found = bench.compare(f"A model of {size_bytes / 1e9:.1f} GB in {len(weights)} tensors", contenders)
    if INSTANT in contenders:
        bench.at_least("Loading a model, to InstantTensor", found.ratio(LOAD, INSTANT, "GB/s"), 1.25)
    bench.at_least("One of 8 ranks' columns, GB/s", found.median(SLICES, "GB/s"), 8)
    bench.at_least("put_files, GB/s", found.median(PUT, "GB/s"), 10)


def _weights() -> Weights:
    """4.1 GB in the shapes of a decoder's layers."""
    shapes = {"q": [2048, 2048], "k": [512, 2048], "v": [512, 2048], "o": [2048, 2048], "norm": [2048]}
    shapes |= {"gate": [8192, 2048], "up": [8192, 2048], "down": [2048, 8192]}
    layers = {f"layers.{layer}.{name}": shape for layer in range(30) for name, shape in shapes.items()}
    shapes = layers | {"embed": [112_000, 2048]}
    return {key: torch.randn(shape, dtype=torch.bfloat16, device="cuda") for key, shape in shapes.items()}


def _columns(path: str, keys: list[str]) -> Weights:
    with safetensors.safe_open(path, framework="pt") as file:
        slices = {key: file.get_slice(key) for key in keys}
        widths = {key: whole.get_shape()[1] // RANKS for key, whole in slices.items()}
        return {key: slices[key][:, width : 2 * width].cuda() for key, width in widths.items()}


def _copy(path: str) -> Sample:
    seconds = median_seconds(partial(shutil.copyfile, path, copy := f"{path}.copy"), 1)
    if not filecmp.cmp(path, copy, shallow=False):
        raise Failure("a copy differs from its file")
    os.unlink(copy)
    return {"GB/s": os.path.getsize(path) / seconds / 1e9}


def _instant_tensor(path: str) -> Weights:
    with importlib.import_module("instanttensor").safe_open(path, framework="pt", device=0) as file:
        return dict(file.tensors())
