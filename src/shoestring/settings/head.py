"""The head: what a model makes of its last layer's vectors, and the task that it serves."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict, cast

# What a classifier gives: one label or number to a row, a set of labels, or a label to each token.
LabelKind = Literal["single", "set", "per_token"]
# A stored task card states its kind of labels only if the task's name does not imply it.
_KIND_BY_TASK: dict[str, LabelKind] = {"tag": "per_token", "multilabel": "set"}


class TaskCard(TypedDict, total=False):
    """What a fine-tuned model reads, for `predict`: its task, its length and its columns."""

    name: str
    length: int
    max_answer: int
    text: str
    pair: str | None
    label: str | None
    chunks: bool  # a longer text is read whole, in several rows
    probed: bool  # its head was fitted to the frozen encoder before any layer was tuned


@dataclass(frozen=True)
class Head:
    """The layers above the last block that an objective or a task chooses."""

    predicts_tokens: bool = True  # it has a language model's output layer
    has_transform: bool = False  # a dense layer and a norm before the output, as in BERT
    transform_bias: bool = False
    pooling: Literal["first", "mean", "normed_mean", "last"] = "last"
    pooler: bool = False  # a dense layer and tanh on the pooled vector
    predicts_order: bool = False  # of two sentences, as in ALBERT
    labels: tuple[str, ...] = ()  # of a classifier; a single one stands for regression
    label_kind: LabelKind = "single"
    task: TaskCard | None = None

    @property
    def tags_tokens(self) -> bool:
        """Tell whether the classifier reads each token, not the whole row."""
        return self.label_kind == "per_token"

    @property
    def is_probed(self) -> bool:
        """Tell whether its fine-tuning starts with a linear head on the frozen encoder."""
        return (self.task or {}).get("probed", False)

    @property
    def is_multilabel(self) -> bool:
        """Tell whether a row may have any number of the labels."""
        return self.label_kind == "set"


def write_task_card(head: Head) -> dict[str, Any] | None:
    """Return a head's task card and kind of labels, as run folders and exports store them."""
    card: dict[str, Any] = dict(head.task or {})
    if head.label_kind != _KIND_BY_TASK.get(card.get("name", ""), "single"):
        card["label_kind"] = head.label_kind
    return card or None


def read_task_card(stored: dict[str, Any] | None) -> tuple[TaskCard | None, LabelKind]:
    """Return the task card and the kind of labels that `write_task_card` stored."""
    card = dict(stored or {})
    implied = _KIND_BY_TASK.get(card.get("name", ""), "single")
    label_kind = card.pop("label_kind", implied)
    return cast(TaskCard, card) or None, label_kind
