"""What a LoRA adapter adds to the keys of its blocks. vLLM hashes its name and path, but not its weights."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

MAX_REMEMBERED = 4096


class Adapters:
    """It reads their files on a thread of its own."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "forebay-adapters")
        # The workers are no older, so they have loaded the present contents of any file that is.
        self._started_ns = int(psutil.Process().create_time() * 1e9)
        self._own = os.urandom(16)
        self._digests: dict[Path, bytes] = {}

    def salt(self, request: Any) -> Future[bytes]:
        """For a `LoRARequest`."""
        if request.load_inplace:
            self._own = os.urandom(16)
        return self._thread.submit(self._salt, Path(request.lora_path), self._own + b"%d" % request.lora_int_id)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _salt(self, folder: Path, private: bytes) -> bytes:
        """Where it cannot tell which weights the workers hold, no other engine finds the blocks."""
        try:
            files = sorted(path for path in folder.iterdir() if path.is_file())
            links = [path for path in (*files, folder, *folder.absolute().parents) if path.is_symlink()]
            if folder not in self._digests:
                if len(self._digests) >= MAX_REMEMBERED:
                    self._digests.clear()
                self._digests[folder] = _digest(files)
            changes = [path.stat().st_ctime_ns for path in (folder, *files)] + [it.lstat().st_ctime_ns for it in links]
        except OSError:
            return private
        return self._digests[folder] if max(changes) < self._started_ns else private + b" %d" % max(changes)


def _digest(files: list[Path]) -> bytes:
    digest = hashlib.sha256()
    for path in files:
        digest.update(repr((path.name, path.stat().st_size)).encode())
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.digest()
