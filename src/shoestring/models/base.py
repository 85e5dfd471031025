"""What objectives, tasks and commands ask of a model, whoever wrote its layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.models.blocks import Depth
from shoestring.models.pointer import PointerWeights
from shoestring.protocols import Region
from shoestring.settings.architecture import Architecture


class TokenStates(NamedTuple):
    """What the token head reads, at the places that have a target."""

    states: Tensor  # [places, channels]
    copies: PointerWeights | None = None
    penalty: Tensor | None = None  # a further loss for each of them, such as a router's


TokenScorer = Callable[[TokenStates, Tensor], tuple[Tensor, Tensor]]


class Model(nn.Module):
    """`Transformer` is ours, and `StockModel` stands for any class of transformers.

    Ids are [rows, length]. An `attention_mask` is false at padding, which ends a row.
    """

    implementation: str

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config, self.depth = config, Depth()

    @property
    def table(self) -> Tensor:
        """The input embedding of each id."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.table.device

    @property
    def active_config(self) -> Architecture:
        """With only the blocks that a pass would run now."""
        return self.config

    @property
    def classifier_bias(self) -> Tensor | None:
        """For a task to start from its labels' statistics. None if there is no new one."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        raise NotImplementedError

    def regions(self) -> list[Region]:
        """What is worth compiling outside the blocks."""
        return []

    def use_sparse_gradients(self) -> None:
        """Where the model can."""

    def unchanging(self) -> AbstractContextManager[None]:
        """Inside, no weight changes, so what follows from the weights alone may be kept."""
        return nullcontext()

    def hidden(
        self, ids: Tensor, attention_mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        """The [rows, length, width] states of the first or only stack."""
        raise NotImplementedError

    def token_states(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
        places: Tensor | None = None,
    ) -> TokenStates:
        """`places` index the last stack's rows, laid end to end. None stands for all."""
        raise NotImplementedError

    def scorer(self) -> Callable[[Tensor], Tensor]:
        """From such states to logits. Making it can cost more than using it, so keep it."""
        raise NotImplementedError

    def token_scorer(self) -> TokenScorer:
        """Likewise, to each target's loss and whether it was the likeliest."""
        raise NotImplementedError

    def classify(
        self,
        ids: Tensor,
        attention_mask: Tensor,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        """[rows, labels] logits, as ForSequenceClassification computes them."""
        raise NotImplementedError

    def tag(self, ids: Tensor, attention_mask: Tensor, places: Tensor) -> Tensor:
        """[places, labels] logits, as ForTokenClassification computes them."""
        raise NotImplementedError


class LogitsModel(Model):
    """One whose head is not ours to run, so that its logits stand for its token states."""

    def scorer(self) -> Callable[[Tensor], Tensor]:
        return lambda logits: logits

    def token_scorer(self) -> TokenScorer:
        def score(outputs: TokenStates, targets: Tensor) -> tuple[Tensor, Tensor]:
            logits = outputs.states.float()
            return F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets

        return score

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        bounds: Sequence[int],
        steps: int,
        choose: Callable[[Tensor], Tensor],
    ) -> list[list[int]]:
        """As `generation.answers`, but with the end id, and never past the context."""
        raise NotImplementedError


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else blocks_of(child)


def at_places(rows: Tensor, places: Tensor | None) -> Tensor:
    """Of [rows, length, channels]."""
    flat = rows.flatten(0, 1)
    return flat if places is None else flat.index_select(0, places)
