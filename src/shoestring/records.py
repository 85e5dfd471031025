"""The JSON objects that a run stores. docs/formats.md says what each key means."""

from typing import Any, NotRequired, TypedDict

from shoestring.events import ScoresJSON, Status
from shoestring.settings.keys import Flat

Line = dict[str, Any]  # of metrics.jsonl: its keys depend on the event and on the metrics


class BudgetSummary(TypedDict):
    """A run's budget, and how much of it was spent."""

    unit: str
    total: float
    spent: float


class MethodSummary(TypedDict, total=False):
    """What an efficient-training method adds to the summary."""

    proxy: dict[str, float]


class TaskSummary(TypedDict):
    """The scores of one task in a suite, over its seeds."""

    valid: ScoresJSON  # the medians
    seeds: dict[str, ScoresJSON | None]
    median_run: str
    baselines: NotRequired[dict[str, ScoresJSON]]


class FoldsSummary(TypedDict):
    """What cross-validation cost, as a part of the run's totals."""

    folds: int
    steps: int
    tokens: int
    seconds: float


class ProbeSummary(TypedDict):
    """The linear head on a frozen published encoder, with which fine-tuning began."""

    rows: int
    seconds: float
    tuned_folds: int
    is_kept: bool  # so that the export has the published layers, unchanged


class Summary(MethodSummary):
    """The content of summary.json. A suite's has `tasks`, and lacks what cannot be added up."""

    version: int
    status: Status
    steps: int
    tokens: int
    epochs: NotRequired[float]
    flops: NotRequired[float]
    parameters: int
    implementation: NotRequired[str]
    budget: BudgetSummary
    training_seconds: float
    setup_seconds: float
    saving_seconds: NotRequired[float]
    evaluation_seconds: NotRequired[float]
    resumed_from_step: int | None
    weights_sha256: str | None
    weights_step: NotRequired[int]  # the update that the exported weights are from
    sample: str | None
    data: NotRequired[dict[str, int]]
    valid: ScoresJSON | None
    baselines: NotRequired[dict[str, ScoresJSON]]  # of fine-tuning
    baselines_missing: NotRequired[list[str]]
    cross_validation: NotRequired[FoldsSummary]
    probe: NotRequired[ProbeSummary]
    baseline_seconds: NotRequired[float]
    tasks: NotRequired[dict[str, TaskSummary]]
    dry_run: NotRequired[bool]


class Start(TypedDict):
    """One command that began or resumed a run."""

    hardware: str
    changes: dict[str, list[object]]  # each setting's value before, and now


class RunRecord(TypedDict, total=False):
    """The content of run.json."""

    version: int
    corpus: str
    inputs: dict[str, str]
    samples_shards: bool  # of a Hub dataset, instead of reading them all; never written
    settings: Flat
    automatic: list[str]
    starts: list[Start]
    architecture: dict[str, Any]
    end_token: str
    earlier_budgets: list[str]
    extended_by: str
    extending: Flat | None  # until the extension has been carried out
