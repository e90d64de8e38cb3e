"""A storage writer and reader for `torch.distributed.checkpoint`. Importing this imports PyTorch."""

from ._format import Place
from ._reader import Reader
from ._stager import DeviceStager
from ._writer import Writer

__all__ = ["DeviceStager", "Place", "Reader", "Writer"]
