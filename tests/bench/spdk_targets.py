"""Starts SPDK's NVMe/TCP target and Forebay's, alike: on one core, on loopback, with namespaces in RAM."""

import json
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from compare import Bench, Failure
from service import TENANT, pid_of, service, volume
from service_process import START_SECONDS

NQN = "nqn.2026-12.io.forebay:bench"
HOST_NQN = "nqn.2026-12.io.forebay:bench-host"


@dataclass
class Counters:
    read_bytes: int
    written_bytes: int
    busy_seconds: float
    """The time in rounds of the target's poll loop that did work."""


@dataclass
class Namespace:
    pid: int
    port: int
    nsid: int
    counters: Callable[[], Counters]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Both targets have the same core, and SPDK's polls without pause. So each is stopped between its runs."""
        os.kill(self.pid, signal.SIGCONT)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGSTOP)


@contextmanager
def forebay_target(bench: Bench, core: int, size_bytes: int) -> Iterator[dict[str, Namespace]]:
    """A namespace for each cipher."""
    ciphers = {"none": "none", "xts": "aes-256-xts", "gcm": "aes-256-gcm"}
    document = f'listeners = ["nvme+tcp://127.0.0.1:0"]\n{TENANT}hosts = ["{HOST_NQN}"]\n'
    for name, cipher in ciphers.items():
        more = {"sector_size": 4096} if name == "xts" else {}
        document += volume(name, "ram:", cipher, size=size_bytes, **more)
    with service(bench, document, [core]) as ours:

        def counters(name: str) -> Counters:
            status = ours.json("status")
            counted = next(it for it in status["volumes"] if it["name"] == name)["counters"]
            if counted["errors"] or counted["throttled"]:
                raise Failure(f"Forebay's target failed or delayed commands: {counted}")
            return Counters(counted["read_bytes"], counted["written_bytes"], sum(status["busy_nanos"]) / 1e9)

        status = ours.json("status")
        port = int(status["listeners"][0]["bound"].rpartition(":")[2])
        nsids = {it["name"]: it["nsid"] for it in status["volumes"]}
        yield {name: Namespace(pid_of(ours), port, nsids[name], partial(counters, name)) for name in ciphers}


def _call(path: Path, method: str, **params: object) -> Any:
    request = {"jsonrpc": "2.0", "id": 1, "method": method} | ({"params": params} if params else {})
    with socket.socket(socket.AF_UNIX) as rpc:
        rpc.settimeout(START_SECONDS)
        rpc.connect(str(path))
        rpc.sendall(json.dumps(request).encode())
        with rpc.makefile() as lines:
            answer = json.loads(lines.readline() or "{}")
    if "result" not in answer:
        raise Failure(f"SPDK refused {method}: {answer.get('error', 'it gave no answer')}")
    return answer["result"]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _configure(path: Path, pid: int, size_bytes: int) -> dict[str, Namespace]:
    """All is as SPDK ships it, but for queues as deep as Forebay's: one entry of its 128 would stay empty."""
    for name in ("none", "stored"):
        _call(path, "bdev_malloc_create", name=name, block_size=4096, num_blocks=size_bytes // 4096)
    keys = {"key": secrets.token_hex(32), "key2": secrets.token_hex(32)}
    _call(path, "accel_crypto_key_create", name="key", cipher="AES_XTS", **keys)
    _call(path, "bdev_crypto_create", name="xts", base_bdev_name="stored", key_name="key")
    _call(path, "nvmf_create_transport", trtype="TCP", max_queue_depth=256)
    _call(path, "nvmf_create_subsystem", nqn=NQN)
    _call(path, "nvmf_subsystem_add_host", nqn=NQN, host=HOST_NQN)
    port = _free_port()
    address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": str(port)}
    _call(path, "nvmf_subsystem_add_listener", nqn=NQN, listen_address=address)

    def namespace(name: str) -> Namespace:
        def counters() -> Counters:
            counted = next(it for it in _call(path, "bdev_get_iostat")["bdevs"] if it["name"] == name)
            reactors = _call(path, "framework_get_reactors")
            busy_ticks = sum(reactor["busy"] for reactor in reactors["reactors"])
            return Counters(counted["bytes_read"], counted["bytes_written"], busy_ticks / reactors["tick_rate"])

        nsid = _call(path, "nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": name})
        return Namespace(pid, port, nsid, counters)

    return {name: namespace(name) for name in ("none", "xts")}


@contextmanager
def spdk_target(bench: Bench, program: Path, core: int, size_bytes: int) -> Iterator[dict[str, Namespace]]:
    """A namespace for each cipher that it has."""
    path, log = bench.folder / "spdk.sock", bench.folder / "spdk.log"
    command = [str(program), "--rpc-socket", str(path), "--cpumask", f"[{core}]", "--disable-cpumask-locks"]
    command += ["--no-huge", "--mem-size", str((2 * size_bytes >> 20) + 768), "--no-pci", "--num-trace-entries", "0"]
    with open(log, "wb") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                _call(path, "framework_wait_init")
                break
            except OSError as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"{program} did not start:\n{log.read_text()}") from error
                time.sleep(0.01)
        bench.machine["SPDK"] = _call(path, "spdk_get_version")["version"]
        yield _configure(path, process.pid, size_bytes)
    finally:
        process.kill()
        process.wait()
