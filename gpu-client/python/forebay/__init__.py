"""Model weights, embedding rows and KV-cache blocks from Forebay's volumes into GPU memory."""

import os
import pkgutil

from ._client import Client, attach
from ._kv import KVJob, KVStore
from ._lanes import File, Volume
from ._loading import SafeFile, SafeSlice
from ._loopback import Loopback, loopback
from ._native import VERSION, Error

# A client that protoc generates for the control API is the package forebay.v1, in a folder of its own.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = VERSION
__all__ = [
    "Client",
    "Error",
    "File",
    "KVJob",
    "KVStore",
    "Loopback",
    "SafeFile",
    "SafeSlice",
    "Volume",
    "attach",
    "include_dir",
    "loopback",
]


def include_dir() -> str:
    """The folder that holds forebay.cuh, for kernels of your own."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")
