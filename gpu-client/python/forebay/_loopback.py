"""A private service: a child process with encrypted volumes in its RAM, and a temporary folder."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import _native
from ._client import Client, attach

_START_SECONDS = 120
_MAX_TEMP_DIR_BYTES = 64
# Polling cores are poor neighbours, and more than these outrun a GPU's link.
_MAX_DEFAULT_CORES = 14


class Loopback:
    """A private service, from `loopback`. It ends when it is closed, or at the latest with this process."""

    tenant = "loopback"

    def __init__(self, volumes: Mapping[str, int | str], cores: int | None) -> None:
        # Batch schedulers set a TMPDIR that is too long to hold a socket.
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_DIR_BYTES else "/tmp"
        folder, children = Path(tempfile.mkdtemp(prefix="forebay-", dir=parent)), list[subprocess.Popen[bytes]]()
        # Clients may outlive this object, so only `close` and the process's end stop the service.
        self._stop = weakref.finalize(Loopback, _stop, os.getpid(), children, folder)
        self._socket = folder / "control.sock"
        try:
            children.append(_start(folder, volumes, _choose_cores(cores)))
            self._await(children[0], folder)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Loopback:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def control(self) -> str:
        """The address for `attach`, and for the `--control` flag of commands."""
        return f"unix:{self._socket}"

    def attach(self, **options: Any) -> Client:
        """`forebay.attach` to this service."""
        return attach(self.control, self.tenant, **options)

    def close(self) -> None:
        """Stops the service. The volumes' data is gone."""
        self._stop()

    def _await(self, child: subprocess.Popen[bytes], folder: Path) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while child.poll() is None and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
                return probe.connect(str(self._socket))
            time.sleep(0.01)
        raise _native.Error(f"the service did not start: {(folder / 'log').read_text(errors='replace').strip()}")


def loopback(volumes: Mapping[str, int | str] | None = None, *, cores: int | None = None) -> Loopback:
    """Starts a private service, whose volumes are in RAM and encrypted with AES-256-GCM.

    `volumes` maps names to sizes, and is {"data": "1GiB"} by default. RAM is taken as they are written. By default
    the service leaves two cores free, and takes at most 14.
    """
    return Loopback({"data": "1GiB"} if volumes is None else volumes, cores)


def _choose_cores(count: int | None) -> list[int]:
    allowed = sorted(os.sched_getaffinity(0))
    if count is None:
        usable = len(allowed)
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
            usable = min(usable, quota // period)
        count = max(min(usable - 2, _MAX_DEFAULT_CORES), 1)
    if not 1 <= count <= len(allowed):
        raise ValueError(f"the service can have 1 to {len(allowed)} cores here, not {count}")
    return allowed[-count:]


def _start(folder: Path, volumes: Mapping[str, int | str], cores: list[int]) -> subprocess.Popen[bytes]:
    document = f"[tenants.{Loopback.tenant}]\n"
    for name, size in volumes.items():
        # What JSON makes of text and numbers is also TOML.
        document += f"[volumes.{json.dumps(name, ensure_ascii=False)}]\nsize = {json.dumps(size)}\n"
        document += f"tenant = '{Loopback.tenant}'\nbackend = 'ram:'\nkey = 'file:key'\n"
    (folder / "volumes.toml").write_text(document, encoding="utf-8")
    (folder / "key").touch(0o600)
    (folder / "key").write_text(os.urandom(64).hex())
    flags = ["--state-dir", str(folder), "--apply", "volumes.toml", "--cores", ",".join(map(str, cores))]
    command = [sys.executable, "-c", f"from forebay._loopback import _serve; _serve({os.getpid()})", *flags]
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    with (folder / "log").open("wb") as log:
        # In a session of its own, so that Ctrl-C in a notebook leaves it running.
        return subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _stop(process: int, children: list[subprocess.Popen[bytes]], folder: Path) -> None:
    if process == os.getpid():
        # The volumes are in RAM, so there is nothing to drain.
        for child in children:
            child.kill()
            child.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _serve(parent: int) -> None:
    """Runs in the child. The kernel's own signal for a parent's death would come when one of its threads ends."""
    folder = os.getcwd()

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    sys.exit(not _native.main(["forebay", "serve", *sys.argv[1:]], []))
