"""The suite that counts the service's instructions for one command with callgrind, which other load hardly disturbs."""

import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from compare import Bench, Sample, Skip
from double import Fabric
from service import TENANT, pid_of, service, top_cores, volume
from service_process import ServiceProcess, output_of

SIZE_BYTES = 4 << 20
GCM = "aes-256-gcm"
HOST = "nqn.2020-01.com.example:dpu"
POOL = '[pools.pool]\ncapacity = { iops = 1000000000, bandwidth = "1TB/s" }\n'
CALLGRIND = ["valgrind", "-q", "--tool=callgrind", "--fair-sched=yes", "--instr-atstart=no", "--compress-strings=no"]
CALLGRIND += ["--separate-threads=yes"]
# The double stands for a NIC, so nothing counts from the entry to one of its verbs until the return.
CALLGRIND += [f"--toggle-collect={verb}" for verb in ("post_send", "post_receive", "poll_completions")]
CALLGRIND += ["--collect-atstart=yes"]
# What works on each byte of a payload.
BULK = re.compile(r"^(?!.*forebay).*(aes|gcm|ghash|aws_lc|mem(cpy|move|set)|crc_fast)", re.IGNORECASE)
# An empty poll of the double waits so long for a completion, uncounted, so the reactor never waits for its peers.
PROMPT_DOUBLE = "FOREBAY_VERBS_DOUBLE_POLL_US=1000"
OWN = "Outside the cipher, digests and copies"
RAM, POOLED, TCP = "A read from RAM", "The same in a pool", "A read over NVMe/TCP"
RDMA_READ, RDMA_WRITE = "A read by the RDMA link and NVMe/RDMA", "A write by the same"


def suite(bench: Bench) -> None:
    """The service's instructions for a 4 KiB command with GCM. It needs valgrind, and a program with its symbols."""
    if not shutil.which("valgrind"):
        raise Skip("valgrind is not installed")
    count = partial(_count, bench, Fabric(bench.folder / "fabric", 1))
    found = bench.compare(
        "Instructions for one command, with 64 in flight",
        {
            RAM: partial(count, "ram"),
            POOLED: partial(count, "ram", pool="pool"),
            TCP: partial(count, "tcp"),
            RDMA_READ: partial(count, "rdma"),
            RDMA_WRITE: partial(count, "rdma", writes=True),
        },
    )
    bench.at_most("Instructions for a read in a pool, to one outside", found.ratio(POOLED, RAM, OWN), 1.2)
    bench.at_most("Instructions for a read over NVMe/TCP", found.median(TCP, OWN), 3500)
    bench.at_most("Instructions for a read on a DPU's path", found.median(RDMA_READ, OWN), 3500)


def _count(bench: Bench, fabric: Fabric, storage: str, writes: bool = False, **more: str) -> Sample:
    launcher = fabric.environment if storage == "rdma" else []
    with ExitStack() as stack:
        backend = "ram:" if storage == "ram" else _start_target(bench, stack, storage, launcher)
        document = POOL + TENANT + volume("data", backend, GCM, size=SIZE_BYTES, scratch=True, **more)
        flags = ["--host-nqn", HOST, "--idle-poll", "5ms", *(["--rdma-link", "127.0.0.1:0"] if launcher else [])]
        counting = [*launcher, PROMPT_DOUBLE, *CALLGRIND, f"--callgrind-out-file={bench.folder / 'profile'}"]
        served = stack.enter_context(service(bench, document, top_cores(1), *flags, environment=counting))
        client = ServiceProcess(["env", *launcher, bench.forebay], served.folder)
        while client.volume_status("data")["state"] == "opening":
            time.sleep(0.1)
        if storage != "ram":
            client.run("format", "data", "--yes")
        load = partial(client.json, "bench", "data", "--cpu", "--threads", 64, "--queues", 1)
        load("--write", "--time", "10ms")
        # Until the checkpoint of those writes is over.
        time.sleep(2)
        output_of("callgrind_control", "-i", "on", pid_of(served))
        timed = partial(load, "--time", f"{max(round(bench.seconds), 4)}s")
        totals, commands = _profile(bench, client, pid_of(served), timed)
        read = {part: count / commands["reads"] for part, count in totals.items()}
        if not writes:
            return read
        # A run of writes ends by reading them back, which is taken off.
        totals, commands = _profile(bench, client, pid_of(served), partial(timed, "--write"))
        return {part: (count - commands["reads"] * read[part]) / commands["writes"] for part, count in totals.items()}


def _profile(bench: Bench, client: ServiceProcess, pid: int, run: Callable[[], object]) -> tuple[Sample, Counter[str]]:
    """The reactor's instructions since the last call, and the commands of `run`."""
    before = _commands(client)
    run()
    output_of("callgrind_control", "-d", pid)
    commands = _commands(client) - before
    threads = list(bench.folder.glob("profile.[0-9]*-*"))
    instructions = next(_by_function(it) for it in threads if "forebay_rings::serve::poller" in it.read_text())
    for thread in threads:
        thread.unlink()
    bulk = sum(count for name, count in instructions.items() if BULK.match(name))
    return {OWN: instructions.total() - bulk, "In those": bulk}, commands


def _start_target(bench: Bench, stack: ExitStack, transport: str, environment: Sequence[str]) -> str:
    """Gives the back end."""
    document = f"listeners = ['nvme+{transport}://127.0.0.1:0']\n{TENANT}hosts = ['{HOST}']\n"
    document += volume("disk", "ram:", "none", size=4 * SIZE_BYTES, nsid=1)
    target = stack.enter_context(service(bench, document, top_cores(2)[:1], environment=environment))
    return f"nvme+{transport}://{target.json('status')['listeners'][0]['bound']}/nqn.2026-12.io.forebay:bench/1"


def _commands(client: ServiceProcess) -> Counter[str]:
    counters = client.volume_status("data")["counters"]
    return Counter({kind: int(counters[kind]) for kind in ("reads", "writes")})


def _by_function(profile: Path) -> Counter[str]:
    """Each function's own instructions in a thread's profile."""
    instructions: Counter[str] = Counter()
    function = ""
    is_callees = False
    for line in profile.read_text().splitlines():
        key, _, value = line.partition("=")
        if key == "fn":
            function = value
        elif key == "calls":
            is_callees = True
        elif re.match(r"[-+*\d]", line):
            if not is_callees:
                instructions[function] += int([*line.split(), "0"][1])
            is_callees = False
    return instructions
