"""A real service in a folder, for the Python tests and the benchmark. The crate beside it does the same for Rust."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Only a run that fails waits this long.
START_SECONDS = 120


class ProgramError(Exception):
    """A program has failed. The message holds its output."""


def output_of(*command: object, **options: Any) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise ProgramError(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


class ServiceProcess:
    """`program` is the command line that stands for `forebay`. The service and all commands run in `folder`."""

    def __init__(self, program: Sequence[object], folder: Path) -> None:
        self.program = [str(word) for word in program]
        self.folder = folder
        self.socket = folder / "state/control.sock"
        self.control = f"unix:{self.socket}"
        self.process: subprocess.Popen[bytes] | None = None

    def launch(self, *flags: object, under: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        """Starts the service in place of an earlier one, and does not wait for it."""
        self.kill()
        command = [*under, *self.program, "serve", f"--state-dir={self.socket.parent}", *map(str, flags)]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        return self.process

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def serve(self, *flags: object) -> None:
        """Starts the service, and waits until it answers."""
        process = self.launch(*flags)
        deadline = time.monotonic() + START_SECONDS
        while not self.is_listening():
            if process.poll() is not None or time.monotonic() > deadline:
                raise ProgramError(f"the service did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.002)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def run(self, *words: object) -> str:
        return output_of(*self.program, *words, cwd=self.folder, env={**os.environ, "FOREBAY_CONTROL": self.control})

    def json(self, *words: object) -> Any:
        return json.loads(self.run(*words, "--json"))

    def volume_status(self, name: str) -> Any:
        return next(volume for volume in self.json("status")["volumes"] if volume["name"] == name)
