"""Trains an embedding table that stays in a volume. Only each batch's rows are ever in the GPU's memory."""

import torch

import forebay

ROWS, WIDTH, BATCH = 100_000, 96, 512

with forebay.loopback() as service, service.attach() as client:
    # This copy is only for checking the result.
    table = torch.randn(ROWS, WIDTH, device=client.device)
    client.write_from("data", table)

    rows = client.empty((BATCH, WIDTH), torch.float32)
    for _ in range(10):
        # On a GPU, nothing in this loop waits, and the host never sees the indices.
        indices = torch.randperm(ROWS, device=client.device)[:BATCH]
        embedded = client.gather("data", indices, rows, rows=ROWS).detach().requires_grad_()
        embedded.square().sum().backward()
        client.scatter("data", indices, embedded.detach() - 0.25 * embedded.grad, rows=ROWS)
        table[indices] *= 0.5

    assert torch.equal(client.read_into("data", torch.empty_like(table)), table)
    print(f"trained on {client.device}; the table is the same as one in memory")
