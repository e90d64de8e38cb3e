"""Runs `forebay bench`, which checks every byte and the service's count before it gives a figure."""

from typing import Any

from compare import Bench, Sample
from service_process import ServiceProcess


def measure(bench: Bench, on: ServiceProcess, volume: str, size_bytes: int, *flags: object) -> Any:
    """The one run of `forebay bench --json`. A scratch volume is filled first, since blank blocks skip the cipher."""
    if "--write" not in flags and on.volume_status(volume).get("scratch"):
        on.json("bench", volume, "--size", size_bytes, "--write", "--io-size", "128KiB", "--time", "10ms")
    results = on.json("bench", volume, "--size", size_bytes, *time_flag(bench), *flags)
    bench.machine["Kernels"] = f"{results['gpu'] or 'CPU lanes'}; the path is {results['path']}"
    return results["runs"][0]


def time_flag(bench: Bench) -> list[str]:
    return ["--time", f"{round(1000 * bench.seconds)}ms"]


def rates(run: Any) -> Sample:
    return {"M/s": run["iops"] / 1e6, "GB/s": run["gigabytes_per_second"]}
