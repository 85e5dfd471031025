"""Frozen matrices that stay in the 16 bits in which they were published, to save memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.kernels.build import product_dtype
from shoestring.models.base import blocks_of


class NarrowLinear(nn.Linear):
    """A frozen layer that widens its weight for each product, and so gives float32's results."""

    @property
    def stored_weight(self) -> Tensor:
        weight = self._parameters["weight"]
        assert weight is not None
        return weight

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A float32 copy, for the code that reads a layer's weight or its type directly."""
        return self.stored_weight.float()

    def forward(self, x: Tensor) -> Tensor:
        product = _FrozenProduct.apply(x, self.stored_weight)
        if self.bias is None:
            return product
        return product + self.bias.to(product.dtype)


class _FrozenProduct(torch.autograd.Function):
    """x·weightᵀ. Autograd's own product would keep the wide copy until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        dtype = product_dtype(x)
        return F.linear(x.to(dtype), weight.to(dtype))

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None]:
        [weight] = ctx.saved_tensors
        return outer[0] @ weight.to(outer[0].dtype), None


def widen_all_but_blocks(network: nn.Module) -> None:
    """Bring a network to float32, except for the 16-bit matrices of its blocks' linear layers."""
    in_blocks = {layer for block in blocks_of(network) for layer in block.modules()}
    for layer in network.modules():
        is_linear = type(layer) is nn.Linear and layer in in_blocks
        for name, tensor in (
            *layer.named_parameters(recurse=False),
            *layer.named_buffers(recurse=False),
        ):
            if is_linear and name == "weight" and tensor.element_size() == 2:
                layer.__class__ = NarrowLinear
            elif tensor.is_floating_point():
                tensor.data = tensor.data.float()


def widen(network: nn.Module) -> None:
    """Make each narrow layer a plain one in float32, so that an adapter can be added to it."""
    for layer in network.modules():
        if isinstance(layer, NarrowLinear):
            layer.stored_weight.data = layer.weight
            layer.__class__ = nn.Linear  # type: ignore[assignment]
