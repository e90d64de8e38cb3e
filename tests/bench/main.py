"""Measures Forebay beside its peers, interleaved, and writes tables, JSON and plots.

A missed target is reported, and is no failure: the exit status is 1 only if data or counters were wrong.
"""

import argparse
import os
import platform
import re
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import checkpoint
import disk
import gpu
import instructions
import jobs
import link
import qos
import quotas
import recovery
import report
import scale
import spdk
import store
from compare import Bench, Failure, Skip
from service_process import ProgramError, output_of

SUITES: dict[str, Callable[[Bench], None]] = {
    "gpu": gpu.suite,
    "jobs": jobs.suite,
    "checkpoint": checkpoint.suite,
    "disk": disk.suite,
    "link": link.suite,
    "instructions": instructions.suite,
    "qos": qos.suite,
    "quotas": quotas.suite,
    "recovery": recovery.suite,
    "scale": scale.suite,
    "spdk": spdk.suite,
    "store": store.suite,
}


def _within(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least:g} to {most:g}")
        return float(text)

    return number


def _arguments() -> argparse.Namespace:
    suites = "".join(f"\n  {name:14}{(suite.__doc__ or '').splitlines()[0]}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="tests/bench/run",
        description=__doc__,
        epilog=f"suites:{suites}\n\nFOREBAY_BIN names a program to measure in place of a new build.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("target/bench"), help="default: %(default)s")
    parser.add_argument("--rounds", type=_within(1, 100), default=3, help="runs of each contender (%(default)s)")
    parser.add_argument("--seconds", type=_within(0.01, 600), default=2, help="of each run (%(default)s)")
    parser.add_argument("--gib", type=_within(1 / 16, 64), default=4, help="the data set's size (%(default)s)")
    parser.add_argument("--folder", type=Path, default=Path("/var/tmp"), help="on the disk to use (%(default)s)")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {name!r}; take any of: {', '.join(SUITES)}")
    if not arguments.folder.is_dir():
        parser.error(f"--folder {str(arguments.folder)!r} is not a folder")
    return arguments


def _machine(forebay: Path) -> dict[str, str]:
    model = re.search(r"model\s*: (.*)\nmodel name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{model[2]} (model {model[1]})" if model else platform.machine()
    return {
        "Program": output_of(forebay, "--version").strip(),
        "CPU": f"{len(os.sched_getaffinity(0))} x {cpu}",
        "Linux": platform.release(),
    }


def main() -> int:
    arguments = _arguments()
    # As an exception, so that services and files go.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    forebay = Path(os.environ["FOREBAY_BIN"]).resolve()
    size_bytes = int(arguments.gib * 1024) << 20
    bench = Bench(forebay, arguments.folder, int(arguments.rounds), arguments.seconds, size_bytes, _machine(forebay))
    failed = False
    for name in arguments.suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="forebay-", dir=arguments.folder) as folder:
            bench.folder = Path(folder).resolve()
            try:
                SUITES[name](bench)
            except Skip as reason:
                bench.skipped.append(f"the suite {name}, since {reason}")
            except (Failure, ProgramError) as failure:
                print(f"the suite {name} failed: {failure}", file=sys.stderr)
                bench.skipped.append(f"the rest of the suite {name}, which failed")
                failed = True
    print(report.write(bench, arguments.out))
    print(f"The results are in {arguments.out}.")
    return failed


if __name__ == "__main__":
    sys.exit(main())
