"""Each release's Python program and KV blocks, from tests/released, against the present package."""

import gzip
import subprocess
import sys
from pathlib import Path

VOLUME = "[volumes.kv]\ntenant = 't'\nbackend = 'file:kv{}.img'\ncipher = 'none'\n"


def test_released_programs_run_and_find_their_blocks(daemon):
    programs = sorted(Path(__file__).parents[3].glob("tests/released/*/program.py"))
    assert programs
    document = daemon.folder / "volumes.toml"
    others = document.read_text()
    for number, program in enumerate(programs):
        image = gzip.decompress((program.parent / "stored/kv.img.gz").read_bytes())
        (daemon.folder / f"kv{number}.img").write_bytes(image)
        document.write_text(others + VOLUME.format(number))
        daemon.run("apply", document)
        assert subprocess.check_output([sys.executable, program, daemon.control], text=True) == "all held\n"
