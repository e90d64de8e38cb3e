"""The suite of random I/O on a real disk, beside fio on the same file."""

import json
import shutil
from functools import partial

from compare import Bench, Failure, Sample, Skip
from load import measure
from service import TENANT, service, top_cores, volume
from service_process import output_of

MOST_BYTES = 1 << 30
DEPTH = 64
"""For Forebay this is threads, of which 32 return together on a GPU."""


def suite(bench: Bench) -> None:
    """A file in --folder, beside fio on the same file, and what GCM adds to its I/O. It needs fio."""
    if not shutil.which("fio"):
        raise Skip("fio is not installed")
    bench.machine["fio"] = output_of("fio", "--version").strip()
    size_bytes = min(bench.size_bytes, MOST_BYTES)

    def table(name: str, cipher: str, **more: object) -> str:
        return volume(name, f"file:{bench.folder}/{name}.img", cipher, size=size_bytes, scratch=True, **more)

    document = TENANT + table("plain", "none") + table("gcm", "aes-256-gcm")
    document += table("missing", "aes-256-gcm", metadata_cache="4KiB")
    with service(bench, document, top_cores(1)) as served:
        engine = bench.machine["File engine"] = served.volume_status("plain")["engine"]
        if "O_DIRECT" not in engine.split(", "):
            raise Skip(f"the disk of --folder is reached through the page cache: {engine}")

        def ours(name: str, *flags: str) -> Sample:
            run = measure(bench, served, name, size_bytes, "--threads", DEPTH, *flags)
            moved = run["operations"] * run["io_bytes"]
            return {
                "k/s": run["iops"] / 1e3,
                "Bytes read for each": run["backend_read_bytes"] / moved,
                "Bytes written for each": run["backend_written_bytes"] / moved,
            }

        def fio(work: str) -> Sample:
            flags = f"--name=peer --rw=rand{work} --bs=4k --iodepth={DEPTH} --direct=1 --norandommap --time_based"
            engine_flag = f"--ioengine={'io_uring' if engine.startswith('io_uring') else 'libaio'}"
            more = [engine_flag, f"--runtime={round(1000 * bench.seconds)}ms", f"--cpus_allowed={top_cores(1)[0]}"]
            text = output_of(
                "fio", *flags.split(), *more, "--filename=plain.img", "--output-format=json", cwd=bench.folder
            )
            job = json.loads(text[text.index("{") :])["jobs"][0]
            if job["error"] or job[work]["short_ios"]:
                raise Failure(f"fio had errors: {job}")
            return {"k/s": job[work]["iops"] / 1e3}

        # Forebay goes first, which fills the file.
        bench.compare(
            f"Random 4 KiB reads of a disk, {DEPTH} in flight, 1 core",
            {
                "Forebay, no cipher": partial(ours, "plain"),
                "fio": partial(fio, "read"),
                "Forebay, GCM": partial(ours, "gcm"),
                "Forebay, GCM, tags not cached": partial(ours, "missing"),
            },
        )
        bench.compare(
            f"Random 4 KiB writes to a disk, {DEPTH} in flight, 1 core",
            {
                "Forebay, no cipher": partial(ours, "plain", "--write"),
                "fio": partial(fio, "write"),
                "Forebay, GCM": partial(ours, "gcm", "--write"),
            },
        )
