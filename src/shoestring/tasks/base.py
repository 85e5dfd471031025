"""What the fine-tuning tasks share: batches that are padded only to their longest row."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shoestring.budget.flops import row_flops
from shoestring.events import UpdatePlan
from shoestring.models.transformer import Transformer
from shoestring.protocols import MicroBatches
from shoestring.settings.schema import Settings
from shoestring.tasks.examples import Encoded
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer


class FinetuneTask(nn.Module):
    def __init__(self, model: Transformer, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.model, self.settings, self.tokenizer = model, settings, tokenizer
        self.vocab, self._eval_batch = Vocabulary.of(tokenizer), settings.eval.batch

    def batch(self, examples: Sequence[Encoded]) -> Any:
        raise NotImplementedError

    def predictions(self, batch: Any) -> list[dict[str, Any]]:
        """For each row, its `prediction` and whatever else is known of it."""
        raise NotImplementedError

    def target_count(self, example: Encoded) -> int:
        return 1

    def flops(self, example: Encoded) -> float:
        return row_flops(self.model.active_config, len(example.ids), len(example.ids))

    def collate(self, examples: Sequence[Encoded], plan: UpdatePlan) -> MicroBatches:
        starts = range(0, len(examples), plan.micro)
        return MicroBatches(
            batches=[self.batch(examples[start : start + plan.micro]) for start in starts],
            counts={"loss": sum(map(self.target_count, examples))},
            tokens=sum(len(example.ids) for example in examples),
            flops=sum(map(self.flops, examples)),
        )

    def by_length(self, examples: Sequence[Encoded]) -> Iterator[tuple[Any, list[int]]]:
        """Batches for scoring, each with the places of its rows."""
        size = self._eval_batch
        order = sorted(range(len(examples)), key=lambda place: -len(examples[place].ids))
        for places in (order[start : start + size] for start in range(0, len(order), size)):
            yield self.batch([examples[place] for place in places]), places


def padded(rows: Sequence[Sequence[int]], filler: int) -> tuple[Tensor, Tensor]:
    """The rows, and where they are not filler."""
    sizes = torch.tensor([*map(len, rows)])
    longest = int(sizes.max())
    filled = torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows])
    return filled, torch.arange(longest) < sizes[:, None]
