"""Model weights, embedding rows and KV-cache blocks from Forebay's volumes into GPU memory."""

import pkgutil

from ._client import Client, attach
from ._kv import KVJob, KVStore
from ._lanes import File, Volume
from ._loopback import Loopback, loopback
from ._native import VERSION, Error

# A client that protoc generates for the control API is the package forebay.v1, in a folder of its own.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = VERSION
__all__ = ["Client", "Error", "File", "KVJob", "KVStore", "Loopback", "Volume", "attach", "loopback"]
