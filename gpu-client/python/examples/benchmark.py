"""Measures loading, gathering and KV offload on a GPU, each beside what one would do without Forebay.

All data is in RAM: in an encrypted volume of a private service, and in files in /dev/shm. It needs about 20 GB.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import safetensors.torch
import torch

import forebay


def median_seconds(action, runs, before=lambda: None):
    times = []
    for _ in range(runs + 1):
        before()
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = action()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times[1:])


def model_weights():
    """4.1 GB in the shapes of a decoder's layers."""
    shapes = {"q": (2048, 2048), "k": (512, 2048), "v": (512, 2048), "o": (2048, 2048), "norm": (2048,)}
    shapes |= {"gate": (8192, 2048), "up": (8192, 2048), "down": (2048, 8192)}
    layers = {f"layers.{layer}.{name}": shape for layer in range(30) for name, shape in shapes.items()}
    shapes = layers | {"embed": (112_000, 2048)}
    return {key: torch.randn(shape, dtype=torch.bfloat16, device="cuda") for key, shape in shapes.items()}


def load(client, folder):
    weights, path = model_weights(), f"{folder}/model.safetensors"
    safetensors.torch.save_file(weights, path)
    client.put_files("models", path)
    loaded = client.load_safetensors("models", "model.safetensors")
    assert all(torch.equal(loaded.pop(key), tensor) for key, tensor in weights.items())
    gigabytes = sum(tensor.nbytes for tensor in weights.values()) / 1e9
    # Each run allocates its tensors from the driver, as a program that has just started does.
    ours = median_seconds(lambda: client.load_safetensors("models", "model.safetensors"), 5, torch.cuda.empty_cache)
    theirs = median_seconds(lambda: safetensors.torch.load_file(path, "cuda"), 3, torch.cuda.empty_cache)
    print(f"load {gigabytes:.2f} GB: {gigabytes / ours:.1f} GB/s; load_file {gigabytes / theirs:.1f} GB/s")
    seconds = median_seconds(lambda: client.save_safetensors("models", "model.safetensors", weights), 3)
    print(f"save {gigabytes:.2f} GB: {gigabytes / seconds:.1f} GB/s")


def gather(client, folder):
    values = torch.randn(1 << 29, device="cuda")
    client.write_from("table", values)
    values.cpu().numpy().tofile(f"{folder}/table")
    for width in (128, 1024):
        table = values.view(-1, width)
        mapped = np.memmap(f"{folder}/table", np.float32, "r", shape=tuple(table.shape))
        # Touches every page, so that no run pays for mapping one.
        mapped.reshape(-1, 1024)[:, 0].sum()
        for count in (256, 4096, 65536):
            compare_gathers(client, table, mapped, count)


def compare_gathers(client, table, mapped, count):
    indices, out = client.empty(count, torch.int64), client.empty((count, table.shape[1]), torch.float32)
    pinned = torch.empty(out.shape, pin_memory=True)

    def through_the_host():
        np.take(mapped, indices.cpu().numpy(), axis=0, out=pinned.numpy(), mode="clip")
        out.copy_(pinned, non_blocking=True)

    seconds = []
    for action in (lambda: client.gather("table", indices, out), through_the_host):
        seconds.append(median_seconds(action, 15, lambda: indices.random_(len(table))))
        assert torch.equal(out, table[indices])
    print(f"gather {count} rows of {out[0].nbytes} bytes: {seconds[0] * 1e6:.0f} us; NumPy {seconds[1] * 1e6:.0f} us")


def offload(client, _folder):
    caches = [torch.randn(512, 2, 16, 8, 128, dtype=torch.bfloat16, device="cuda") for _ in range(32)]
    batches = [[b"%d %d" % (run, page) for page in range(256)] for run in range(6)]
    with client.kv_store("kv", caches, model="benchmark") as store:
        new, gigabytes = iter(batches), 256 * store.block_bytes / 1e9
        put = median_seconds(lambda: store.put(next(new), range(256)).wait(), 5)
        get = median_seconds(lambda: store.get(batches[-1], range(256, 512)).wait(), 5)
    assert all(torch.equal(cache[:256], cache[256:]) for cache in caches)
    print(f"256 KV blocks of {store.block_bytes} bytes: put {gigabytes / put:.1f} GB/s, get {gigabytes / get:.1f} GB/s")


def overlap(client, _folder):
    matrix, side = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
    out = torch.empty(4 * 10**9, dtype=torch.uint8, device="cuda")

    def read():
        client.read_into("models", out)

    def multiply():
        with torch.cuda.stream(side):
            for _ in range(100):
                matrix @ matrix

    times = [median_seconds(action, 3) * 1e3 for action in (read, multiply, lambda: (read(), multiply()))]
    print("read 4 GB: {:.0f} ms; 100 matrix products: {:.0f} ms; both at once: {:.0f} ms".format(*times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, help="for the service")
    volumes = {"models": "9GiB", "table": "2GiB", "kv": "1GiB"}
    with (
        forebay.loopback(volumes, cores=parser.parse_args().cores) as service,
        service.attach(device="cuda") as client,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        print(f"{torch.cuda.get_device_name()}, {client.path} path, safetensors {safetensors.__version__}")
        for measure in (load, gather, offload, overlap):
            measure(client, folder)


if __name__ == "__main__":
    main()
