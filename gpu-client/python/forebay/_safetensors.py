"""The header of a safetensors file: a 64-bit length, then JSON that says where each tensor's bytes follow."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from . import _native
from ._tensors import Memory

# The limit of the safetensors library.
# limit: safetensors.header-bytes
MAX_HEADER_BYTES = 100_000_000
# limit: safetensors.dimensions
MAX_DIMENSIONS = 64
METADATA = "__metadata__"

# The bits of an element, and the type's name in PyTorch and in NumPy with ml_dtypes.
DTYPES: dict[str, tuple[int, str | None]] = {
    "BOOL": (8, "bool"),
    **{f"I{bits}": (bits, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (bits, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (bits, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": (16, "bfloat16"),
    "C64": (64, "complex64"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    # PyTorch packs two into an element, along the last dimension.
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, None),
    "F6_E3M2": (6, None),
}
_CODES = {name: code for code, (_, name) in DTYPES.items()}


class Entry(NamedTuple):
    code: str
    shape: tuple[int, ...]
    # Counted from the header's end.
    start: int
    end: int


def parse(header: bytes | bytearray) -> tuple[dict[str, Entry], int]:
    """The tensors in the order of their bytes, which they must cover exactly, and how many those are."""
    entries = {}
    end = 0
    for key, code, shape, start, end in _native.parse_tensor_header(bytes(header)):
        _check_dimensions(key, len(shape))
        # The library lets any shape pass that starts with a 0, but no framework can make such a tensor.
        if math.prod(filter(None, shape)) * DTYPES[code][0] >= 1 << 66:
            raise ValueError(f"the tensor {key!r} cannot have the shape {shape}")
        entries[key] = Entry(code, tuple(shape), start, end)
    return entries, end


def _is_metadata(metadata: object) -> bool:
    return isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)


def _check_dimensions(key: str, count: int) -> None:
    if count > MAX_DIMENSIONS:
        raise ValueError(f"the tensor {key!r} has {count} dimensions, and the limit is {MAX_DIMENSIONS}")


def compose(tensors: Mapping[str, Memory], metadata: Mapping[str, str] | None) -> tuple[bytes, dict[str, int]]:
    """The start of a file, and each tensor's offset in the file. The widest come first, which aligns all."""
    if metadata is not None and not _is_metadata(metadata):
        raise ValueError("the metadata must map text to text")
    for key, memory in tensors.items():
        if not isinstance(key, str) or key == METADATA:
            raise ValueError(f"{key!r} cannot be the key of a tensor")
        if memory.dtype not in _CODES or (_CODES[memory.dtype] == "F4" and not memory.shape):
            raise ValueError(f"safetensors cannot hold the tensor {key!r} of type {memory.dtype}")
        _check_dimensions(key, len(memory.shape))
    entries = []
    end = 0
    for key in sorted(tensors, key=lambda key: (-DTYPES[_CODES[tensors[key].dtype]][0], key)):
        code = _CODES[tensors[key].dtype]
        shape = list(tensors[key].shape)
        if code == "F4":
            shape[-1] *= 2
        entries.append((key, code, shape, end, end + tensors[key].nbytes))
        end += tensors[key].nbytes
    text = _native.format_tensor_header(entries, None if metadata is None else dict(metadata)).encode()
    # The format allows trailing spaces. With them, the data starts on a block.
    text += b" " * (-(8 + len(text)) % 4096)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the header would have {len(text)} bytes, and the limit is {MAX_HEADER_BYTES}")
    return len(text).to_bytes(8, "little") + text, {key: 8 + len(text) + start for key, _, _, start, _ in entries}
