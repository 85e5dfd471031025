"""Position encodings. Always in float32: bfloat16 has no 257."""

import math

import torch
from torch import Tensor, nn

from shoestring.settings.architecture import Architecture

BUCKETS = 32  # of distances, in T5
FARTHEST = 128  # the distance from which all share the last bucket
_SINUSOID_BASE = 10_000.0


class RotaryAngles(nn.Module):
    """Rotary positions. At position s, pair i of r channels has the angle s·base^(−2i/r)."""

    frequencies: Tensor

    def __init__(self, channels: int, base: float, stretch: dict[str, float] | None = None) -> None:
        super().__init__()
        exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
        frequencies = 1 / base**exponents
        if stretch:  # slow down the pairs that turned only a few times in the first context
            turns = frequencies * stretch["original_max_position_embeddings"] / (2 * math.pi)
            low = stretch["low_freq_factor"]
            high = stretch["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / stretch["factor"])
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, start: int, length: int) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines for `length` positions, from `start` on."""
        positions = torch.arange(start, start + length, device=self.frequencies.device)
        return self.at_positions(positions)

    def at_positions(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines of the angles at these positions."""
        angles = positions[..., None] * self.frequencies  # [..., length, r/2]
        return angles.cos(), angles.sin()


def rotary_channels(config: Architecture) -> int:
    """Return how many of a head's channels turn with the position: an even number."""
    return max(2, int(config.head_width * config.rope_share) // 2 * 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair of channels i and i + r/2. Those after the first r stay as they are."""
    half = cos.shape[-1]
    if 2 * half < x.shape[-1]:
        return torch.cat([rotate(x[..., : 2 * half], cos, sin), x[..., 2 * half :]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Sinusoid(nn.Module):
    """Fixed positions: channels 2i and 2i+1 hold a sine and a cosine, times a learned scalar."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.angles = RotaryAngles(width, _SINUSOID_BASE)
        self.scale = nn.Parameter(torch.full([1], width**-0.5))

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self.angles.frequencies
        return self.scale * torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class RelativeBias(nn.Embedding):
    """T5's relative positions: for each head, a learned score for each bucket of distances."""

    def __init__(self, heads: int, causal: bool) -> None:
        super().__init__(BUCKETS, heads)
        self.causal = causal

    def score_distances(self, start: int, length: int) -> Tensor:
        """Return the [1, heads, queries, keys] bias, for `length` queries after `start` tokens."""
        # Look up each distance once, since the gradient of a look-up is slow.
        distances = torch.arange(1 - start - length, length, device=self.weight.device)
        scores = self(bucket_of(distances, self.causal)).T
        # Fused attention refuses a bias whose last stride is not 1.
        return scores.contiguous().unfold(1, start + length, 1).flip(1).contiguous()[None]


def bucket_of(distances: Tensor, causal: bool) -> Tensor:
    """Return the bucket of each distance key − query: exact when near, then on a log scale.

    Unless attention is causal, the second half of the buckets is for keys that lie ahead.
    """
    if causal:
        return _bucket_on_one_side((-distances).clamp(min=0), BUCKETS)
    buckets = _bucket_on_one_side(distances.abs(), BUCKETS // 2)
    return torch.where(distances > 0, buckets + BUCKETS // 2, buckets)


def _bucket_on_one_side(distances: Tensor, count: int) -> Tensor:
    """Sort distances of 0 or more into `count` buckets, of which half hold one distance each."""
    exact = count // 2
    steps = (distances.clamp(min=1) / exact).log() / math.log(FARTHEST / exact) * (count - exact)
    return torch.where(distances < exact, distances, (exact + steps.long()).clamp(max=count - 1))
