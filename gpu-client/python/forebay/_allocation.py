"""Makes the tensors that stored bytes are read into."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, Literal

import numpy as np

from ._connection import Connection
from ._dtypes import NAMES
from ._tensors import device_name, parse_device

# The short names are those of the safetensors library.
Framework = Literal["torch", "numpy", "pt", "np"]


class Allocator:
    """For one framework, and for a device that is by default the client's."""

    def __init__(self, client: Connection, framework: Framework, device: object) -> None:
        self._framework = {"pt": "torch", "np": "numpy"}.get(framework, framework)
        if device is None:
            self.gpu = None if self._framework == "numpy" else client._main.gpu
        else:
            self.gpu = client._lanes_on(parse_device(device)).gpu
        if self._framework not in ("torch", "numpy") or (self._framework == "numpy" and self.gpu is not None):
            raise ValueError("the framework must be 'torch', or on the CPU 'numpy'")
        try:
            self._module = importlib.import_module(self._framework)
        except ImportError as error:
            raise ImportError("PyTorch is not installed; pass framework='numpy' for arrays") from error

    def empty(self, key: str, code: str, shape: tuple[int, ...]) -> Any:
        """`code` is a type of the safetensors format."""
        name, is_numpy = NAMES.get(code, code), self._module is np
        dtype = np.bool_ if is_numpy and name == "bool" else getattr(self._module, name, None)
        if dtype is None and is_numpy:
            with contextlib.suppress(ImportError):
                dtype = getattr(importlib.import_module("ml_dtypes"), name, None)
        if dtype is None:
            hint = "; the package ml_dtypes adds some" if is_numpy else ""
            raise ValueError(f"the tensor {key!r} has the type {code}, which {self._framework} lacks{hint}")
        return (
            np.empty(shape, dtype) if is_numpy else self._module.empty(shape, dtype=dtype, device=device_name(self.gpu))
        )
