"""The suite of reads and writes from a GPU's kernels, beside the programs in peers/."""

import array
import json
import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from compare import Bench, Failure, Sample, Skip
from load import measure, rates, time_flag
from service import TENANT, service, top_cores, volume
from service_process import ServiceProcess, output_of

BLOCK = 4096
GCM = "aes-256-gcm"
MOST_CORES = 14
SMALL_IN_FLIGHT, LARGE_IN_FLIGHT = 128, 8
"""For each core. They keep it busy, and their staging still fits its cache."""
PEERS = {"link": [], "bare_ring": [], "pread": [], "cufile": ["-lcufile"]}


def suite(bench: Bench) -> None:
    """Kernels on a GPU, beside the link's ceilings, a bare ring, pread and cuFile. It needs nvcc."""
    nvcc = shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin:{os.environ['PATH']}")
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        raise Skip("there is no NVIDIA GPU")
    if not nvcc:
        raise Skip("nvcc was not found; set CUDA_HOME")
    cores = min(MOST_CORES, len(os.sched_getaffinity(0)) - 2)
    if cores < 2:
        raise Skip("it needs four cores")
    bed = Testbed(bench, nvcc, cores)
    with bed.in_ram(cores) as many:
        small_reads(bed, many)
        small_writes(bed, many)
        one_at_a_time(bed, many)
        large_transfers(bed, many)
    cached_file(bed)
    whole_path(bed)


