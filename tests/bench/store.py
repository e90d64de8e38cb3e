"""The suite of stores. Its client is store_load.rs."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from compare import Bench, Failure, Sample, Skip
from service import TENANT, pid_of, service, top_cores, volume
from service_process import ServiceProcess, output_of

FILES = 1_000_000
VALUES = 10_000_000
SAVERS = 8
LARGE_VALUES = 256


def _command(bench: Bench, served: ServiceProcess, work: str, number: int) -> list[str]:
    return [str(bench.forebay.parent / "examples/store_load"), served.control, "data", work, str(number)]


def _run(bench: Bench, served: ServiceProcess, work: str, number: int) -> Sample:
    return dict(json.loads(output_of(*_command(bench, served, work, number))))


@contextmanager
def _service(bench: Bench) -> Iterator[ServiceProcess]:
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        document = TENANT + volume("data", f"file:{folder}/data.img", "aes-256-gcm", size="16GiB")
        with service(bench, document, top_cores(1)) as served:
            yield served


def _resident_bytes(served: ServiceProcess) -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid_of(served)}/status").read_text())[0])


def _holding(bench: Bench, what: str, count: int) -> Sample:
    with _service(bench) as served:
        empty_bytes = _resident_bytes(served)
        _run(bench, served, f"fill-{what}", count)
        while served.json("status")["volumes"][0]["store"]["busy"]:
            time.sleep(0.1)
        sample = _run(bench, served, f"probe-{what}", count)
        sample["Memory, bytes each"] = (_resident_bytes(served) - empty_bytes) / count
        if what == "values":
            served.kill()
            began = time.monotonic()
            served.serve("--cores", str(top_cores(1)[0]))
            _run(bench, served, "open-cache", count)
            sample["Start after a kill, s"] = time.monotonic() - began
        return sample


def _writing(bench: Bench, work: str) -> Sample:
    with _service(bench) as served:
        commands = [_command(bench, served, work, number) for number in range(SAVERS)]
        writers = [subprocess.Popen(it, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for it in commands]
        pipes = [(writer.stdin, writer.stdout) for writer in writers if writer.stdin and writer.stdout]
        for _, output in pipes:
            output.readline()
        began = time.monotonic()
        for start, _ in pipes:
            start.close()
        reports = [output.read() for _, output in pipes]
        seconds = time.monotonic() - began
        if {writer.wait() for writer in writers} != {0}:
            raise Failure("a writer has failed")
        return {"GB/s": sum(json.loads(report)["bytes"] for report in reports) / seconds / 1e9}


def _amplification(bench: Bench) -> float:
    with _service(bench) as served:
        _run(bench, served, "fill-large-values", LARGE_VALUES)
        return float(served.json("status")["volumes"][0]["backend_written_bytes"] / (LARGE_VALUES << 21))


def suite(bench: Bench) -> None:
    """Stores with a million files and ten million values, beside a tenth of that; saves beside raw writes."""
    if not (bench.forebay.parent / "examples/store_load").exists():
        raise Skip("the example store_load is not built beside the program")
    for what, count in (("files", FILES), ("values", VALUES)):
        small, large = (f"Forebay: {number:,} {what}" for number in (count // 10, count))
        contenders = {small: partial(_holding, bench, what, count // 10), large: partial(_holding, bench, what, count)}
        held = bench.compare(f"A store of {what}, GCM in a file, 1 core", contenders)
        for unit in ("Commit, µs", "Lookup, µs", "Read, µs"):
            bench.at_most(f"{unit[:-4]} with ten times the {what}", held.ratio(large, small, unit), 1.5)
    bench.at_most("Bytes of memory for each value", held.median(large, "Memory, bytes each"), 100)
    bench.at_most("Seconds to start with the large cache", held.median(large, "Start after a kill, s"), 5)
    bench.at_most("Microseconds to look up 1,000 values", held.median(large, "Lookup, µs"), 200)

    saves, raw = "Forebay: files", "Forebay: raw writes"
    contenders = {saves: partial(_writing, bench, "save"), raw: partial(_writing, bench, "write")}
    written = bench.compare(f"{SAVERS} processes write 64 MiB at a time, durably", contenders)
    bench.at_least("Saves, against raw writes", written.ratio(saves, raw, "GB/s"), 0.8)
    bench.at_most("Bytes written for each byte of 2 MiB values", _amplification(bench), 1.1)
