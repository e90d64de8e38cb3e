"""Compiles a kernel that reads a stored file with CuPy, and runs it. It needs a GPU."""

from pathlib import Path

import cupy

import forebay

source = Path(__file__).with_name("count_lines.cu")
kernel = cupy.RawKernel(source.read_text(), "count_lines", options=("-std=c++17", f"-I{forebay.include_dir()}"))

with forebay.loopback() as service, service.attach(device=cupy.cuda.Device().id) as client:
    client.put_files("data", source)
    nsid, file = client.volumes()["data"].nsid, client.files("data")[source.name]
    key = cupy.array(list(file.key), cupy.uint8)
    pages = client.register(cupy.empty((8, 128, 4096), cupy.uint8))
    results = cupy.zeros(2, cupy.uint64)
    arguments = cupy.uint64(client.address), cupy.uint32(nsid), key, cupy.uint32(key.size), cupy.uint64(file.size_bytes)
    kernel((8,), (128,), (*arguments, pages, results))
    lines, status = results.tolist()

assert (lines, status) == (source.read_bytes().count(b"\n"), 0)
print(f"{lines} lines on a GPU, the same as Python counts")
