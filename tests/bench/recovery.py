"""The suite of a target's restart under many volumes, on the verbs double with a NIC's slow firmware."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from compare import Bench, Failure, Sample
from double import Fabric
from service import TENANT, pid_of, service, volume
from service_process import START_SECONDS, ServiceProcess

VOLUMES = 256
VOLUME_BYTES = 1 << 20
FIRMWARE_MICROSECONDS = 240
ADDRESSES = ("127.0.0.1", "127.0.0.2")
HOST = "nqn.2020-01.com.example:host"
SUBSYSTEM = "nqn.2026-12.io.forebay:bench"
AIM_SECONDS = 5
LOAD_SECONDS = AIM_SECONDS + 3
PAUSE, BACK = "The other tenant's longest read, ms", "All volumes back, s"
RESTART = "Forebay: the target restarts"


def suite(bench: Bench) -> None:
    """256 volumes on two RDMA paths while their target restarts."""
    fabric = Fabric(bench.folder / "fabric", len(ADDRESSES))
    (fabric.folder / "firmware_us").write_text(str(FIRMWARE_MICROSECONDS))
    environment = fabric.environment
    cores = sorted(os.sched_getaffinity(0))[::-1]
    reactors = max(1, len(cores) // 3)
    host_cores, target_cores = cores[:reactors], cores[reactors : 2 * reactors] or cores
    # The other tenant's threads, one for each reactor, must not wait for a core. If none is spare, they join those.
    client_cores = cores[2 * reactors :] or host_cores
    with service(bench, _target_document(bench.folder), target_cores, environment=environment) as target:
        _wait(target, "the target's volumes are online", _are_online)
        with service(bench, _host_document(), host_cores, f"--host-nqn={HOST}", environment=environment) as host:
            _wait(host, "the volumes are online", _are_online)
            _wait(host, "the paths are up", _has_all_paths)
            # So every volume has data, and a queue to each path on every reactor.
            _on_each_volume(lambda name: _load(host, name, 0.01, reactors, "--size", "256KiB", "--write"))
            stored = _on_each_volume(partial(_first_block, host))
            client = ServiceProcess(["taskset", "-c", _listed(client_cores), *host.program], host.folder)
            run = partial(_run, host, client, target, target_cores, reactors)
            with _confined(target_cores, host, target):
                comparison = bench.compare(
                    f"{VOLUMES} volumes on two paths, {reactors} cores, firmware of {FIRMWARE_MICROSECONDS} µs",
                    {RESTART: partial(run, restarts=True), "Forebay: it does not": partial(run, restarts=False)},
                )
            if _on_each_volume(partial(_first_block, host))[1:] != stored[1:]:
                raise Failure("a volume has other data after the restarts")
            controllers = len(target.json("status")["tenants"][0]["controllers"])
            records = [fabric.folder / f"resources/{pid_of(it)}.verbs-on-reactors" for it in (host, target)]
            verbs = sum(len(record.read_text().splitlines()) for record in records if record.exists())
    bench.at_most(f"Seconds until {VOLUMES} volumes are back", comparison.median(RESTART, BACK), AIM_SECONDS)
    bench.at_most("The other tenant's longest read meanwhile, in ms", comparison.median(RESTART, PAUSE), 5)
    bench.at_most("Controllers for those volumes", controllers, len(ADDRESSES))
    bench.at_most("Control verbs that reactors called", verbs, 0)


def _listed(cores: list[int]) -> str:
    return ",".join(map(str, cores))


@contextmanager
def _confined(cores: list[int], *services: ServiceProcess) -> Iterator[None]:
    """Keeps this program, what it starts, and all threads of the services but their reactors on `cores`."""
    for served in services:
        for thread in Path(f"/proc/{pid_of(served)}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                if not (thread / "comm").read_text().startswith("reactor"):
                    os.sched_setaffinity(int(thread.name), cores)
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _target_document(folder: Path) -> str:
    listeners = [f"nvme+rdma://{address}:4420" for address in ADDRESSES]
    document = f"listeners = {listeners}\n{TENANT}hosts = ['{HOST}']\n"
    for nsid in range(1, VOLUMES + 1):
        document += volume(f"v{nsid}", f"file:{folder}/{nsid}.img", "none", size=VOLUME_BYTES, nsid=nsid)
    return document


def _host_document() -> str:
    document = f"{TENANT}[tenants.other]\n"
    document += volume("other", "ram:", "none", tenant="other", size=VOLUME_BYTES)
    for nsid in range(1, VOLUMES + 1):
        paths = [f"nvme+rdma://{address}:4420/{SUBSYSTEM}/{nsid}" for address in ADDRESSES]
        document += volume(f"v{nsid}", paths, "none", scratch=True)
    return document


def _are_online(served: ServiceProcess) -> bool:
    return all(it["state"] == "online" for it in served.json("status")["volumes"])


def _has_all_paths(host: ServiceProcess) -> bool:
    return _usable_paths(host) == VOLUMES * len(ADDRESSES)


def _usable_paths(host: ServiceProcess) -> int:
    return sum(path["usable"] for it in host.json("status")["volumes"] for path in it["paths"])


def _wait(served: ServiceProcess, what: str, holds: Callable[[ServiceProcess], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not holds(served):
        if time.monotonic() > deadline:
            raise Failure(f"it took over {START_SECONDS} s until {what}")
        time.sleep(0.05)


def _on_each_volume(work: Callable[[str], object]) -> list[object]:
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, (f"v{nsid}" for nsid in range(1, VOLUMES + 1))))


def _first_block(host: ServiceProcess, name: str) -> bytes:
    host.run("get", name, f"{name}.block", "--length", 4096)
    return (host.folder / f"{name}.block").read_bytes()


def _load(host: ServiceProcess, name: str, seconds: float, threads: int, *flags: object) -> float:
    """Gives the longest I/O, in ms. Each thread has a queue, and so a reactor."""
    flags += ("--threads", threads, "--queues", threads, "--time", f"{round(1000 * seconds)}ms")
    results = host.json("bench", name, "--cpu", "--link", "shared-memory", *flags)
    return float(results["runs"][0]["max_microseconds"]) / 1e3


def _run(
    host: ServiceProcess, client: ServiceProcess, target: ServiceProcess, cores: list[int], threads: int, restarts: bool
) -> Sample:
    """The first volume is under verified load throughout, and so is the other tenant's, from `client`."""
    sample: Sample = {}
    with ThreadPoolExecutor(2) as pool:
        other = pool.submit(_load, client, "other", LOAD_SECONDS, threads)
        remote = pool.submit(_load, host, "v1", LOAD_SECONDS, threads)
        time.sleep(1)
        if restarts:
            target.kill()
            killed = time.monotonic()
            _wait(host, "the paths are down", lambda it: _usable_paths(it) == 0)
            target.launch("--cores", _listed(cores))
            _wait(host, "the paths are up again", _has_all_paths)
            _first_block(host, f"v{VOLUMES}")
            sample[BACK] = time.monotonic() - killed
        remote.result()
        return {PAUSE: other.result(), **sample}
