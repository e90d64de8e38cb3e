"""Starts private Forebay services, and runs other programs."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compare import Bench, Failure

TENANT = """
[tenants.bench]
# No machine reaches these limits, so every command is accounted for and none is delayed.
limit = { iops = 1000000000, bandwidth = "1TB/s" }
"""
START_SECONDS = 120


def output_of(*command: object, cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Failure(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr or done.stdout}")
    return done.stdout


def top_cores(count: int) -> list[int]:
    """The last cores that we may use. The first ones are left to clients."""
    return sorted(os.sched_getaffinity(0))[-count:]


def volume(name: str, backend: str, cipher: str, **more: object) -> str:
    """A table for a volume of `TENANT`."""
    key = {} if cipher == "none" else {"key": "file:volume.key"}
    fields = {"tenant": "bench", "backend": backend, "cipher": cipher, **key, **more}
    return f"[volumes.{name}]\n" + "".join(f"{field} = {json.dumps(value)}\n" for field, value in fields.items())


@dataclass
class Service:
    forebay: Path
    folder: Path
    pid: int

    def command(self, *words: object) -> str:
        return output_of(self.forebay, *words, "--control", f"unix:{self.folder}/state/control.sock")

    def json(self, *words: object) -> Any:
        return json.loads(self.command(*words, "--json"))

    def volume_status(self, name: str) -> Any:
        return next(volume for volume in self.json("status")["volumes"] if volume["name"] == name)


@contextmanager
def service(bench: Bench, document: str, cores: Sequence[int], *flags: str) -> Iterator[Service]:
    """A service with a reactor on each of `cores`. The document may name the key `file:volume.key`."""
    with tempfile.TemporaryDirectory(dir=bench.folder) as name:
        folder = Path(name)
        (folder / "forebay.toml").write_text(document)
        output_of(bench.forebay, "key", "new", folder / "volume.key")
        command = [str(bench.forebay), "serve", "--state-dir", "state", "--apply", "forebay.toml"]
        command += ["--cores", ",".join(map(str, cores)), *flags]
        with open(folder / "log", "wb") as log:
            process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _listens(folder / "state/control.sock"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"a service did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.002)
            yield Service(bench.forebay, folder, process.pid)
        finally:
            process.kill()
            process.wait()


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
