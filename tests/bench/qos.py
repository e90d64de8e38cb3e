"""The suite of classes: a latency tenant's reads beside a bulk tenant's writes, on a modelled drive and on a disk."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from compare import Bench, Comparison, Failure, Sample, Skip
from service import service, top_cores, volume
from service_process import ServiceProcess, output_of

P99, WRITTEN = "The reader's p99, µs", "The writer's MB/s"
BOTH, CLASSLESS = "Forebay, a latency and a bulk tenant", "Without classes"
READER, WRITER = "The reader alone", "The writer alone"

WRITE_SPAN_BYTES = 128 << 20
READ_SPAN_BYTES = 128 << 10
"""Short, since a load first reads all of its span, and one read can take 50 ms beside a writer."""
WARM_UP_SECONDS = 0.3
"""For the writer's queue at the disk to drain, and the congestion window to find its size."""
SPARE_SECONDS = 0.6
"""How much longer a writer runs than it is needed, since `forebay bench` cannot be told to end."""
FIO_WRITES = [(32, 1), (32, 4), (128, 1), (128, 2), (1024, 1)]
"""Each a size in KiB and a depth."""


def suite(bench: Bench) -> None:
    """A latency reader beside a bulk writer: on a modelled drive, and on the disk of --folder beside fio."""
    on_the_model(bench)
    on_the_disk(bench)
    with_fio(bench)


def _judge(bench: Bench, found: Comparison, case: str, most_p99: float, least_rate: float) -> None:
    bench.at_most(f"{case}: the reader's p99, to its p99 alone", found.ratio(BOTH, READER, P99), most_p99)
    bench.at_least(f"{case}: the writer's rate, to its rate alone", found.ratio(BOTH, WRITER, WRITTEN), least_rate)


def on_the_model(bench: Bench) -> None:
    program = bench.forebay.parent / "examples/qos_model"
    if not program.exists():
        bench.skipped.append("the modelled drive, since the example qos_model is not built beside the program")
        return

    def run(work: str, tenants: str, seeds: Iterator[int]) -> Sample:
        figures = json.loads(output_of(program, work, tenants, max(bench.seconds, 0.1), next(seeds)))
        units = {"p99_microseconds": (P99, 1), "bytes_per_second": (WRITTEN, 1e6)}
        return {unit: figures[name] / scale for name, (unit, scale) in units.items() if name in figures}

    contenders = {BOTH: "both", CLASSLESS: "classless", READER: "reader", WRITER: "writer"}
    for work, case, aims in (
        ("plain", "No cipher on the modelled drive", (1.25, 0.85)),
        ("gcm", "GCM on the modelled drive", (1.25, 0.85)),
        ("store", "Gets beside checkpoints on the modelled drive", (1.5, 0.7)),
    ):
        runs = {name: partial(run, work, tenants, count(1)) for name, tenants in contenders.items()}
        _judge(bench, bench.compare(case, runs), case, *aims)


@dataclass
class Work:
    """The tenants `reader` and `writer` each have a volume of their own name."""

    cipher: str
    read: Callable[[ServiceProcess, float], float]
    """Reads for so many seconds, and gives the p99 in microseconds."""
    writing: Callable[[ServiceProcess, float], AbstractContextManager[None]]
    """Writes throughout a block of so many seconds."""
    is_store: bool = False


def _read_blocks(served: ServiceProcess, seconds: float) -> float:
    flags = ["--size", READ_SPAN_BYTES, "--cpu", "--threads", 1, "--time", f"{round(1000 * seconds)}ms"]
    return float(served.json("bench", "reader", *flags)["runs"][0]["p99_microseconds"])


def _written_bytes(served: ServiceProcess) -> int:
    return int(served.volume_status("writer")["counters"]["written_bytes"])


