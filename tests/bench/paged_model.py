"""A decoder of Llama's form with random weights and a paged KV cache, for first_token.py."""

from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

BLOCK_TOKENS = 16


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    vocabulary: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads


LLAMA_8B = Shape(32, 4096, 32, 8, 14_336, 128_256)
TINY = Shape(2, 128, 4, 2, 256, 256)


class PagedModel:
    def __init__(self, shape: Shape, pages: int, device: torch.device) -> None:
        def matrix(rows: int, columns: int) -> torch.Tensor:
            return torch.empty(rows, columns, dtype=torch.bfloat16, device=device).normal_(std=columns**-0.5)

        self.shape = shape
        width, kv_width = shape.width, shape.kv_heads * shape.head_width
        sizes = [
            (width + 2 * kv_width, width),
            (width, width),
            (2 * shape.feed_forward, width),
            (width, shape.feed_forward),
        ]
        self._layers = [[matrix(*size) for size in sizes] for _ in range(shape.layers)]
        self._embedding, self._head = matrix(shape.vocabulary, width), matrix(shape.vocabulary, width)
        # By layer and page: for each token, its keys and then its values.
        self.cache = torch.zeros(shape.layers, pages, BLOCK_TOKENS, 2 * kv_width, dtype=torch.bfloat16, device=device)

    @torch.no_grad()
    def logits(self, tokens: torch.Tensor, pages: torch.Tensor, cached: int) -> torch.Tensor:
        """Those after the last token. The first `cached` tokens are in their `pages`, and it fills the others."""
        shape, count = self.shape, len(tokens) - cached
        turn = self._rotation(cached, len(tokens))
        mask = causal_lower_right(count, len(tokens)) if cached else None
        hidden = self._embedding[tokens[cached:]]
        for cache, (qkv, output, gate_up, down) in zip(self.cache, self._layers, strict=True):
            heads = functional.linear(self._norm(hidden), qkv).view(count, -1, shape.head_width)
            rotated = heads[:, : shape.heads + shape.kv_heads]
            rotated.copy_(torch.addcmul(rotated * turn[0], rotated.roll(shape.head_width // 2, -1), turn[1]))
            queries, kv = heads[:, : shape.heads], heads[:, shape.heads :]
            cache[pages[cached // BLOCK_TOKENS :]] = kv.reshape(-1, *cache.shape[1:])
            if cached:
                kv = cache[pages].view(len(tokens), -1, shape.head_width)
            keys, values = kv.transpose(0, 1)[None].chunk(2, dim=1)
            attended = functional.scaled_dot_product_attention(
                queries.transpose(0, 1)[None], keys, values, mask, is_causal=not cached, enable_gqa=True
            )
            hidden = hidden + functional.linear(attended[0].transpose(0, 1).flatten(1), output)
            gate, up = functional.linear(self._norm(hidden), gate_up).chunk(2, dim=-1)
            hidden = hidden + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(self._norm(hidden[-1]), self._head)

    def _norm(self, hidden: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(hidden, [self.shape.width], eps=1e-5)

    def _rotation(self, start: int, end: int) -> torch.Tensor:
        """For each position, the factors of a head and of that head with its halves swapped."""
        half, device = self.shape.head_width // 2, self.cache.device
        angles = torch.arange(start, end, device=device)[:, None, None] * 5e5 ** (
            -torch.arange(half, device=device) / half
        )
        cosines, sines = angles.cos(), angles.sin()
        return torch.stack([torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)]).bfloat16()
