"""Forebay's NVMe/TCP target and initiator beside SPDK's, on loopback, with one core for each end."""

import math
import os
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from compare import Bench, Comparison, Failure, Sample, Skip
from service import top_cores
from service_process import output_of
from spdk_targets import HOST_NQN, NQN, Namespace, forebay_target, spdk_target

MAX_SIZE_BYTES = 512 << 20
"""Of each of five namespaces: many times a CPU's cache, and quick to check after every run."""
RATE, LATENCY, BUSY, LOAD = "thousand/s", "µs", "target's busy µs per I/O", "target's busy %"
AIM = 1.15
SATURATED_PERCENT = 90
"""A target that is less busy than this waits for its initiator."""


@dataclass
class Work:
    title: str
    write: bool
    io_bytes: int
    depth: int
    digests: bool = False
    """Of headers and of data. Only `spdk_nvme_perf` runs with them."""


WORKS = [
    Work("4 KiB reads at depth 128", False, 4096, 128),
    Work("4 KiB reads at depth 128, with digests", False, 4096, 128, digests=True),
    Work("4 KiB writes at depth 128", True, 4096, 128),
    Work("128 KiB reads at depth 32", False, 128 << 10, 32),
    Work("4 KiB reads at depth 1", False, 4096, 1),
]


@dataclass
class Host:
    """Runs the two initiators."""

    perf: Path
    load: Path
    core: int
    seconds: int
    size_bytes: int
    seed: int

    def _load(self, namespace: Namespace, *words: object) -> tuple[int, float]:
        path = f"nvme+tcp://127.0.0.1:{namespace.port}/{NQN}/{namespace.nsid}"
        output = output_of(self.load, path, *words, "--host-nqn", HOST_NQN, "--core", self.core, "--seed", self.seed)
        count, seconds = output.split()
        return int(count), float(seconds)

    def sweep(self, namespace: Namespace, action: str, io_bytes: int = 128 << 10) -> int:
        return self._load(namespace, action, "--io-bytes", io_bytes, "--depth", (1 << 20) // io_bytes)[0]

    def ours(self, namespace: Namespace, work: Work) -> tuple[float, float]:
        """The number of I/Os, and their seconds."""
        shape = ("--io-bytes", work.io_bytes, "--depth", work.depth, "--seconds", self.seconds)
        return self._load(namespace, "write" if work.write else "read", *shape)

    def theirs(self, namespace: Namespace, work: Work) -> tuple[float, float]:
        address = f"trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:{namespace.port} subnqn:{NQN}"
        words: list[object] = ["-r", f"{address} hostnqn:{HOST_NQN} ns:{namespace.nsid}", "--no-huge", "-s", 256]
        words += ["-c", hex(1 << self.core), "-w", "randwrite" if work.write else "randread"]
        words += ["--enable-tcp-hdgst", "--enable-tcp-ddgst"] if work.digests else []
        output = output_of(self.perf, *words, "-o", work.io_bytes, "-q", work.depth, "-t", self.seconds)
        total = re.search(r"^Total +: +([\d.]+)", output, re.MULTILINE)
        if not total:
            raise Failure(f"{self.perf} gave no total:\n{output}")
        return float(total[1]) * self.seconds, self.seconds

    def verify(self, namespace: Namespace, foreign_writes: float) -> None:
        """`spdk_nvme_perf` checks no data. So every byte is read, and what it wrote must be there."""
        if not foreign_writes:
            self.sweep(namespace, "check")
            return
        blocks = self.size_bytes // 4096
        found = self.sweep(namespace, "count-foreign", 4096)
        expected = -blocks * math.expm1(-foreign_writes / blocks)
        if not math.isclose(found, expected, rel_tol=0.02):
            raise Failure(f"{foreign_writes:.0f} random writes changed {found} blocks, not about {expected:.0f}")
        self.sweep(namespace, "fill")

    def measure(self, work: Work, namespace: Namespace, by_spdk: bool) -> Sample:
        with namespace.running():
            # A target that was stopped while busy counts the pause as work. One I/O has it do so now.
            self._load(namespace, "read", "--seconds", 0, "--depth", 1)
            started = time.monotonic()
            before = namespace.counters()
            count, seconds = (self.theirs if by_spdk else self.ours)(namespace, work)
            after = namespace.counters()
            elapsed = time.monotonic() - started
            moved = after.written_bytes - before.written_bytes if work.write else after.read_bytes - before.read_bytes
            # `spdk_nvme_perf` gives only a rate, over a time that it overshoots a little.
            if not count or not math.isclose(moved / work.io_bytes, count, rel_tol=0.01 * by_spdk, abs_tol=1):
                raise Failure(f"the initiator counted {count:.0f} I/Os, but the target {moved // work.io_bytes}")
            self.verify(namespace, count if work.write else 0)
        busy = after.busy_seconds - before.busy_seconds
        if not 0 < busy <= elapsed:
            raise Failure(f"the target reports {busy:.2f} busy seconds of {elapsed:.2f}")
        first = {LATENCY: 1e6 * seconds / count} if work.depth == 1 else {RATE: count / seconds / 1e3}
        return first | {BUSY: 1e6 * busy / count, LOAD: 100 * busy / seconds}


def _programs(bench: Bench) -> tuple[Path, Path, Path]:
    if not os.environ.get("SPDK_DIR"):
        raise Skip("SPDK_DIR does not name a build of SPDK with its crypto bdev")
    # Either the tree in which it was built, or its prefix.
    root = Path(os.environ["SPDK_DIR"]).resolve()
    theirs = root / "build/bin" if (root / "build").is_dir() else root / "bin"
    programs = theirs / "nvmf_tgt", theirs / "spdk_nvme_perf", bench.forebay.parent / "examples/initiator_load"
    for program in programs:
        if not os.access(program, os.X_OK):
            raise Skip(f"{program} has not been built")
    return programs


def _judge(bench: Bench, work: Work, results: Comparison) -> None:
    def ratio(ours: str, theirs: str = "SPDK target", unit: str = RATE) -> tuple[str, float]:
        return f"{work.title}, {unit}: {ours} over {theirs}", results.ratio(ours, theirs, unit)

    if work.depth == 1:
        bench.at_most(*ratio("Forebay target", unit=LATENCY), 1)
        bench.at_most(*ratio("Forebay initiator, SPDK target", unit=LATENCY), 1)
        return
    claim, figure = ratio("Forebay target")
    if figure >= AIM or results.median("Forebay target", LOAD) >= SATURATED_PERCENT:
        bench.at_least(claim, figure, AIM)
    else:
        bench.at_least(f"{claim}, with the initiator as the limit", figure, 1)
        bench.at_most(*ratio("Forebay target", unit=BUSY), 1)
    for name in ("Forebay target, GCM", "Forebay target, XTS"):
        if name in results.rounds:
            bench.at_least(*ratio(name, "SPDK target, XTS"), 1)
    if not work.digests:
        bench.at_least(*ratio("Forebay initiator, SPDK target"), 1)


def suite(bench: Bench) -> None:
    """NVMe/TCP beside the SPDK that is built in SPDK_DIR, one core a side.

    The initiator is `spdk_nvme_perf`, unless a contender names another.
    """
    nvmf_tgt, perf, load = _programs(bench)
    if len(cores := top_cores(2)) < 2:
        raise Skip("it needs two cores")
    bench.machine["TCP congestion control"] = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    bench.machine["Memory"] = "SPDK has small pages (--no-huge); Forebay asks for transparent huge pages"
    size_bytes = min(bench.size_bytes, MAX_SIZE_BYTES)
    host = Host(perf, load, cores[0], math.ceil(bench.seconds), size_bytes, secrets.randbits(64))
    with (
        forebay_target(bench, cores[1], size_bytes) as ours,
        spdk_target(bench, nvmf_tgt, cores[1], size_bytes) as theirs,
    ):
        for namespace in (*theirs.values(), *ours.values()):
            with namespace.running():
                host.sweep(namespace, "fill")
        for work in WORKS:
            by_spdk = {"Forebay target": ours["none"], "SPDK target": theirs["none"]}
            by_us = {"Forebay initiator, SPDK target": theirs["none"], "Forebay initiator and target": ours["none"]}
            if work.depth > 1:
                by_spdk |= {} if work.write else {"Forebay target, GCM": ours["gcm"]}
                by_spdk |= {"Forebay target, XTS": ours["xts"], "SPDK target, XTS": theirs["xts"]}
            contenders: dict[str, Callable[[], Sample]] = {
                name: partial(host.measure, work, namespace, name in by_spdk)
                for name, namespace in (by_spdk if work.digests else by_us | by_spdk).items()
            }
            _judge(bench, work, bench.compare(f"NVMe/TCP, {work.title}", contenders))
