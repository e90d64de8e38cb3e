"""The header of a safetensors file: a 64-bit length, then JSON that says where each tensor's bytes follow."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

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


def parse_json(text: bytes | bytearray) -> dict[str, Any]:
    """Raises ValueError unless it is an object with no key twice."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) != len(pairs):
            raise ValueError("it has a key twice")
        return found

    try:
        parsed = json.loads(text.decode(), object_pairs_hook=unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError("it is not a JSON object")
    return parsed


def parse(header: bytes | bytearray) -> tuple[dict[str, Entry], int]:
    """The tensors in the order of their bytes, which they must cover exactly, and how many those are."""
    fields = parse_json(header)
    metadata = fields.pop(METADATA, None)
    if metadata is not None and not _is_metadata(metadata):
        raise ValueError("its metadata is not all text")
    entries = sorted(((key, _entry(key, value)) for key, value in fields.items()), key=lambda pair: pair[1][2:])
    covered = 0
    for key, entry in entries:
        if entry.start != covered:
            raise ValueError(f"the tensor {key!r} starts at {entry.start}, and the one before ends at {covered}")
        covered = entry.end
    return dict(entries), covered


def _is_metadata(metadata: object) -> bool:
    return isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def _check_dimensions(key: str, count: int) -> None:
    if count > MAX_DIMENSIONS:
        raise ValueError(f"the tensor {key!r} has {count} dimensions, and the limit is {MAX_DIMENSIONS}")


def _entry(key: str, fields: Any) -> Entry:
    fields = fields if isinstance(fields, dict) else {}
    code, shape, offsets = (fields.get(name) for name in ("dtype", "shape", "data_offsets"))
    if not isinstance(code, str) or code not in DTYPES:
        raise ValueError(f"the tensor {key!r} has the unknown type {str(code)[:40]!r}")
    if not (_are_sizes(shape) and _are_sizes(offsets) and len(offsets) == 2):
        raise ValueError(f"the tensor {key!r} lacks a proper shape or two offsets")
    _check_dimensions(key, len(shape))
    bits, (start, end) = DTYPES[code][0], offsets
    if math.prod(shape) * bits != (end - start) * 8 or math.prod(filter(None, shape)) * bits >= 1 << 66:
        raise ValueError(f"the tensor {key!r} of type {code} and shape {shape} cannot have {end - start} bytes")
    return Entry(code, tuple(shape), start, end)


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
    fields: dict[str, object] = {} if metadata is None else {METADATA: dict(metadata)}
    starts, end = {}, 0
    for key in sorted(tensors, key=lambda key: (-DTYPES[_CODES[tensors[key].dtype]][0], key)):
        code, shape = _CODES[tensors[key].dtype], tensors[key].shape
        starts[key], end = end, end + tensors[key].nbytes
        shape = (*shape[:-1], 2 * shape[-1]) if code == "F4" else shape
        fields[key] = {"dtype": code, "shape": shape, "data_offsets": (starts[key], end)}
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    # The format allows trailing spaces. With them, the data starts on a block.
    text += b" " * (-(8 + len(text)) % 4096)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the header would have {len(text)} bytes, and the limit is {MAX_HEADER_BYTES}")
    return len(text).to_bytes(8, "little") + text, {key: 8 + len(text) + start for key, start in starts.items()}
