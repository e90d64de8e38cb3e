"""Finds NVRTC in NVIDIA's wheels, which PyTorch and CuPy install outside the loader's path."""

import contextlib
import ctypes
import functools
import importlib.util
from pathlib import Path


@functools.cache
def preload() -> None:
    """Loads it if it is there, after which the native half finds it by name."""
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations or [] if package else []
    for folder in (Path(root, part, "lib") for root in roots for part in ("cu13", "cuda_nvrtc")):
        # NVRTC looks for its builtins on the loader's path alone, so they come first.
        libraries = [*folder.glob("libnvrtc-builtins.so.*"), *folder.glob("libnvrtc.so.*")]
        with contextlib.suppress(OSError):
            if [ctypes.CDLL(str(library)) for library in libraries]:
                return
