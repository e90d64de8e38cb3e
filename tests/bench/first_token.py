"""Measures the time to the first token after a long prefix: recomputed, or restored from Forebay, memory or files.

The model has the shape of Llama 8B. Forebay's blocks move by the code of vLLM's connector, but vLLM does not run.
It needs a GPU with 40 GB, 40 GB of memory, PyTorch, matplotlib and the package forebay. FOREBAY_BIN names the program.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

import report
from compare import Bench, Failure, Sample
from forebay._engines import Settings
from forebay._offload import Blocks, Space
from forebay._transfers import Transfer, Transfers
from paged_model import BLOCK_TOKENS, LLAMA_8B, TINY, PagedModel
from service import TENANT, service, top_cores, volume

PREFIXES, TINY_PREFIXES = (4000, 8000, 16_000, 32_000), (64,)
RECOMPUTED, FOREBAY, PINNED, FILES = "Recomputed", "Forebay, GCM in RAM", "Pinned host memory", "Files in RAM"
MOST_CORES = 14
# Blocks that go to the GPU in one copy, while later ones are still read.
COPY_BLOCKS = 64


class Prefix:
    """A prompt whose last block is new. The blocks before it are in the volume, in host memory and in files."""

    def __init__(self, model: PagedModel, transfers: Transfers, folder: Path, tokens: int) -> None:
        self._model, self._transfers, self._cached = model, transfers, tokens
        self._device, count = model.cache.device, tokens // BLOCK_TOKENS
        self._tokens = torch.randint(model.shape.vocabulary, [tokens + BLOCK_TOKENS], device=self._device)
        self._page_numbers = torch.randperm(model.cache.shape[1])[: count + 1]
        self._pages = self._page_numbers.to(self._device)
        self._hashes = [os.urandom(32) for _ in range(count)]
        self._files = [folder / block_hash.hex() for block_hash in self._hashes]
        # By block and layer.
        self._pages_bytes = model.cache.flatten(2).view(torch.uint8).transpose(0, 1)

        model.logits(self._tokens, self._pages, 0)
        self._expected = self._pages_bytes[self._pages[:-1]]
        pin = self._device.type == "cuda"
        self._host, self._bounce = (
            torch.empty(self._expected.shape, dtype=torch.uint8, pin_memory=pin) for _ in range(2)
        )
        self._host.copy_(self._expected)
        for file, block in zip(self._files, self._host, strict=True):
            file.write_bytes(block.numpy().tobytes())
        _await(transfers.store([self._blocks()]))

    def measure(self, restore: Callable[[], None] | None) -> Sample:
        self._model.cache.zero_()
        self._synchronize()
        began = time.perf_counter()
        if restore:
            restore()
            self._synchronize()
        restored = time.perf_counter()
        int(self._model.logits(self._tokens, self._pages, self._cached if restore else 0).argmax())
        sample = {"First token, ms": 1e3 * (time.perf_counter() - began)}
        if not restore:
            return sample
        if not torch.equal(self._pages_bytes[self._pages[:-1]], self._expected):
            raise Failure("the restored blocks differ from those that were stored")
        return sample | {"Restore, GB/s": self._expected.nbytes / (restored - began) / 1e9}

    def from_forebay(self) -> None:
        _await(self._transfers.load([self._blocks()]))

    def from_pinned(self) -> None:
        self._copy(self._host, range(len(self._hashes)))

    def from_files(self, threads: ThreadPoolExecutor) -> None:
        """As vLLM's file-system offload: a file for each block, which a pool of threads reads."""
        rows = self._bounce.flatten(1).numpy()

        def read(number: int) -> int:
            with self._files[number].open("rb", buffering=0) as file:
                file.readinto(rows[number].data)
            return number

        self._copy(self._bounce, threads.map(read, range(len(rows))))

    def _copy(self, host: torch.Tensor, arriving: Iterable[int]) -> None:
        for number in arriving:
            if (number + 1) % COPY_BLOCKS == 0 or number + 1 == len(host):
                rows = slice(number - number % COPY_BLOCKS, number + 1)
                # As words, which scatter faster than bytes.
                arrived = host[rows].view(torch.int64).to(self._device, non_blocking=True)
                self._pages_bytes.view(torch.int64)[self._pages[rows]] = arrived

    def _blocks(self) -> Blocks:
        _, layers, page_bytes = self._pages_bytes.shape
        starts = np.array([layer.data_ptr() for layer in self._model.cache])
        addresses = starts + page_bytes * self._page_numbers[:-1, None].numpy()
        space = Space("bench", "bench", layers * page_bytes)
        return Blocks(space, self._hashes, addresses, np.full(layers, page_bytes), self._transfers.memories)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _await(transfer: Transfer) -> None:
    if not transfer.future.result():
        raise Failure("Forebay has not moved every block")


def _compare(bench: Bench, model: PagedModel, transfers: Transfers, tokens: int) -> None:
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        prefix = Prefix(model, transfers, Path(folder), tokens)
        restores = {
            RECOMPUTED: None,
            FOREBAY: prefix.from_forebay,
            PINNED: prefix.from_pinned,
            FILES: partial(prefix.from_files, pool),
        }
        contenders = {name: partial(prefix.measure, restore) for name, restore in restores.items()}
        for warm_up in contenders.values():
            warm_up()
        times = bench.compare(f"A prefix of {tokens:,} tokens", contenders)
    if tokens == PREFIXES[-1]:
        bench.at_least("Faster than recomputing", times.ratio(RECOMPUTED, FOREBAY, "First token, ms"), 5)
        bench.at_least("Faster than the files", times.ratio(FILES, FOREBAY, "First token, ms"), 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("target/bench/first-token"), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=3, metavar="N", help="1 to 100 (3)")
    parser.add_argument(
        "--tiny", action="store_true", help="only try it out, with a tiny model and on a CPU if need be"
    )
    arguments = parser.parse_args()
    if not (program := os.environ.get("FOREBAY_BIN") or shutil.which("forebay")):
        parser.error("the program forebay is not on the path; set FOREBAY_BIN")
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or arguments.tiny):
        print("skipped: the time to the first token, since PyTorch finds no GPU")
        return 0
    shape, prefixes = (TINY, TINY_PREFIXES) if arguments.tiny else (LLAMA_8B, PREFIXES)
    cores = top_cores(max(min(len(os.sched_getaffinity(0)) - 2, MOST_CORES), 1))
    machine = {"Device": torch.cuda.get_device_name() if has_gpu else "CPU", "Cores of the service": str(len(cores))}
    torch.manual_seed(0)
    model = PagedModel(shape, prefixes[-1] // BLOCK_TOKENS + 1, torch.device("cuda:0" if has_gpu else "cpu"))
    document = TENANT + volume("kv", "ram:", "aes-256-gcm", kind="cache", size="10GiB")
    with tempfile.TemporaryDirectory(prefix="forebay-") as folder:
        bench = Bench(Path(program).resolve(), Path(folder), arguments.rounds, 0, model.cache.nbytes, machine)
        with service(bench, document, cores) as served:
            settings = Settings("kv", timeout=60, control=served.control, tenant="bench")
            with closing(Transfers(settings, list(model.cache))) as transfers:
                for tokens in prefixes:
                    _compare(bench, model, transfers, tokens)
    print(report.write(bench, arguments.out))
    return 0


if __name__ == "__main__":
    sys.exit(main())
