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
    """Any model: our own `Transformer`, a `StockModel` from transformers, or a `UserModel`.

    Ids are [rows, length]. An `attention_mask` is false at padding, which ends a row.
    """

    implementation: str

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config = config
        self.depth = Depth()

    @property
    def table(self) -> Tensor:
        """Return the input embedding of each id."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.table.device

    @property
    def active_config(self) -> Architecture:
        """Return the architecture with only the blocks that a pass would run now."""
        return self.config

    @property
    def classifier_bias(self) -> Tensor | None:
        """Return a new classifier's bias, which a task may set from its labels, or None."""
        raise NotImplementedError

    @property
    def output_layer(self) -> nn.Linear:
        """Return the layer that gives a classifier's logits."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """Return the repeated layers, which are sharded, compiled and checkpointed one by one."""
        raise NotImplementedError

    def regions(self) -> list[Region]:
        """Return what is worth compiling outside the blocks."""
        return []

    def use_sparse_gradients(self) -> None:
        """Make the large tables give sparse gradients, if the model can."""

    def unchanging(self) -> AbstractContextManager[None]:
        """Return a context in which no weight changes, so that sums of weights may be cached."""
        return nullcontext()

    def hidden(
        self, ids: Tensor, attention_mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        """Return the [rows, length, width] states of the first or only stack."""
        raise NotImplementedError

    def token_states(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
        places: Tensor | None = None,
    ) -> TokenStates:
        """Run the model, and return what its token head reads at some places.

        `places` index the last stack's rows, laid end to end. None stands for all.
        """
        raise NotImplementedError

    def scorer(self) -> Callable[[Tensor], Tensor]:
        """Return a function from token states to logits. It is costly to make, so keep it."""
        raise NotImplementedError

    def token_scorer(self) -> TokenScorer:
        """Return a function from token states and targets to each loss, and whether it is a hit."""
        raise NotImplementedError

    def classify(
        self,
        ids: Tensor,
        attention_mask: Tensor,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        """Return [rows, labels] logits, as ForSequenceClassification computes them."""
        raise NotImplementedError

    def tag(self, ids: Tensor, attention_mask: Tensor, places: Tensor | None) -> Tensor:
        """Return [places, labels] logits, as ForTokenClassification computes them."""
        raise NotImplementedError


class LogitsModel(Model):
    """A model whose head is not ours to run, so that its logits stand for its token states."""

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
        """Return up to `steps` tokens after each prompt, with the end id if one is drawn.

        `bounds` are the id that an encoder-decoder's output starts from, and then the end ids.
        `choose` picks each row's next token from the logits. The context must have room.
        """
        raise NotImplementedError


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of a module's outermost `ModuleList`s, which are taken for its blocks."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from child
        else:
            yield from blocks_of(child)


def at_places(rows: Tensor, places: Tensor | None) -> Tensor:
    """Lay [rows, length, channels] states end to end, and return those at `places`, or all."""
    flat = rows.flatten(0, 1)
    if places is None:
        return flat
    return flat.index_select(0, places)
