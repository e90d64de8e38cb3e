"""The suite of what it costs to have ten times as much."""

import re
import tempfile
import time
from functools import partial
from pathlib import Path

from compare import Bench, Sample
from load import measure
from service import TENANT, pid_of, service, top_cores, volume

SPAN_BYTES = 16 << 20
THREADS = 32


def suite(bench: Bench) -> None:
    """The service's memory and time with ten times the queues, tenants and volume size."""

    def run(queues: int = 16, tenants: int = 20, gib: int = 100) -> Sample:
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            document = TENANT + volume("data", f"file:{folder}/data.img", "aes-256-gcm", size=gib << 30, scratch=True)
            for name in (f"other{number}" for number in range(1, tenants)):
                document += f"[tenants.{name}]\n" + volume(name, "ram:", "aes-256-gcm", tenant=name, size="1MiB")
            began = time.monotonic()
            with service(bench, document, top_cores(1)) as served:
                started = time.monotonic()
                served.json("status")
                answered = time.monotonic()
                measured = measure(bench, served, "data", SPAN_BYTES, "--queues", queues, "--threads", THREADS)
                peak = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid_of(served)}/status").read_text())[0]
        return {
            "Peak memory, MB": int(peak) * 1024 / 1e6,
            "Start and format, ms": 1e3 * (started - began),
            "Status, ms": 1e3 * (answered - started),
            "Reads, k/s": measured["iops"] / 1e3,
        }

    bench.compare(
        "Ten times as much, 1 core",
        {
            "Forebay: 16 queues, 20 tenants, 100 GiB": run,
            "Forebay: 160 queues": partial(run, queues=160),
            "Forebay: 200 tenants": partial(run, tenants=200),
            "Forebay: 1,000 GiB": partial(run, gib=1000),
        },
    )
