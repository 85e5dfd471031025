"""What the loop trains: a model with its loss. Each objective and each task is one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from shoestring.events import Scores, UpdatePlan
from shoestring.models.base import Model
from shoestring.protocols import MicroBatches, Term

_LOSS_NOISE = 0.01  # as a share of the loss


class TrainModule(nn.Module):
    """The loss is inside `forward`, so that DDP, FSDP and loss scaling see all of it."""

    needs_every_example = False  # in `summarise`
    shapes_repeat = False  # from one training batch to the next

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.sample_labels = False

    def collate(self, examples: Any, plan: UpdatePlan) -> MicroBatches:
        """The examples of one update, as the batches that `forward` takes."""
        raise NotImplementedError

    def collates_by_row(self, plan: UpdatePlan) -> bool:
        """Does each batch follow from its own rows alone, whatever the update's number?

        Then a process can collate just its share, and ahead of time.
        """
        return False

    def forward(self, batch: Any) -> dict[str, Term]:
        """The `loss`, and any metrics."""
        raise NotImplementedError

    def summarise(self, scores: Scores) -> Scores:
        """Add the metrics that are not means over the examples, such as a correlation."""
        return scores

    def finish(self, scores: Scores) -> Scores:
        """From an evaluation's means to all that it reports."""
        return self.summarise(scores)

    def badness(self, scores: Scores) -> float:
        """What the best checkpoint has least of."""
        return scores.metrics["loss"]

    def noise(self, scores: Scores) -> float:
        """Return the difference in `badness` that is too small to act on."""
        return _LOSS_NOISE * abs(self.badness(scores))

    def blocks(self) -> Sequence[nn.Module]:
        """The units of sharding, compiling and activation checkpointing."""
        return self.model.blocks()

    def active_layers(self) -> int | None:
        return self.model.active_config.layers

    def use_sparse_gradients(self) -> None:
        self.model.use_sparse_gradients()

    @contextmanager
    def sampling_labels(self) -> Iterator[None]:
        """Inside, a module that can do so draws its targets from its own predictions."""
        self.sample_labels = True
        try:
            yield
        finally:
            self.sample_labels = False


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Inside, no weight may change. Afterwards each submodule is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with ExitStack() as stack:
            for each in (each for each in modes if isinstance(each, Model)):
                stack.enter_context(each.unchanging())
            yield
    finally:
        for module, training in modes.items():
            module.training = training
