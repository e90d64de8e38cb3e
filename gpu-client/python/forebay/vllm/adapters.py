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
        # Each folder's inode and digest, as it first found them.
        self._contents: dict[Path, tuple[int, bytes]] = {}

    def salt(self, request: Any) -> Future[bytes]:
        """For a `LoRARequest`."""
        if request.load_inplace:
            self.renew()
        return self._thread.submit(self._salt, Path(request.lora_path), self._own + b"%d" % request.lora_int_id)

    def renew(self) -> None:
        """From here on, the adapters whose weights it cannot tell may be others."""
        self._own = os.urandom(16)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _salt(self, folder: Path, private: bytes) -> bytes:
        """Where it cannot tell which weights the workers hold, no other engine finds the blocks."""
        try:
            files = sorted(path for path in folder.iterdir() if path.is_file())
            parents = folder.absolute().parents
            links = [path for path in (*files, folder, *parents) if path.is_symlink()]
            inode = folder.stat().st_ino
            if folder not in self._contents:
                if len(self._contents) >= MAX_REMEMBERED:
                    self._contents.clear()
                self._contents[folder] = inode, _digest(files)
            changes = [path.stat().st_ctime_ns for path in (folder, *files)] + [it.lstat().st_ctime_ns for it in links]
            # A parent that is renamed into place changes no time within it. A new entry changes both of its own.
            changes += [it.st_ctime_ns for it in map(Path.stat, parents) if it.st_ctime_ns != it.st_mtime_ns]
        except OSError:
            return private
        first_inode, digest = self._contents[folder]
        is_unchanged = inode == first_inode and max(changes) < self._started_ns
        return digest if is_unchanged else private + b" %d %d" % (inode, max(changes))


def _digest(files: list[Path]) -> bytes:
    digest = hashlib.sha256()
    for path in files:
        digest.update(repr((path.name, path.stat().st_size)).encode())
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.digest()
