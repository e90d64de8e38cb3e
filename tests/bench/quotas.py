"""The suite of limits and shares: tenants that run side by side, each with a `forebay bench` of its own."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from compare import Bench, Sample, Skip
from service import service, top_cores, volume
from service_process import ServiceProcess

POOL_IOPS = 35_000
WARM_UP_SECONDS = 0.5
"""Longer than any burst that a tenant has saved up."""
SPARE_SECONDS = 5
"""How much longer a load runs than it is measured, so that all of them overlap whenever each has started."""


@dataclass
class Tenant:
    """It has one volume, of its own name, and keeps `threads` I/Os in flight on it."""

    name: str
    terms: str
    """The lines of its table in the document."""
    io_bytes: int = 4096
    write: bool = False
    threads: int = 32

    def tables(self, backend: str, size_bytes: int) -> str:
        table = volume(self.name, backend, "none", tenant=self.name, size=size_bytes, scratch=True, pool="shared")
        return f"[tenants.{self.name}]\n{self.terms}\n{table}"


def suite(bench: Bench) -> None:
    """The scheduler's limits, weights and reservations, in RAM."""
    limits(bench)
    shares(bench)


def _service_cores() -> list[int]:
    return top_cores(min(4, max(1, len(os.sched_getaffinity(0)) // 2)))


@contextmanager
def _loaded(served: ServiceProcess, tenants: Sequence[Tenant], seconds: float) -> Iterator[None]:
    """The tenants' loads run throughout a block of about `seconds`. Each then checks its data and its count."""

    def run(tenant: Tenant) -> None:
        flags = ["--io-size", tenant.io_bytes, "--threads", tenant.threads, *(["--write"] if tenant.write else [])]
        served.run("bench", tenant.name, "--cpu", "--time", f"{round(1000 * (seconds + SPARE_SECONDS))}ms", *flags)

    def is_past_first_pass(tenant: Tenant) -> bool:
        status = served.volume_status(tenant.name)
        return bool(status["counters"]["read_bytes"] + status["counters"]["written_bytes"] > status["size_bytes"])

    with ThreadPoolExecutor(len(tenants)) as pool:
        runs = [pool.submit(run, tenant) for tenant in tenants]
        while not all(map(is_past_first_pass, tenants)) and not any(it.done() for it in runs):
            time.sleep(0.05)
        time.sleep(WARM_UP_SECONDS)
        yield
        overlapped = not any(it.done() for it in runs)
        for it in runs:
            it.result()
    if not overlapped:
        raise Skip("this machine is too slow for its loads to overlap")


def _rates(served: ServiceProcess, seconds: float) -> dict[str, Any]:
    """Each tenant's figures over the next `seconds`, by the service's own counters and clock."""
    interval_ms = min(max(round(1000 * seconds), 100), 60_000)
    return {it["name"]: it for it in served.json("top", "--count", 1, "--interval", f"{interval_ms}ms")["tenants"]}


def _in_ram(bench: Bench, pool: str, tenants: Sequence[Tenant], seconds: float) -> dict[str, Any]:
    # Small volumes, since a load's first pass over its volume is throttled too.
    document = f"[pools.shared]\n{pool}\n" + "".join(it.tables("ram:", 64 * it.io_bytes) for it in tenants)
    with service(bench, document, _service_cores()) as served, _loaded(served, tenants, seconds):
        return _rates(served, seconds)


def limits(bench: Bench) -> None:
    cases = {
        "100 IOPS": Tenant("a", "limit = { iops = 100 }", threads=8),
        "20,000 IOPS of writes": Tenant("b", "limit = { iops = 20000 }", write=True),
        "200 MB/s in 64 KiB": Tenant("c", "limit = { bandwidth = '200MB/s' }", 64 << 10, threads=8),
        "200 MB/s in 1 MiB writes": Tenant("d", "limit = { bandwidth = '200MB/s' }", 1 << 20, True, 4),
    }

    def run() -> Sample:
        # At the lowest limit, a shorter time has too few reads to show a hundredth.
        rates = _in_ram(bench, "", list(cases.values()), 5 * bench.seconds)
        return {f"{title}, %": 100 * rates[tenant.name]["quota"] for title, tenant in cases.items()}

    found = bench.compare("What a tenant gets of its limit", {"Forebay": run})
    worst = max(abs(found.median("Forebay", unit) - 100) for unit in found.units())
    bench.at_most("The worst deviation from a limit, %", worst, 1)


def shares(bench: Bench) -> None:
    pool = f"capacity = {{ iops = {POOL_IOPS} }}"
    weights = {"Weight 1, %": 1, "Weight 2, %": 2, "Weight 4, %": 4}
    reserved = "Reserved, beside a weight of 10,000, %"

    def run() -> Sample:
        weighted = [Tenant(f"w{weight}", f"weight = {weight}") for weight in weights.values()]
        rates = _in_ram(bench, pool, weighted, bench.seconds)
        due = POOL_IOPS / sum(weights.values())
        sample = {unit: 100 * rates[f"w{weight}"]["iops"] / (weight * due) for unit, weight in weights.items()}
        # Unless the loads fill the pool, no tenant is held to its share, and the other figures mean nothing.
        sample["All three, of the capacity, %"] = 100 * sum(it["iops"] for it in rates.values()) / POOL_IOPS
        rivals = [Tenant("light", f"reserve = {{ iops = {POOL_IOPS // 2} }}"), Tenant("heavy", "weight = 10000")]
        rates = _in_ram(bench, pool, rivals, bench.seconds)
        return sample | {reserved: 100 * rates["light"]["iops"] / (POOL_IOPS // 2)}

    found = bench.compare(f"What a tenant gets of its share in a pool of {POOL_IOPS:,} IOPS", {"Forebay": run})
    worst = max(abs(found.median("Forebay", unit) - 100) for unit in weights)
    bench.at_most("The worst deviation from a weighted share, %", worst, 5)
    bench.at_least("A reserved rate, %", found.median("Forebay", reserved), 95)
