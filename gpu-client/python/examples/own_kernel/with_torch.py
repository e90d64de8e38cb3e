"""Builds a PyTorch extension whose kernel reads a stored file, and runs it on a GPU or else on CPU lanes."""

import tempfile
from pathlib import Path

import setuptools
import torch
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

import forebay

HERE = Path(__file__).resolve().parent

with tempfile.TemporaryDirectory() as folder, forebay.loopback() as service, service.attach() as client:
    on_gpu = client.device != "cpu"
    kind, source = (CUDAExtension, "operator.cu") if on_gpu else (CppExtension, "operator_cpu.cpp")
    flags = {"cxx": ["-O0", "-g0", "-fno-strict-aliasing"], "nvcc": []}
    extension = kind("lines", [str(HERE / source)], include_dirs=[forebay.include_dir()], extra_compile_args=flags)
    setuptools.setup(
        name="lines",
        packages=[],
        ext_modules=[extension],
        cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False, no_python_abi_suffix=True)},
        script_args=["--quiet", "build_ext", "--build-lib", folder, "--build-temp", folder],
    )
    torch.ops.load_library(f"{folder}/lines.so")

    client.put_files("data", Path(forebay.include_dir(), "forebay.cuh"))
    nsid, file = client.volumes()["data"].nsid, client.files("data")["forebay.cuh"]
    key = torch.tensor(list(file.key), dtype=torch.uint8, device=client.device)
    pages = client.empty((8, 128, 4096) if on_gpu else (4, 1, 4096), torch.uint8)
    results = torch.zeros(2, dtype=torch.int64, device=client.device)
    torch.ops.lines.count(client.address, nsid, key, file.size_bytes, pages, results)
    lines, status = results.tolist()

assert (lines, status) == (Path(forebay.include_dir(), "forebay.cuh").read_bytes().count(b"\n"), 0)
print(f"{lines} lines on {'a GPU' if on_gpu else 'CPU lanes'}, the same as Python counts")
