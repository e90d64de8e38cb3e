"""Stores a table in a volume, and gathers some of its rows."""

import torch

import forebay

service = forebay.loopback()  # a private service, with an encrypted volume "data" in RAM
with forebay.attach(service.control, tenant=service.tenant) as client:
    table = torch.randn(100_000, 96, device=client.device)
    client.write_from("data", table)
    indices = torch.randint(100_000, (512,), device=client.device)
    rows = client.gather("data", indices, client.empty((512, 96), torch.float32))
    assert torch.equal(rows, table[indices])
    print(f"gathered {len(rows)} rows on {client.device}, and they are the same")
