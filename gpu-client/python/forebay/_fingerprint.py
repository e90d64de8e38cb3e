"""A digest of every byte of a model's weights, computed on the device that holds them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator

import torch

_ROW_WORDS = 1 << 14
# The products take twice as much memory again.
_CHUNK_BYTES = 16 << 20


def fingerprint(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """It is the same on any device. It tells models apart, and is no defence against weights made to collide.

    Each row of 32-bit words is summed with fixed pseudorandom 64-bit factors, and the host hashes those sums. Two rows
    that differ have the same sum for one choice of factors in 2**32 at worst.
    """
    seed = bytearray(hashlib.shake_128(b"forebay weights").digest(8 * _ROW_WORDS))
    factors = {torch.device("cpu"): torch.frombuffer(seed, dtype=torch.int64)}
    digest = hashlib.blake2b(digest_size=32)
    for name, tensor in tensors:
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        if not has_bytes(tensor):
            continue
        if tensor.device not in factors:
            factors[tensor.device] = factors[torch.device("cpu")].to(tensor.device)
        sums = [(rows * factors[tensor.device]).sum(dim=1) for rows in _rows(tensor)]
        digest.update(torch.cat(sums).cpu().numpy().tobytes())
    return digest.hexdigest()


def has_bytes(tensor: torch.Tensor) -> bool:
    """An engine may free a tensor's storage and keep its shape."""
    return bool(not tensor.is_meta and tensor.numel() and tensor.untyped_storage().nbytes())


def _rows(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    # Quantized weights are often transposed views, which need no copy in the order of their memory.
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    data = tensor.data.permute(order).contiguous().view(-1)
    for chunk in data.as_strided([data.numel()], [1]).view(torch.uint8).split(_CHUNK_BYTES):  # type: ignore[no-untyped-call]
        padding = -len(chunk) % (4 * _ROW_WORDS)
        if padding or chunk.storage_offset() % 4:
            chunk = torch.cat([chunk, chunk.new_zeros(padding)])
        yield chunk.view(torch.int32).view(-1, _ROW_WORDS)
