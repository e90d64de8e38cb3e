"""Model weights, embedding rows and KV-cache blocks from Forebay's volumes into GPU memory."""

from ._client import Client, attach
from ._kv import KVJob, KVStore
from ._lanes import File, Volume
from ._loopback import Loopback, loopback
from ._native import VERSION, Error

__version__ = VERSION
__all__ = ["Client", "Error", "File", "KVJob", "KVStore", "Loopback", "Volume", "attach", "loopback"]
