"""The Python API of 0.1, with each argument by its name, and the KV blocks that 0.1 stored.

Usage: program.py CONTROL, for a service whose tenant "t" has stored/kv.img.gz as its volume "kv".
"""

import sys

import numpy as np

import forebay

options = {"device": "cpu", "path": "staged", "nic": None, "queues": 2, "depth": 8, "deadline": 600.0, "tls": None}
stored = [np.arange(4 * 600, dtype=np.float32).reshape(4, 2, 300), np.arange(4 * 333, dtype=np.int16).reshape(4, 333)]

with forebay.attach(control=sys.argv[1], tenant="t", **options) as client:
    for rank in range(2):
        caches = [np.zeros_like(cache) for cache in stored]
        shape = {"model": "m", "layout": "l", "rank": rank, "ranks": 2, "pages_per_block": 2}
        with client.kv_store(volume="kv", caches=caches, erase_volume=False, **shape) as store:
            assert (len(store), store.lookup(hashes=[b"first", b"second", b"third"])) == (2, 2)
            store.put(hashes=[b"third"], pages=[[0, 1]], stream=None).wait()
            store.get(hashes=[b"first", b"second"], pages=[[rank, 2], [3, 1 - rank]], stream=None).wait()
        assert all((cache == expected).all() for cache, expected in zip(caches, stored, strict=True))

service = forebay.loopback(volumes={"data": "2MiB", "files": 2 << 20, "kv": "1MiB"}, cores=1)
client = service.attach(**options)
assert isinstance(service, forebay.Loopback)
assert isinstance(client, forebay.Client)
assert all(isinstance(text, str) for text in (service.control, service.tenant, forebay.__version__))
assert (client.device, client.path) == ("cpu", "staged")
volume: forebay.Volume = client.volumes()["data"]
assert (volume.name, volume.size_bytes, volume.block_size, volume.read_only) == ("data", 2 << 20, 4096, False)

table = client.register(tensor=np.arange(12, dtype=np.int32).reshape(4, 3))
client.write_from(volume="data", tensor=table, offset=5, stream=None)
client.scatter(volume="data", indices=np.array([0]), source=table[3:], offset=5, rows=4, stream=None)
client.flush(volume="data")
out = client.empty(shape=(2, 3), dtype=np.int32, device="cpu")
client.gather(volume="data", indices=np.array([2, 0]), out=out, offset=5, rows=4, stream=None)
client.synchronize()
assert (out == table[2:]).all()
assert client.read_into(volume="data", tensor=bytearray(1), offset=5, stream=None) == b"\x09"

client.save_safetensors(volume="files", name="m", tensors={"t": table}, metadata={"a": "b"}, erase_volume=False)
piece = {"keys": ["t"], "rank": 1, "ranks": 2, "split": 0}
loaded = client.load_safetensors(volume="files", name="m", device="cpu", framework="numpy", **piece)
assert (loaded["t"] == table[2:]).all()
client.put_files(volume="files", path=__file__, name="program", erase_volume=False)
client.remove_files(volume="files", name="m")
(file,) = client.files(volume="files").values()
assert isinstance(file, forebay.File)
# Without `file.offset`, as the changelog says.
assert (file.volume, file.name, file.size_bytes > 0) == ("files", "program", True)
assert client.read_into(file, bytearray(3), 3) == b"The"

kv: forebay.KVStore = client.kv_store("kv", [table], model="m")
assert (kv.capacity > 0, kv.block_bytes) == (True, 12)
job: forebay.KVJob = kv.put_at(hashes=[b"h"], addresses=[[table.ctypes.data]], sizes=[12], stream=None)
job.wait()
assert job.done()
kv.pin(hashes=[b"h"])
kv.get_at(hashes=[b"h"], addresses=[[table.ctypes.data + 12]], sizes=[12], stream=None).wait()
kv.unpin(hashes=[b"h"])
assert table[1].tolist() == [0, 1, 2]
kv.close()

client.close()
service.close()
try:
    client.flush("data")
except forebay.Error:
    print("all held")
