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
    """Maps that share an input, run as one product. An `is_output` one ends a branch."""

    def __init__(self, inputs: int, *outputs: int, bias: bool = False, is_output: bool = False):
        super().__init__(inputs, sum(outputs), bias)
        self.parts = outputs if len(outputs) > 1 else None
        self.is_output = is_output

    def reset_parameters(self) -> None:
        """Left to `init_model`."""


class Head(Projection):
    """One row for each id, like an embedding, and like it able to give a sparse gradient."""

    sparse = False


def rms_norm(x: Tensor, weight: Tensor, eps: float | None) -> Tensor:
    x, weight = x.float(), weight.float()  # FSDP may have gathered it in bf16
    return Norm.apply(x, weight, eps) if serve(x) else F.rms_norm(x, weight.shape, weight, eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return F.layer_norm(x.float(), self.normalized_shape, self.weight.float(), bias, self.eps)


def make_norm(config: Architecture, width: int | None = None) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(width or config.width, config.norm_eps)
    return LayerNorm(width or config.width, config.norm_eps, bias=config.norm_bias)


class Dropout(nn.Dropout):
    """Dropout, and the sum with any residual: on a CPU by a hash, if the model is made for it."""

    def __init__(self, config: Architecture) -> None:
        super().__init__(config.dropout)
        self._is_hashed = config.hashed_dropout

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._is_hashed and self.training and x.is_cpu and not torch.compiler.is_compiling():
            return hashed_dropout(x, self.p, residual)
        dropped = super().forward(x)
        return dropped if residual is None else residual + dropped


class Branch(nn.Module):
    """What a block adds to its input: a map in, some mixing, and a map out."""

    out: Projection
    mix: Callable[..., Tensor]
    gate: str | None = None  # the activation, if the mixing is only a gate that has a kernel

    @property
    def entry(self) -> Projection:
        raise NotImplementedError

    def forward(self, x: Tensor, *context: object) -> Tensor:
        return self.out(self.mix(self.entry(x), *context))

    def fuses(self, x: Tensor, norm: nn.Module) -> bool:
        """Are there kernels for its maps, with the norm before them and the sum after?"""
        has_bias = any(
            getattr(each, "bias", None) is not None for each in (norm, self.entry, self.out)
        )
        return not has_bias and x.dtype == torch.float32 and serve_product(x, self.entry.weight)

    def fused(self, x: Tensor, norm: nn.Module, dropout: Dropout, *context: object) -> Tensor:
        """x + dropout(self(norm(x)))"""
        weight, eps = getattr(norm, "weight", None), getattr(norm, "eps", 0.0)
        inner, x = enter_branch(x, self.entry.weight, weight, eps, isinstance(norm, LayerNorm))
        inner = inner if self.gate else self.mix(inner, *context)
        if dropout.training and dropout.p:
            return dropout(leave_branch(inner, self.out.weight, self.gate, None), residual=x)
        return leave_branch(inner, self.out.weight, self.gate, x)


class FeedForward(Branch):
    """W_out·act(W_up x) or, gated, W_out(act(W_gate x) ⊙ W_up x)"""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        hidden, bias = config.feed_forward, config.feed_forward_bias
        outputs = (hidden, hidden) if config.gated else (hidden,)
        self.up = Projection(config.width, *outputs, bias=bias)
        self.out = Projection(hidden, config.width, bias=bias, is_output=True)
        self._activation, self._gated = config.activation, config.gated
        self.gate = config.activation if config.gated and config.activation in GATES else None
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
        self.norm = make_norm(config, config.table_width) if config.head.has_transform else None
        self._activation = ACTIVATIONS[config.activation]

    def forward(self, x: Tensor) -> Tensor:
        x = self.dense(x)
        return x if self.norm is None else self.norm(self._activation(x))
