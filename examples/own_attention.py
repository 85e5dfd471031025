"""A new attention variant, compared with the usual one. From this folder:

shoestring compare sample --budget 20s --out gate --set model.width=64 --set model.layers=2 \\
    --grid 'model.module=own_attention:Decoder(gated=False),own_attention:Decoder(gated=True)'
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, gated: bool) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate = nn.Linear(width, heads) if gated else None
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        parts = self.qkv(normed).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2)
        if self.gate is not None:  # the idea: each token decides how much of each head it takes
            mixed = mixed * self.gate(normed).sigmoid()[..., None]
        x = x + self.out(mixed.flatten(2))
        return x + self.feed_forward(x)


class Decoder(nn.Module):
    """From ids to logits. shoestring passes the sizes, by these names."""

    def __init__(
        self, vocab_size: int, length: int, width: int, layers: int, heads: int, gated: bool = True
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads, gated) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocab_size, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