class Testbed:
    """The peers' programs and their file, and the contenders that run on them or on a service."""

    def __init__(self, bench: Bench, nvcc: str, cores: int) -> None:
        self.bench = bench
        self.cores = cores
        self.file = bench.folder / "data"

        def build(name: str) -> None:
            source = Path(__file__).parent / f"peers/{name}.cu"
            output_of(nvcc, "-O3", "-std=c++17", "-arch=native", source, "-o", bench.folder / name, *PEERS[name])

        with ThreadPoolExecutor() as pool:
            builds = {name: pool.submit(build, name) for name in PEERS}
            self._write_file()
        self.no_cufile = "its peer does not build" if builds.pop("cufile").exception() else ""
        for built in builds.values():
            built.result()

    def _write_file(self) -> None:
        piece = bytearray(random.Random(1).randbytes(1 << 20))
        words, blocks = memoryview(piece).cast("Q"), len(piece) // BLOCK
        with open(self.file, "wb") as file:
            for first in range(0, self.bench.size_bytes // BLOCK, blocks):
                numbers = memoryview(array.array("Q", range(first, first + blocks)))
                words[:: BLOCK // 8] = words[BLOCK // 8 - 1 :: BLOCK // 8] = numbers
                file.write(piece)
            os.fsync(file.fileno())

    def peer(self, name: str, *arguments: object, units: tuple[str, ...] = ("M/s", "GB/s")) -> Callable[[], Sample]:
        def run() -> Sample:
            folder = self.bench.folder
            figures = json.loads(output_of(folder / name, self.file, self.bench.seconds, *arguments, cwd=folder))
            return {unit: figures[unit] for unit in units}

        return run

    def ours(self, on: ServiceProcess, name: str, threads: int, *flags: object) -> Callable[[], Sample]:
        def run() -> Sample:
            measured = measure(self.bench, on, name, self.bench.size_bytes, "--gpu", 0, "--threads", threads, *flags)
            return rates(measured) | {"Multiprocessors": measured["blocks"]}

        return run

    def in_ram(self, cores: int) -> AbstractContextManager[ServiceProcess]:
        table = partial(volume, backend="ram:", size=self.bench.size_bytes, scratch=True)
        document = TENANT + table("gcm", cipher=GCM) + table("plain", cipher="none")
        return service(self.bench, document, top_cores(cores))


def _on(cores: int) -> str:
    return f"{cores} cores" if cores > 1 else "1 core"


def small_reads(bed: Testbed, many: ServiceProcess) -> None:
    bench = bed.bench
    link = "The link: warps pull from pinned memory"
    names = {cores: f"Forebay, GCM, {_on(cores)}" for cores in (1, 2, 4, 8, bed.cores) if cores <= bed.cores}
    with ExitStack() as stack:
        services = {cores: many if cores == bed.cores else stack.enter_context(bed.in_ram(cores)) for cores in names}
        found = bench.compare(
            "Random 4 KiB reads from RAM",
            {
                "Bare ring, 1 core": bed.peer("bare_ring", 1, 64, 8, "mapped"),
                "Bare ring, 1 core, huge pages": bed.peer("bare_ring", 1, 64, 8, "huge"),
                "Forebay, no cipher, 1 core": bed.ours(services[1], "plain", SMALL_IN_FLIGHT),
                **{name: bed.ours(services[cores], "gcm", cores * SMALL_IN_FLIGHT) for cores, name in names.items()},
                link: bed.peer("link", "pull"),
                f"Bare ring, {bed.cores} cores": bed.peer("bare_ring", bed.cores, 512, 8, "mapped"),
            },
        )
    most = names[bed.cores]
    one = found.median(names[1], "M/s")
    bench.at_least(f"GCM on {bed.cores} cores, to the link", found.ratio(most, link, "M/s"), 0.9)
    if 8 in names:
        bench.at_least("GCM on 8 cores, to the link", found.ratio(names[8], link, "M/s"), 0.6)
    bench.at_most("Multiprocessors for that", max(found.figures(most, "Multiprocessors")), 16)
    bench.at_least("GCM on one core, M/s", one, 0.8)
    plain = found.ratio("Forebay, no cipher, 1 core", "Bare ring, 1 core", "M/s")
    bench.at_least("No cipher on one core, to the bare ring", plain, 0.85)
    ceiling = found.median(link, "M/s")
    scaling = min(found.median(name, "M/s") / min(cores * one, ceiling) for cores, name in names.items())
    bench.at_least("The worst count of cores, to linear scaling or the link", scaling, 0.8)


def small_writes(bed: Testbed, many: ServiceProcess) -> None:
    def ours(name: str) -> Callable[[], Sample]:
        return bed.ours(many, name, bed.cores * SMALL_IN_FLIGHT, "--write")

    found = bed.bench.compare(
        f"Random 4 KiB writes to RAM, {bed.cores} cores",
        {"Forebay, GCM": ours("gcm"), "Forebay, no cipher": ours("plain")},
    )
    bed.bench.at_least("GCM writes to RAM, M/s", found.median("Forebay, GCM", "M/s"), 3.5)


def one_at_a_time(bed: Testbed, many: ServiceProcess) -> None:
    bench = bed.bench

    def ours(name: str) -> Sample:
        run = measure(bench, many, name, bench.size_bytes, "--gpu", 0, "--threads", 1)
        return {"µs": run["mean_microseconds"], "p99, µs": run["p99_microseconds"]}

    found = bench.compare(
        "One 4 KiB read at a time",
        {
            "Bare ring": bed.peer("bare_ring", 1, 1, 1, "mapped", units=("µs",)),
            "Bare ring, huge pages": bed.peer("bare_ring", 1, 1, 1, "huge", units=("µs",)),
            "Forebay, GCM": partial(ours, "gcm"),
            "Forebay, no cipher": partial(ours, "plain"),
            "pread and a copy": bed.peer("pread", 1, 1, units=("µs",)),
        },
    )
    bench.at_most("One read's time, to the bare ring", found.ratio("Forebay, GCM", "Bare ring", "µs"), 1.5)
    bench.at_most("One read's time, to pread and a copy", found.ratio("Forebay, GCM", "pread and a copy", "µs"), 1)


def large_transfers(bed: Testbed, many: ServiceProcess) -> None:
    def ours(*flags: str) -> Sample:
        return {"GB/s": bed.ours(many, "gcm", bed.cores * LARGE_IN_FLIGHT, "--io-size", "128KiB", *flags)()["GB/s"]}

    found = bed.bench.compare(
        f"128 KiB transfers, {bed.cores} cores",
        {
            "Copy engine, to the GPU": bed.peer("link", "in", units=("GB/s",)),
            "Forebay, GCM reads": ours,
            "Copy engine, from the GPU": bed.peer("link", "out", units=("GB/s",)),
            "Forebay, GCM writes": partial(ours, "--write"),
        },
    )
    for work, way, bound in (("reads", "to", 0.92), ("writes", "from", 0.85)):
        ratio = found.ratio(f"Forebay, GCM {work}", f"Copy engine, {way} the GPU", "GB/s")
        bed.bench.at_least(f"128 KiB {work}, to the copy engine", ratio, bound)


def cached_file(bed: Testbed) -> None:
    bench = bed.bench
    ours = "Forebay, resident file"
    batched = "pread in batches of 256, and a copy"
    document = TENANT + volume("file", f"file:{bed.file}", "none", read_only=True, resident=True)
    peers = {batched: bed.peer("pread", bed.cores, 256)}
    if not bed.no_cufile:
        trial = subprocess.run([bench.folder / "cufile", bed.file, "0.01", "1"], cwd=bench.folder, capture_output=True)
        bed.no_cufile = trial.stderr.decode().strip() if trial.returncode == 77 else ""
    if bed.no_cufile:
        bench.skipped.append(f"cuFile, since {bed.no_cufile}")
    else:
        peers["cuFileRead, compatibility mode"] = bed.peer("cufile", bed.cores)
    with service(bench, document, top_cores(bed.cores)) as served:
        while (status := served.volume_status("file"))["device_counters"].get("resident_bytes") != bench.size_bytes:
            if status["health"] != "healthy":
                raise Failure(status["reason"])
            time.sleep(0.1)
        # The runs can only check against a first reading, which goes the same way as this one.
        served.run("get", "file", copy := bench.folder / "copy")
        if subprocess.run(["cmp", "--silent", copy, bed.file]).returncode:
            raise Failure("the resident file reads differently from the file")
        copy.unlink()
        title = f"Random 4 KiB reads of one cached file, {bed.cores} cores"
        found = bench.compare(title, {ours: bed.ours(served, "file", bed.cores * SMALL_IN_FLIGHT), **peers})
    for name, bound in zip(peers, (1, 10), strict=False):
        bench.at_least(f"The cached file, to {name}", found.ratio(ours, name, "M/s"), bound)


def whole_path(bed: Testbed) -> None:
    bench = bed.bench

    def ours(io_size: str, in_flight: int, *more: str) -> Sample:
        flags = ["--size", bench.size_bytes, "--io-size", io_size, "--gpu", 0, "--json", *time_flag(bench)]
        flags += ["--cores", bed.cores // 2, "--threads", bed.cores // 2 * in_flight, *more]
        figures = rates(json.loads(output_of(bench.forebay, "bench", "--loopback", "tcp", *flags))["runs"][0])
        return {unit: figures[unit] for unit in ("GB/s", "M/s")}

    small = partial(ours, "4KiB", SMALL_IN_FLIGHT)
    found = bench.compare(
        f"Rings and NVMe/TCP on loopback, {_on(bed.cores // 2)} a side",
        {
            "GCM, 4 KiB reads": small,
            "GCM, 4 KiB writes": partial(small, "--write"),
            "GCM, 128 KiB reads": partial(ours, "128KiB", LARGE_IN_FLIGHT),
            "No cipher, 4 KiB reads": partial(small, "--no-cipher"),
            "No cipher, 4 KiB writes": partial(small, "--no-cipher", "--write"),
        },
    )
    for name, unit, bound in (("4 KiB reads", "M/s", 2.5), ("4 KiB writes", "M/s", 0.6), ("128 KiB reads", "GB/s", 20)):
        bench.at_least(f"The whole path with GCM: {name}, {unit}", found.median(f"GCM, {name}", unit), bound)
    plain = found.ratio("No cipher, 4 KiB writes", "No cipher, 4 KiB reads", "M/s")
    bench.at_least("The whole path with no cipher: writes, to reads", plain, 0.7)
