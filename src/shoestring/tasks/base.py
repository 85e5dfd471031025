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
from shoestring.events import Scores, UpdatePlan
from shoestring.models.base import Model
from shoestring.models.train_module import TrainModule
from shoestring.protocols import MicroBatches
from shoestring.readers.places import Row
from shoestring.scoring.baselines import Baselines
from shoestring.scoring.metrics import with_standard_error
from shoestring.scoring.verdict import noise_of
from shoestring.settings.architecture import Architecture
from shoestring.settings.registry import TASKS, load_spec
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Encoded, Example, Inputs, TaskData, frame
from shoestring.tasks.preview import Piece, decode_all
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.csv_output import column_names, to_csv
from shoestring.utils.files import write_text

LONGEST_ROW = 4096  # tokens that a default allows
_FRAMING = 4  # special tokens in a row, at most
_MEASURED_TEXTS = 256  # the longest in bytes, among which is the longest in tokens
_MOST_EVAL_ROWS = 256
_EVAL_MEMORY_SHARE = 0.25
_FLOAT_BYTES = 4


class FinetuneTask(TrainModule):
    """A model with a task's loss and scores. A subclass has `batch`, `forward`, `predictions`."""

    head: ClassVar[str]  # tasks with the same one can score each other's models
    needs_head: ClassVar[bool] = True  # or else it can score any model
    can_probe: ClassVar[bool] = False  # its head can be fitted to frozen features first
    is_text: Tensor

    def __init__(self, model: Model, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(model)
        self.settings = settings
        self.tokenizer = tokenizer
        self.vocab = Vocabulary.of(tokenizer)
        self.register_buffer("is_text", torch.tensor(self.vocab.is_text), persistent=False)

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        """Refuse a model that cannot learn the task."""

    @classmethod
    def with_tokens(
        cls, config: Architecture, tokenizer: Tokenizer, settings: Settings
    ) -> tuple[Architecture, Tokenizer]:
        """Return the architecture and the tokenizer with any special tokens that the task adds."""
        return config, tokenizer

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        """Return the architecture with the head that the task trains."""
        return config

    @classmethod
    def limits(
        cls, data: TaskData, tokenizer: Tokenizer, config: Architecture, settings: Settings
    ) -> dict[str, int]:
        """Return settings that keep the longest examples whole, as far as the model allows."""
        return {"data.length": whole_length(data, tokenizer, config, settings, _FRAMING)}

    @classmethod
    def head_lr(cls, config: Architecture, data: TaskData) -> float | None:
        """Return a new head's rate, over the share of their size by which other weights move.

        None means that the task adds no head.
        """
        return None

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Turn examples into the ids that the model reads."""
        return frame(examples, tokenizer, config, settings.data.length)

    @classmethod
    def show_example(
        cls, example: Encoded, tokenizer: Tokenizer, config: Architecture
    ) -> list[Piece]:
        """Return what the model reads of an example, and the label or answer that it is taught."""
        if example.answers:
            taught = decode_all(tokenizer, example.answers[0])
        elif isinstance(example.target, int):
            taught = config.head.labels[example.target]
        else:
            taught = str(example.target)
        return [Piece(decode_all(tokenizer, example.ids)), Piece(" → "), Piece(taught, True)]

    def init_head(self, train: Sequence[Encoded]) -> None:
        """Set the head's first values from the training examples, before any weights are loaded."""

    @property
    def _metric(self) -> str:
        return task_spec(self.settings.task.name).metric

    def finish(self, scores: Scores) -> Scores:
        """Return the task's own figures, with the standard error of its metric."""
        return with_standard_error(self.summarise, self._metric, scores)

    def badness(self, scores: Scores) -> float:
        """Return the negated metric, since the loss can rise while the answers still improve."""
        if self._metric in scores.metrics:
            return -scores.metrics[self._metric]
        return scores.metrics["loss"]

    def noise(self, scores: Scores) -> float:
        """Return how far `badness` may move by chance."""
        if self.badness(scores) == scores.metrics["loss"]:
            return super().noise(scores)
        return noise_of(self._metric, scores.examples, scores.metrics.get("standard_error", 0.0))

    def masked(self, ids: Tensor) -> Tensor:
        """Return the ids with a random share of the text masked, while an encoder trains."""
        rate = self.settings.task.mask_rate
        if not (self.training and rate) or self.model.config.family_spec.generates:
            return ids
        is_chosen = torch.rand(ids.shape, device=ids.device) < rate
        return ids.masked_fill(is_chosen & self.is_text[ids], self.vocab.mask)

    def batch(self, examples: Sequence[Encoded]) -> Any:
        """Return the tensors that `forward` and `predictions` take, padded to the longest row."""
        raise NotImplementedError

    def predictions(self, batch: Any) -> list[Cells]:
        """Return for each row its `prediction`, and whatever else is known of it."""
        raise NotImplementedError

    def target_count(self, example: Encoded) -> int:
        """Count the terms that an example adds to the loss."""
        return 1

    def flops(self, example: Encoded) -> float:
        """Return the operations that training on an example takes."""
        return row_flops(self.model.active_config, len(example.ids), len(example.ids))

    def collate(self, examples: Sequence[Encoded], plan: UpdatePlan) -> MicroBatches:
        """Divide the examples of an update into micro-batches."""
        starts = range(0, len(examples), plan.micro)
        return MicroBatches(
            batches=[self.batch(examples[start : start + plan.micro]) for start in starts],
            counts={"loss": sum(map(self.target_count, examples))},
            tokens=sum(len(example.ids) for example in examples),
            flops=sum(map(self.flops, examples)),
        )

    def by_length(self, examples: Sequence[Encoded]) -> Iterator[tuple[Any, list[int]]]:
        """Yield batches for scoring, the longest rows first, each with the places of its rows."""
        size = self.settings.eval.batch
        order = sorted(range(len(examples)), key=lambda place: -len(examples[place].ids))
        for start in range(0, len(order), size):
            places = order[start : start + size]
            yield self.batch([examples[place] for place in places]), places


def whole_length(
    data: TaskData, tokenizer: Tokenizer, config: Architecture, settings: Settings, more: int
) -> int:
    """Return a length that holds the longest text or pair and `more` tokens, if the model can."""
    longest = most_tokens((f"{each.text} {each.pair or ''}" for each in data.labelled), tokenizer)
    return max(settings.data.length, min(longest + more, config.length, LONGEST_ROW))


def most_tokens(texts: Iterable[str], tokenizer: Tokenizer) -> int:
    """Count the tokens of the longest text, or stop somewhere past `LONGEST_ROW`."""

    def count_bytes(text: str) -> int:
        return len(text.encode(errors="replace"))

    longest = heapq.nlargest(_MEASURED_TEXTS, texts, key=count_bytes)
    return max(map(len, tokenizer.encode_enough(longest, LONGEST_ROW)), default=0)


def fitting_eval_batch(config: Architecture, settings: Settings, hardware: Hardware) -> int:
    """Return the rows to score at once. An accelerator idles on a few, so it gets what fits."""
    if not hardware.is_accelerator:
        return settings.eval.batch
    length = settings.data.length
    cached = 0  # keys and values, for each token
    if task_spec(settings.task.name).module.head == "text":
        length += settings.task.max_answer
        cached = config.layers * sum(config.attention_sizes[1:])
    in_a_block = 8 * config.width + 4 * config.feed_forward + 3 * config.heads * length
    row_bytes = _FLOAT_BYTES * (length * (cached + in_a_block) + config.vocab_size)
    rows = int(min(_MOST_EVAL_ROWS, hardware.free_memory() * _EVAL_MEMORY_SHARE / row_bytes))
    return max(settings.eval.batch, rows)


def write_csv(stem: Path, rows: list[Cells]) -> None:
    """Write predictions to the file `stem` with .csv added."""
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
    answers_fill_row: bool = False  # so task.max_answer follows data.length, not the model's card
    batch_size: int = 16
    lr_factor: float = 1.0
    bare_quotes: bool = False  # in its files, quotation marks are text
    # Simple alternatives by name, each scored on the held-out examples. See `baselines`.
    baselines: Baselines = field(default_factory=dict)
    write_predictions: Callable[[Path, list[Cells]], None] = write_csv  # of a test split
    # Finds the inputs of `predict` in the given rows, or else in the settings' files. None stands
    # for a table with a text or a pair.
    read_inputs: Callable[[Settings, Architecture, list[Row] | None], Inputs] | None = None
    prompt_ending: str = ""  # that a decoder learnt to answer after, and `generate` so adds
    next_command: tuple[str, ...] = ("predict", "FILE")  # to suggest; the run is its first argument
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of settings, in training
    subtasks: Callable[[str], list[str]] | None = None  # of a suite, from its --data


def task_spec(name: str | None) -> TaskSpec:
    """Return the spec of a task in the registry."""
    return load_spec(TASKS[str(name)])


def task_of(config: Architecture) -> str:
    """Return the task that a model was fine-tuned for. A published one tells only by its head."""
    if name := (config.head.task or {}).get("name"):
        return name
    if len(config.head.labels) > 1:
        return "classify"
    if config.head.labels:
        return "regress"
    if config.origin.chat_template and config.causal:
        return "chat"
    return "seq2seq"


def padded(rows: Sequence[Sequence[int]], filler: int) -> tuple[Tensor, Tensor]:
    """Return the rows filled up to the longest, and a mask of where they are not filler."""
    sizes = torch.tensor([len(row) for row in rows])
    longest = int(sizes.max())
    filled = torch.tensor([list(row) + [filler] * (longest - len(row)) for row in rows])
    return filled, torch.arange(longest) < sizes[:, None]
