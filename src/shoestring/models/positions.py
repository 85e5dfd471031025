"""Position encodings. Always in float32: bfloat16 has no 257."""

import math

import torch
from torch import Tensor, nn

from shoestring.settings.architecture import Architecture

BUCKETS, FARTHEST = 32, 128


class RotaryAngles(nn.Module):
    """At position s, pair i of r channels has the angle s·base^(−2i/r)."""

    frequencies: Tensor

    def __init__(self, channels: int, base: float, stretch: dict[str, float] | None = None) -> None:
        super().__init__()
        exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
        frequencies = 1 / base**exponents
        if stretch:  # slow down the pairs that turned only a few times in the first context
            turns = frequencies * stretch["original_max_position_embeddings"] / (2 * math.pi)
            low, high = stretch["low_freq_factor"], stretch["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / stretch["factor"])
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, start: int, length: int) -> tuple[Tensor, Tensor]:
        return self.at(torch.arange(start, start + length, device=self.frequencies.device))

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[..., None] * self.frequencies  # [..., length, r/2]
        return angles.cos(), angles.sin()


def rotary_channels(config: Architecture) -> int:
    return max(2, int(config.head_width * config.rope_share) // 2 * 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channels i and i + r/2. Those after the first r stay as they are."""
    half = cos.shape[-1]
    if 2 * half < x.shape[-1]:
        return torch.cat([rotate(x[..., : 2 * half], cos, sin), x[..., 2 * half :]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Sinusoid(nn.Module):
    """Channels 2i and 2i+1 hold the sine and the cosine, times one learned scalar."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.angles = RotaryAngles(width, 10_000.0)
        self.scale = nn.Parameter(torch.full([1], width**-0.5))

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self.angles.frequencies
        return self.scale * torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class RelativeBias(nn.Embedding):
    """T5's: for each head, a score for each bucket of distances."""

    def __init__(self, heads: int, causal: bool) -> None:
        super().__init__(BUCKETS, heads)
        self.causal = causal

    def between(self, start: int, length: int) -> Tensor:
        """[1, heads, queries, keys], for the last `length` positions as queries."""
        # Look up each distance once, since the gradient of a look-up is slow.
        distances = torch.arange(1 - start - length, length, device=self.weight.device)
        scores = self(bucket_of(distances, self.causal)).T
        # Fused attention refuses a bias whose last stride is not 1.
        return scores.contiguous().unfold(1, start + length, 1).flip(1).contiguous()[None]


def bucket_of(distances: Tensor, causal: bool) -> Tensor:
    """For key − query: exact when near, then on a log scale. Half are for keys ahead, if any."""
    count = BUCKETS if causal else BUCKETS // 2
    far, exact = (-distances).clamp(min=0) if causal else distances.abs(), count // 2
    steps = (far.clamp(min=1) / exact).log() / math.log(FARTHEST / exact) * (count - exact)
    bucket = torch.where(far < exact, far, (exact + steps.long()).clamp(max=count - 1))
    return bucket if causal else torch.where(distances > 0, bucket + count, bucket)
