"""What several of the Python package's tests use."""

from typing import Any


class OnlyDLPack:
    """A tensor of a framework that the package has never heard of."""

    def __init__(self, tensor: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__
