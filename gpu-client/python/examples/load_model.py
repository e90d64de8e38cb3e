"""Stores a model in an encrypted volume, and loads its weights from there."""

import argparse
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch

import forebay

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder, or a hub's model"
)
folder = Path(parser.parse_args().model)
if not folder.is_dir():
    folder = Path(huggingface_hub.snapshot_download(str(folder), allow_patterns=["model*.safetensors*", "config.json"]))
size = sum(path.stat().st_size for path in folder.rglob("*"))

with forebay.loopback({"models": (size // 2**20 + 64) * 2**20}) as service, service.attach() as client:
    client.put_files("models", folder, "model")
    weights = client.load_safetensors("models", "model")

for path in folder.glob("model*.safetensors"):
    for key, expected in safetensors.torch.load_file(path).items():
        assert torch.equal(weights[key].cpu(), expected), key
print(f"{len(weights)} tensors on {client.device}, the same as safetensors loads")
