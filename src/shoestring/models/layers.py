"""The small layers that every family is built from."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.kernels.branch import enter_branch, leave_branch
from shoestring.kernels.build import serve, serve_product
from shoestring.kernels.dropout import hashed_dropout
from shoestring.kernels.elementwise import GATES, Gate, Norm
from shoestring.settings.architecture import Architecture

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


class Projection(nn.Linear):
    """Linear maps that share an input, run as one product. An `is_output` one ends a branch."""

    def __init__(self, inputs: int, *outputs: int, bias: bool = False, is_output: bool = False):
        super().__init__(inputs, sum(outputs), bias)
        self.parts = outputs if len(outputs) > 1 else None
        self.is_output = is_output

    def reset_parameters(self) -> None:
        """Do nothing, since `init_model` sets the weights."""


class TokenHead(Projection):
    """The map to logits. Like an embedding it has a row for each id, and may be `sparse`."""

    sparse = False


def rms_norm(x: Tensor, weight: Tensor, eps: float | None) -> Tensor:
    """Return weight·x/RMS(x), in float32."""
    x = x.float()
    weight = weight.float()  # FSDP may have gathered it in bf16
    if serve(x):
        return Norm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class RMSNorm(nn.RMSNorm):
    """Torch's layer, but always in float32, and by a kernel where there is one."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    """Torch's layer, but always in float32."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return F.layer_norm(x.float(), self.normalized_shape, self.weight.float(), bias, self.eps)


def make_norm(config: Architecture, width: int | None = None, is_present: bool = True) -> nn.Module:
    """Return the design's kind of norm, or an identity for a place where it has none."""
    if not is_present:
        return nn.Identity()
    if config.norm == "rms":
        return RMSNorm(width or config.width, config.norm_eps)
    return LayerNorm(width or config.width, config.norm_eps, bias=config.norm_bias)


class Dropout(nn.Dropout):
    """Dropout, and the sum with any residual: on a CPU by a hash, if the model is made for it."""

    def __init__(self, config: Architecture) -> None:
        super().__init__(config.dropout)
        self.is_hashed = config.hashed_dropout

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.is_hashed and self.training and x.is_cpu and not torch.compiler.is_compiling():
            return hashed_dropout(x, self.p, residual)
        dropped = super().forward(x)
        if residual is None:
            return dropped
        return residual + dropped


class Branch(nn.Module):
    """What a block adds to its input: a map in, some mixing, and a map out."""

    out: Projection
    mix: Callable[..., Tensor]
    gate: str | None = None  # the activation, if the mixing is only a gate that has a kernel

    @property
    def entry(self) -> Projection:
        """Return the map in."""
        raise NotImplementedError

    def forward(self, x: Tensor, *context: object) -> Tensor:
        return self.out(self.mix(self.entry(x), *context))

    def can_fuse(self, x: Tensor, norm: nn.Module) -> bool:
        """Tell whether kernels can run its maps, with the norm before them and the sum after."""
        has_bias = any(
            getattr(each, "bias", None) is not None for each in (norm, self.entry, self.out)
        )
        return not has_bias and x.dtype == torch.float32 and serve_product(x, self.entry.weight)

    def run_fused(self, x: Tensor, norm: nn.Module, dropout: Dropout, *context: object) -> Tensor:
        """Return x + dropout(self(norm(x))), by kernels."""
        norm_weight = getattr(norm, "weight", None)
        eps = getattr(norm, "eps", 0.0)
        is_centred = isinstance(norm, LayerNorm)
        inner, x = enter_branch(x, self.entry.weight, norm_weight, eps, is_centred)
        if not self.gate:  # a gate is part of the next kernel
            inner = self.mix(inner, *context)
        rate = dropout.p if dropout.training else 0.0
        if rate and not dropout.is_hashed:
            return dropout(leave_branch(inner, self.out.weight, self.gate, None), residual=x)
        return leave_branch(inner, self.out.weight, self.gate, x, rate)


class FeedForward(Branch):
    """The branch W_out·act(W_up x) or, if it is gated, W_out(act(W_gate x) ⊙ W_up x)."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        hidden = config.feed_forward
        bias = config.feed_forward_bias
        if config.gated:
            self.up = Projection(config.width, hidden, hidden, bias=bias)
        else:
            self.up = Projection(config.width, hidden, bias=bias)
        self.out = Projection(hidden, config.width, bias=bias, is_output=True)
        self._activation = config.activation
        self._gated = config.gated
        if config.gated and config.activation in GATES:
            self.gate = config.activation
        self._outgrows_fp16 = config.design == "t5"  # flan-T5's output reaches 200,000

    @property
    def entry(self) -> Projection:
        return self.up

    def forward(self, x: Tensor, *_: object) -> Tensor:
        x = self.up(x)
        if self._outgrows_fp16 and x.dtype == torch.float16:
            with torch.autocast(x.device.type, enabled=False):
                return self.out(self.mix(x.float()))
        return self.out(self.mix(x))

    def mix(self, x: Tensor) -> Tensor:
        """Apply the activation, or gate the second half of the channels by the first."""
        activation = ACTIVATIONS[self._activation]
        if not self._gated:
            return activation(x)
        if self.gate and serve(x):
            return Gate.apply(x, self.gate)
        gate, up = x.chunk(2, dim=-1)
        return activation(gate) * up


class HeadTransform(nn.Module):
    """What stands between the last block and the head: a map, often with activation and norm."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.dense = Projection(config.width, config.table_width, bias=config.head.transform_bias)
        self.norm = None
        if config.head.has_transform:
            self.norm = make_norm(config, config.table_width)
        self._activation = ACTIVATIONS[config.activation]

    def forward(self, x: Tensor) -> Tensor:
        x = self.dense(x)
        if self.norm is None:
            return x
        return self.norm(self._activation(x))
