"""Stores tensors as a safetensors file, through the lanes of their devices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import _native
from ._batches import Batches
from ._connection import Connection
from ._dtypes import CODES
from ._packing import Packable, describe


def save(
    client: Connection,
    volume: str,
    name: str,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None,
    erase_volume: bool,
) -> None:
    described = {}
    for key, tensor in tensors.items():
        try:
            described[key] = describe(tensor)
            client._lanes_on(described[key].gpu)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot save {key!r}: {error}") from None
    if metadata is not None and not _is_metadata(metadata):
        raise ValueError("the metadata must map text to text")
    specs = [_spec(key, tensor) for key, tensor in described.items()]
    header, offsets, size = _native.compose_header(specs, None if metadata is None else dict(metadata))
    parts = [(describe(header), 0), *zip(described.values(), offsets, strict=True)]
    with client._host.change(volume, erase_volume) as change:
        draft = change.add(name, size)
        for gpu in {tensor.gpu for tensor, _ in parts}:
            with Batches(client._lanes_on(gpu), volume, write=True) as batches:
                for tensor, offset in parts:
                    if tensor.gpu == gpu:
                        batches.add_packed(tensor, draft, offset)


def _is_metadata(metadata: object) -> bool:
    return isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)


def _spec(key: object, tensor: Packable) -> tuple[str, str, list[int]]:
    if not isinstance(key, str):
        raise ValueError(f"{key!r} cannot be the key of a tensor")
    code, shape = CODES.get(tensor.dtype), list(tensor.shape)
    if code is None or (code == "F4" and not shape):
        raise ValueError(f"safetensors cannot hold the tensor {key!r} of type {tensor.dtype}")
    if code == "F4":
        shape[-1] *= 2
    return key, code, shape
