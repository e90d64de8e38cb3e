"""Contiguous copies of tensors whose memory does not hold their values one after the other."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ._tensors import Memory, StreamHandle, as_array, borrow, stream_for, view


class Packable(NamedTuple):
    """A tensor that is to be written. `pack` gives its bytes, and says whether they are a copy."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    gpu: int | None
    pack: Callable[[], tuple[Memory, bool]]


def describe(tensor: Any) -> Packable:
    """Copies nothing yet. Copies on a GPU, and the producer's own work, are ordered before `stream_for` that GPU."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if tensor.is_nested or tensor.is_quantized:
            raise ValueError("the tensor is nested or quantized, so it is more than one array of numbers")
        is_dense = tensor.layout == torch.strided and tensor.is_contiguous()
        if is_dense and not (tensor.is_conj() or tensor.is_neg()):
            return _as_it_is(view(tensor))
        like = view(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        like = like._replace(shape=tuple(tensor.shape), nbytes=tensor.numel() * tensor.element_size())
        return _by_copy(like, lambda: compact(tensor.detach().to_dense().resolve_conj().resolve_neg()))
    if hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray):
        return _describe_dlpack(tensor)
    array = tensor if isinstance(tensor, np.ndarray) else as_array(tensor)
    if array.flags.c_contiguous and array.dtype.isnative:
        return _as_it_is(view(array))
    native = array.dtype.newbyteorder("=")
    like = view(np.empty(0, native))._replace(shape=array.shape, nbytes=array.nbytes)
    return _by_copy(like, lambda: array.astype(native, order="C"))


def compact(tensor: Any) -> Any:
    """A contiguous copy of a PyTorch tensor or a NumPy array."""
    if isinstance(tensor, np.ndarray):
        return tensor.copy(order="C")
    torch = sys.modules["torch"]
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    assign(copy, tensor)
    return copy


def assign(target: Any, source: Any) -> None:
    """`target.copy_(source)`, also for the types that PyTorch can hold and not compute with."""
    torch = sys.modules["torch"]
    is_lazy = any(it.is_conj() or it.is_neg() for it in (target, source))
    if target.dtype == source.dtype and target.element_size() <= 2 and not is_lazy and type(target) is torch.Tensor:
        bits = torch.uint8 if target.element_size() == 1 else torch.int16
        target, source = target.view(bits), source.view(bits)
    target.copy_(source)


def _as_it_is(memory: Memory) -> Packable:
    return Packable(memory.dtype, memory.shape, memory.nbytes, memory.gpu, lambda: (memory, False))


def _by_copy(like: Memory, copy: Callable[[], object]) -> Packable:
    return _as_it_is(like)._replace(pack=lambda: (view(copy(), StreamHandle(stream_for(like.gpu))), True))


def _describe_dlpack(tensor: Any) -> Packable:
    memory, strides = borrow(tensor, None)
    if memory.gpu is not None:
        memory, strides = borrow(tensor, StreamHandle(stream_for(memory.gpu)))
    if strides is None:
        return _as_it_is(memory)
    if memory.gpu is None:
        return _by_copy(memory, lambda: _strided_bytes(memory, strides).copy(order="C"))
    if "cupy" in sys.modules and isinstance(tensor, sys.modules["cupy"].ndarray):
        return _by_copy(memory, lambda: tensor.copy(order="C"))
    if "torch" not in sys.modules or min(strides) < 0:
        raise ValueError("PyTorch must be imported to copy this GPU tensor, which cannot have negative strides")
    return _by_copy(memory, lambda: compact(sys.modules["torch"].from_dlpack(tensor)))


def _strided_bytes(memory: Memory, strides: list[int]) -> np.ndarray[Any, Any]:
    """With one more dimension for the bytes of an element, since NumPy lacks some of DLPack's types."""
    shape = (*memory.shape, memory.nbytes // int(np.prod(memory.shape)))
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (memory.address, True),
        "shape": shape,
        "strides": (*strides, 1),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, loan=memory))