@contextmanager
def _writer(served: ServiceProcess, *command: object) -> Iterator[None]:
    """The block starts once it has written its span. It runs niced, so that its threads keep no reader off a core."""
    words = ["nice", "-n", "19", *map(str, command)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as writer:
        while _written_bytes(served) <= WRITE_SPAN_BYTES and writer.poll() is None:
            time.sleep(0.02)
        yield
        # After its time, `forebay bench` reads its span back.
        has_ended = writer.poll() is not None or served.volume_status("writer")["counters"]["read_bytes"] > 0
    if writer.returncode != 0:
        raise Failure("the writer has failed")
    if has_ended:
        raise Skip("this machine is too slow for its loads to overlap")


def _writing_blocks(served: ServiceProcess, seconds: float) -> AbstractContextManager[None]:
    milliseconds = round(1000 * (seconds + SPARE_SECONDS))
    flags = f"--size {WRITE_SPAN_BYTES} --cpu --write --io-size 1MiB --threads 64 --time {milliseconds}ms".split()
    return _writer(served, *served.program, "bench", "writer", "--control", served.control, *flags)


@contextmanager
def _service(bench: Bench, work: Work, has_classes: bool) -> Iterator[ServiceProcess]:
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        document = "[pools.shared]\n"
        for name, its_class in (("reader", "latency"), ("writer", "bulk")):
            fields = {"tenant": name, "size": 4 * WRITE_SPAN_BYTES, "scratch": True, "pool": "shared"}
            document += f"[tenants.{name}]\nclass = '{its_class if has_classes else 'standard'}'\n"
            document += volume(name, f"file:{folder}/{name}.img", work.cipher, **fields)
        with service(bench, document, top_cores(min(4, max(1, len(os.sched_getaffinity(0)) // 2)))) as served:
            yield served


def _run(bench: Bench, work: Work, contender: str) -> Sample:
    def wait() -> Sample:
        time.sleep(bench.seconds)
        return {}

    with _service(bench, work, has_classes=contender in (BOTH, READER)) as served:
        if contender == WRITER:
            with work.writing(served, bench.seconds):
                return _beside_writer(served, wait)
        if not work.is_store:
            served.run("bench", "reader", "--size", READ_SPAN_BYTES, "--cpu", "--write", "--time", "10ms")
        if contender == READER:
            return {P99: work.read(served, bench.seconds)}
        with work.writing(served, WARM_UP_SECONDS + bench.seconds):
            work.read(served, WARM_UP_SECONDS)
            return _beside_writer(served, lambda: {P99: work.read(served, bench.seconds)})


def _beside_writer(served: ServiceProcess, measure: Callable[[], Sample]) -> Sample:
    """Adds the writer's rate meanwhile, by the service's own counter."""
    before, began = _written_bytes(served), time.monotonic()
    sample = measure()
    return sample | {WRITTEN: (_written_bytes(served) - before) / (time.monotonic() - began) / 1e6}


def _store_work(program: Path) -> Work:
    return Work(
        "aes-256-gcm",
        lambda served, seconds: float(output_of(program, served.control, "reader", seconds)),
        lambda served, _: _writer(served, program, served.control, "writer", "checkpoint"),
        is_store=True,
    )


def on_the_disk(bench: Bench) -> None:
    def compare(case: str, work: Work, aims: tuple[float, float], *more: str) -> None:
        runs = {name: partial(_run, bench, work, name) for name in (BOTH, *more, READER, WRITER)}
        _judge(bench, bench.compare(case, runs), case, *aims)

    compare("No cipher on a disk", Work("none", _read_blocks, _writing_blocks), (2, 0.6), CLASSLESS)
    compare("GCM on a disk", Work("aes-256-gcm", _read_blocks, _writing_blocks), (2, 0.6))
    program = bench.forebay.parent / "examples/qos_load"
    if program.exists():
        compare("Gets beside checkpoints on a disk", _store_work(program), (1.5, 0.7))
    else:
        bench.skipped.append("stores on a disk, since the example qos_load is not built beside the program")


def with_fio(bench: Bench) -> None:
    """What the disk itself offers: each way to hold a writer back gives a p99 and a rate."""
    if not shutil.which("fio"):
        bench.skipped.append("the disk's own trade-off, since fio is not installed")
        return
    reader = f"--name=reader --filename=reader.img --size={READ_SPAN_BYTES} --rw=randread --bs=4k"

    def writer(size_kib: int, depth: int) -> str:
        sizes = f"--size={WRITE_SPAN_BYTES} --bs={size_kib}k --iodepth={depth}"
        return f"--name=writer --filename=writer.img --rw=write --overwrite=1 {sizes}"

    def run(*jobs: str) -> Sample:
        flags = f"--output-format=json --ioengine=libaio --direct=1 --time_based --runtime={500 * bench.seconds:.0f}ms"
        text = output_of("fio", *" ".join([flags, *jobs]).split(), cwd=bench.folder)
        sample = {}
        for job in json.loads(text[text.index("{") :])["jobs"]:
            if job["error"]:
                raise Failure(f"fio had errors: {job}")
            if job["jobname"] == "reader":
                sample[P99] = job["read"]["clat_ns"]["percentile"]["99.000000"] / 1e3
            else:
                sample[WRITTEN] = job["write"]["bw_bytes"] / 1e6
        return sample

    runs = {f"{kib} KiB writes at depth {depth}": partial(run, reader, writer(kib, depth)) for kib, depth in FIO_WRITES}
    # GCM needs at least one for each page of tags.
    runs["128 KiB at depth 1, and a flush for each 256 KiB"] = partial(run, reader, writer(128, 1), "--fdatasync=2")
    bench.compare("fio on that disk", runs | {READER: partial(run, reader), WRITER: partial(run, writer(1024, 64))})
