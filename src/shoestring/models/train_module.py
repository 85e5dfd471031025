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
    """A model with its loss, which is inside `forward` so that DDP, FSDP and scaling see it."""

    needs_every_example = False  # in `summarise`
    shapes_repeat = False  # from one training batch to the next

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.sample_labels = False

    def collate(self, examples: Any, plan: UpdatePlan) -> MicroBatches:
        """Turn the examples of one update into the batches that `forward` takes."""
        raise NotImplementedError

    def collates_by_row(self, plan: UpdatePlan) -> bool:
        """Tell whether each batch follows from its own rows alone, whatever the update's number.

        Then a process can collate just its share, and ahead of time.
        """
        return False

    def forward(self, batch: Any) -> dict[str, Term]:
        """Return the batch's `loss` and any metrics, by name."""
        raise NotImplementedError

    def summarise(self, scores: Scores) -> Scores:
        """Add the metrics that are not means over the examples, such as a correlation."""
        return scores

    def finish(self, scores: Scores) -> Scores:
        """Turn an evaluation's means into all the scores that it reports."""
        return self.summarise(scores)

    def badness(self, scores: Scores) -> float:
        """Return the number by which checkpoints are ranked. The best has the lowest."""
        return scores.metrics["loss"]

    def noise(self, scores: Scores) -> float:
        """Return the difference in `badness` that is too small to act on."""
        return _LOSS_NOISE * abs(self.badness(scores))

    def blocks(self) -> Sequence[nn.Module]:
        """Return the units of sharding, compiling and activation checkpointing."""
        return self.model.blocks()

    def active_layers(self) -> int | None:
        """Return how many blocks a pass would run now."""
        return self.model.active_config.layers

    def use_sparse_gradients(self) -> None:
        """Make the model's large tables give sparse gradients, if it can."""
        self.model.use_sparse_gradients()

    @contextmanager
    def sampling_labels(self) -> Iterator[None]:
        """Within this context, draw targets from the model's own predictions, if the loss can."""
        self.sample_labels = True
        try:
            yield
        finally:
            self.sample_labels = False


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for a while, during which no weight may change.

    Afterwards each submodule is in the mode that it had.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with ExitStack() as stack:
            for module in modes:
                if isinstance(module, Model):
                    stack.enter_context(module.unchanging())
            yield
    finally:
        for module, training in modes.items():
            module.training = training
