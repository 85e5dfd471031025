"""What the fine-tuning tasks share, and what each says of itself."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from shoestring.budget.flops import row_flops
from shoestring.distributed.device import Hardware
from shoestring.events import Scores, ScoresJSON, UpdatePlan
from shoestring.models.base import Model
from shoestring.models.train_module import TrainModule
from shoestring.protocols import MicroBatches
from shoestring.scoring.metrics import with_standard_error
from shoestring.scoring.verdict import noise_of
from shoestring.settings.architecture import Architecture
from shoestring.settings.registry import TASKS, load_spec
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Encoded, Example, Inputs, TaskData, frame
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import column_names, to_csv, write_text

_MOST_EVAL_ROWS = 256
LONGEST_ROW, _FRAMING = 4096, 4  # tokens that a default allows, and special ones in a row


class FinetuneTask(TrainModule):
    """A subclass has `batch`, `forward` and `predictions`. Rows are padded to the longest."""

    head: ClassVar[str]  # tasks with the same one can score each other's models
    is_text: Tensor

    def __init__(self, model: Model, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(model)
        self.settings, self.tokenizer = settings, tokenizer
        self.vocab, _ = Vocabulary.of(tokenizer), settings.eval.batch  # so that it counts as used
        self._mask_rate = 0 if model.config.family_spec.generates else settings.task.mask_rate
        self.register_buffer("is_text", torch.tensor(self.vocab.is_text), persistent=False)

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        """Refuse one that cannot learn the task."""

    @classmethod
    def with_tokens(
        cls, config: Architecture, tokenizer: Tokenizer, settings: Settings
    ) -> tuple[Architecture, Tokenizer]:
        """With whatever special tokens and conventions the task adds."""
        return config, tokenizer

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        return config

    @classmethod
    def limits(
        cls, data: TaskData, tokenizer: Tokenizer, config: Architecture, settings: Settings
    ) -> dict[str, int]:
        """Settings under which its longest examples are whole, as far as the model allows."""
        return {"data.length": whole_length(data, tokenizer, config, settings, _FRAMING)}

    @classmethod
    def head_lr(cls, config: Architecture, data: TaskData) -> float | None:
        """A new head's rate, over the share of their size by which the other weights move."""
        return None

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        return frame(examples, tokenizer, config, settings.data.length)

    def init_head(self, train: Sequence[Encoded]) -> None:
        """Before any weights are loaded."""

    def finish(self, scores: Scores) -> Scores:
        return with_standard_error(
            self.summarise, task_spec(self.settings.task.name).metric, scores
        )

    def badness(self, scores: Scores) -> float:
        """The loss can rise with overconfidence while the answers still improve."""
        return -scores.metrics.get(
            task_spec(self.settings.task.name).metric, -scores.metrics["loss"]
        )

    def noise(self, scores: Scores) -> float:
        if self.badness(scores) == scores.metrics["loss"]:
            return super().noise(scores)
        metric = task_spec(self.settings.task.name).metric
        return noise_of(metric, scores.examples, scores.metrics.get("standard_error", 0.0))

    def masked(self, ids: Tensor) -> Tensor:
        """In training, with a random share of the text hidden."""
        if not (self.training and self._mask_rate):
            return ids
        is_chosen = torch.rand(ids.shape, device=ids.device) < self._mask_rate
        return ids.masked_fill(is_chosen & self.is_text[ids], self.vocab.mask)

    def batch(self, examples: Sequence[Encoded]) -> Any:
        raise NotImplementedError

    def predictions(self, batch: Any) -> list[Cells]:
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
        size = self.settings.eval.batch
        order = sorted(range(len(examples)), key=lambda place: -len(examples[place].ids))
        for places in (order[start : start + size] for start in range(0, len(order), size)):
            yield self.batch([examples[place] for place in places]), places


def whole_length(
    data: TaskData, tokenizer: Tokenizer, config: Architecture, settings: Settings, more: int
) -> int:
    """For the longest text or pair, and `more` tokens."""
    longest = most_tokens((f"{each.text} {each.pair or ''}" for each in data.labelled), tokenizer)
    return max(settings.data.length, min(longest + more, config.length, LONGEST_ROW))


def most_tokens(texts: Iterable[str], tokenizer: Tokenizer) -> int:
    """Count the tokens of the longest text, or stop somewhere past `LONGEST_ROW`."""
    longest = heapq.nlargest(256, texts, key=lambda text: len(text.encode(errors="replace")))
    return max(map(len, tokenizer.encode_enough(longest, LONGEST_ROW)), default=0)


def fitting_eval_batch(config: Architecture, settings: Settings, hardware: Hardware) -> int:
    """An accelerator idles on a few rows, so it takes as many as a quarter of its memory holds."""
    if not hardware.is_accelerator:
        return settings.eval.batch
    writes = task_spec(settings.task.name).module.head == "text"
    length = settings.data.length + (settings.task.max_answer if writes else 0)
    cached = config.layers * sum(config.attention_sizes[1:]) if writes else 0
    in_a_block = 8 * config.width + 4 * config.feed_forward + 3 * config.heads * length
    row_bytes = 4 * (length * (cached + in_a_block) + config.vocab_size)
    rows = int(min(_MOST_EVAL_ROWS, hardware.free_memory() / 4 / row_bytes))
    return max(settings.eval.batch, rows)


def write_csv(stem: Path, rows: list[Cells]) -> None:
    write_text(stem.with_name(f"{stem.name}.csv"), to_csv(column_names(rows), rows))


@dataclass(frozen=True)
class TaskSpec:
    """All that the rest of shoestring knows of a task."""

    module: type[FinetuneTask]
    metric: str  # that `compare` and a suite judge by; higher is better
    load: Callable[[Settings, Tokenizer], TaskData]
    load_held_out: Callable[[Settings, Tokenizer, Architecture], TaskData]  # for `evaluate`
    examples: tuple[Cells, ...] = ()  # a few rows of its data, which the tests train on
    packages: tuple[str, ...] = ()
    budget: str = "5epochs"
    length: int = 512
    may_outgrow_context: bool = False  # where the model's positions are relative
    follows_data: bool = False  # whether the module's `limits` may raise that length
    batch_size: int = 16
    lr_factor: float = 1.0
    bare_quotes: bool = False  # in its files, quotation marks are text
    # Simple alternatives by name, each scored on the held-out examples. See `baselines`.
    baselines: Mapping[str, Callable[[TaskData], ScoresJSON]] = field(default_factory=dict)
    write_predictions: Callable[[Path, list[Cells]], None] = write_csv  # of a test split
    read_inputs: Callable[[Settings, Architecture], Inputs] | None = None  # if not from a table
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of settings, in training
    subtasks: Callable[[str], list[str]] | None = None  # of a suite, from its --data


def task_spec(name: str | None) -> TaskSpec:
    return load_spec(TASKS[str(name)])


def task_of(config: Architecture) -> str:
    """The one that a model was fine-tuned for. A published model tells only by its head."""
    writing = "chat" if config.origin.chat_template and config.causal else "seq2seq"
    by_head = "classify" if config.head.labels[1:] else "regress" if config.head.labels else writing
    return (config.head.task or {}).get("name") or by_head


def padded(rows: Sequence[Sequence[int]], filler: int) -> tuple[Tensor, Tensor]:
    """The rows, and where they are not filler."""
    sizes = torch.tensor([*map(len, rows)])
    longest = int(sizes.max())
    filled = torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows])
    return filled, torch.arange(longest) < sizes[:, None]
