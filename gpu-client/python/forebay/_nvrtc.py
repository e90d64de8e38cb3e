"""Shows the native half the folders of NVIDIA's wheels, which PyTorch and CuPy install outside the loader's path."""

import functools
import importlib.util
from pathlib import Path

from . import _native


@functools.cache
def preload() -> None:
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations or [] if package else []
    _native.load_nvrtc([Path(root, part, "lib") for root in roots for part in ("cu13", "cuda_nvrtc")])
