"""When each setting applies: to which commands, and under which other settings.

A setting that has no line of its own in `_SCOPES` follows the line of its section.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from shoestring.settings.architecture import FAMILIES, Family
from shoestring.settings.designs import DESIGNS
from shoestring.settings.schema import TOKENIZER_KINDS, Settings
from shoestring.settings.validators import FACTORS, is_import_path

Job = Literal[
    "pretrain",
    "finetune",
    "trainer",
    "score_text",
    "score_task",
    "zero_shot",
    "predict",
    "embed",
    "generate",
]


@dataclass(frozen=True)
class Use:
    """What a command does with its settings: all that decides which of them have an effect."""

    job: Job
    name: str  # in messages, such as "this run"
    settings: Settings
    family: Family = "decoder"  # of the model
    task: str | None = None
    writes_answers: bool = False  # the task's targets are texts
    processes: int = 1
    precision: str = "fp32"  # the one in use, where the setting may say `auto`
    has_validation: bool = False  # training has held-out data, and scores it
    has_folder: bool = True  # for checkpoints
    has_prepared_corpus: bool = False
    has_own_optimizer: bool = False  # one that was built outside the settings
    has_adamw_beside: bool = False  # AdamW steps the weights that the named optimizer cannot

    @property
    def objective(self) -> str:
        """Return the name of the pretraining objective."""
        return self.settings.objective.name or FAMILIES[self.family].objective


Condition = Callable[[Use], object]


class _Scope(NamedTuple):
    """The jobs that a setting applies to, and what else must be true for it to have an effect."""

    jobs: Collection[Job]
    condition: Condition = lambda _: True


def has_effect(key: str, use: Use) -> bool:
    """Tell whether a setting, such as `schedule.floor`, can change what a command does."""
    section = key.partition(".")[0]
    scope = _SCOPES.get(key) or _SCOPES[section]
    return use.job in scope.jobs and bool(scope.condition(use))


def _is_new_model(use: Use) -> bool:
    return not use.settings.from_model


def _loads_model(use: Use) -> bool:
    return use.job != "pretrain" or not _is_new_model(use)


def _has_pair_table(use: Use) -> bool:
    return _is_new_model(use) and DESIGNS[use.settings.model.design].bigrams


def _has_sliding_window(use: Use) -> bool:
    return _is_new_model(use) and DESIGNS[use.settings.model.design].sliding_window


def _objective_is(*names: str) -> Condition:
    """Return the condition that the objective is one of these, or the user's own."""
    return lambda use: use.objective in names or is_import_path(use.objective)


def _restores_tokens(use: Use) -> bool:
    return use.objective not in ("causal_lm", "passage_contrast")


def _predicts_tokens(use: Use) -> bool:
    if use.job == "finetune":
        return use.writes_answers
    return use.objective != "passage_contrast"


def _reads_raw_text(use: Use) -> bool:
    """Tell whether files are read, and not only a folder that `prepare` wrote."""
    return not use.has_prepared_corpus or bool(use.settings.valid)


def _splits_off_held_out_data(use: Use) -> bool:
    return not (use.settings.valid or use.has_prepared_corpus)


def _trains_tokenizer(use: Use) -> bool:
    return use.settings.data.tokenizer in TOKENIZER_KINDS and not use.has_prepared_corpus


def _has_short_rows(use: Use) -> bool:
    return use.settings.batch.short_until > 0


def _builds_optimizer(use: Use) -> bool:
    return not use.has_own_optimizer


def _optimizer_is(*names: str) -> Condition:
    return lambda use: _builds_optimizer(use) and use.settings.optimizer.name in names


def _steps_tables_by_row(use: Use) -> bool:
    return _builds_optimizer(use) and use.settings.optimizer.tables == "rows"


def _takes_betas(use: Use) -> bool:
    name = use.settings.optimizer.name
    has_own_constants = name == "adafactor" or is_import_path(name)
    return _builds_optimizer(use) and (use.has_adamw_beside or not has_own_constants)


def _takes_epsilon(use: Use) -> bool:
    divides = use.settings.optimizer.name not in ("lion", "sophia")
    return _steps_tables_by_row(use) or (_takes_betas(use) and divides)


def _schedule_has(*names: str) -> Condition:
    """Return the condition that one of these is the schedule's shape, or among its factors."""
    return lambda use: any(part in names for part in use.settings.schedule.name.split("*"))


_counts_updates = _schedule_has(*FACTORS, "t5_legacy")
_ends_at_floor = _schedule_has(
    "linear", "polynomial", "cosine", "floor_cosine", "half_start_cosine"
)
_counts_warmup_steps = _schedule_has(
    "linear_warmup", "rsqrt_decay", "rsqrt_normalized_decay", "cosine_decay", "linear_decay"
)


def _takes_warmup(use: Use) -> bool:
    schedule = use.settings.schedule
    if schedule.warmup_amount:  # which was written as schedule.warmup
        return True
    if _counts_updates(use):  # sizing turns it into schedule.warmup_steps
        return use.job == "pretrain"
    return schedule.name not in ("triangle", "one_cycle")


def _warms_up(use: Use) -> bool:
    schedule = use.settings.schedule
    return _takes_warmup(use) and bool(schedule.warmup or schedule.warmup_amount)


def _stacks(use: Use) -> bool:
    return use.settings.depth.policy == "stack"


def _scores(use: Use) -> bool:
    """Tell whether held-out data is scored at all. Cross-validation scores each fold."""
    return use.job not in _TRAINING or use.has_validation or use.settings.task.folds > 1


def _scores_on_the_way(use: Use) -> bool:
    return use.has_validation and use.settings.eval.every is not None


def _saves_on_the_way(use: Use) -> bool:
    return use.has_folder and use.settings.checkpoint.enabled


def _keeps_best(use: Use) -> bool:
    if not use.settings.checkpoint.export_best:  # the last weights can always be had
        return True
    is_saved = _saves_on_the_way(use) or (use.has_folder and use.settings.checkpoint.keep_best)
    return is_saved and _scores_on_the_way(use)


def _rolls_back(use: Use) -> bool:
    return _saves_on_the_way(use) and "rollback" in use.settings.recovery.policy


def _inspects_weights(use: Use) -> bool:
    return bool(use.settings.log.every or use.settings.log.gradients_every)


def _writes_samples(use: Use) -> bool:
    return use.settings.log.samples is not None and _predicts_tokens(use)


def _takes_prompt(use: Use) -> bool:
    ends_with_sample = use.job == "pretrain" and use.family == "decoder"
    return ends_with_sample or _writes_samples(use)


def _shares_samples(use: Use) -> bool:
    return _writes_samples(use) and bool(use.settings.log.tensorboard or use.settings.log.wandb)


_EVERY_JOB: set[Job] = set(get_args(Job))
_PRETRAIN: set[Job] = {"pretrain"}
_FINETUNE: set[Job] = {"finetune"}
_RUNS = _PRETRAIN | _FINETUNE
_TRAINING: set[Job] = {*_RUNS, "trainer"}
_TEXT: set[Job] = {"pretrain", "score_text"}
_TASKS: set[Job] = {"finetune", "score_task", "predict"}
_SPLITTING: set[Job] = {"finetune", "score_task"}
_WITH_MODEL = _EVERY_JOB - {"trainer"}
_READING = _WITH_MODEL - {"generate"}

_SCOPES = {
    "version": _Scope(_EVERY_JOB),
    "recipe": _Scope(_PRETRAIN),
    "corpus": _Scope(_READING),
    "valid": _Scope(_RUNS | _SPLITTING),
    "from_model": _Scope(_RUNS),
    "budget": _Scope(_TRAINING),
    "prices": _Scope(_PRETRAIN),
    "max_steps": _Scope(_TRAINING),
    "seed": _Scope(_TRAINING),
    "device": _Scope(_EVERY_JOB),
    "precision": _Scope({*_TRAINING, "embed"}),
    "compile": _Scope(_RUNS),

    "model": _Scope(_RUNS),
    "model.spelling": _Scope(_PRETRAIN),
    "model.induction": _Scope(_PRETRAIN, _is_new_model),
    "model.pair_rows": _Scope(_PRETRAIN, _has_pair_table),
    "model.window": _Scope(_PRETRAIN, _has_sliding_window),
    "model.init": _Scope(  # Muon's rate goes by it
        _PRETRAIN, lambda use: _is_new_model(use) or use.settings.optimizer.name == "muon"
    ),
    "model.config": _Scope(_PRETRAIN),
    "model.module": _Scope(_WITH_MODEL),
    "model.implementation": _Scope(_WITH_MODEL, _loads_model),
    "model.trust_remote_code": _Scope(_WITH_MODEL, _loads_model),

    "lora": _Scope(_RUNS, lambda use: use.settings.lora.rank),
    "lora.rank": _Scope(_RUNS),

    "objective": _Scope(_PRETRAIN),
    "objective.name": _Scope(_TEXT),
    "objective.rate": _Scope(_PRETRAIN, _restores_tokens),
    "objective.short_rate": _Scope(
        _PRETRAIN, lambda use: _restores_tokens(use) and _has_short_rows(use)
    ),
    "objective.masking": _Scope(_PRETRAIN, _objective_is("masked_lm")),
    "objective.passage": _Scope(_TEXT, _objective_is("passage_contrast")),
    "objective.scale": _Scope(_TEXT, _objective_is("passage_contrast")),
    "objective.table_only": _Scope(_TEXT, _objective_is("passage_contrast")),
    "objective.span": _Scope(_PRETRAIN, _objective_is("span_corruption", "text_infilling")),
    "objective.restart_every": _Scope(_PRETRAIN, _objective_is("causal_lm")),

    "task": _Scope(_TASKS),
    "task.name": _Scope(_SPLITTING),
    "task.pair_field": _Scope({*_TASKS, "zero_shot"}),
    "task.label_field": _Scope({*_TASKS, "zero_shot"}),
    "task.holdout": _Scope(_SPLITTING, _splits_off_held_out_data),
    "task.stratify": _Scope(_SPLITTING, _splits_off_held_out_data),
    "task.folds": _Scope(_FINETUNE),
    "task.probe": _Scope(_FINETUNE, lambda use: not use.writes_answers),
    "task.mask_rate": _Scope(_FINETUNE, lambda use: use.family == "encoder"),
    "task.overlap": _Scope(_FINETUNE, lambda use: not use.writes_answers),
    "task.max_instances": _Scope(
        {*_TASKS, "zero_shot"}, lambda use: use.job == "zero_shot" or use.task == "sni"
    ),
    "task.max_answer": _Scope(_TASKS, lambda use: use.writes_answers),
    "task.chat_template": _Scope(_FINETUNE, lambda use: use.task == "chat"),

    "data": _Scope(_READING),
    "data.vocab_size": _Scope(_PRETRAIN),
    "data.tokenizer": _Scope(_RUNS),
    "data.spread": _Scope(_PRETRAIN, _trains_tokenizer),
    "data.text_field": _Scope(_READING, _reads_raw_text),
    "data.encoding": _Scope(_READING, _reads_raw_text),
    "data.header": _Scope(_READING, _reads_raw_text),
    "data.separator": _Scope(_TEXT, _reads_raw_text),
    "data.example": _Scope(  # this objective tells the texts of a corpus apart
        _READING, lambda use: use.job not in _TEXT or use.objective == "passage_contrast"
    ),
    "data.weights": _Scope(_PRETRAIN),
    "data.order": _Scope(_PRETRAIN),
    "data.max_bytes": _Scope(_PRETRAIN, lambda use: not use.has_prepared_corpus),
    "data.holdout": _Scope(_PRETRAIN, _splits_off_held_out_data),
    "data.holdout_bytes": _Scope(_PRETRAIN, _splits_off_held_out_data),

    "clean": _Scope(_PRETRAIN),

    "batch": _Scope(_TRAINING),
    "batch.micro": _Scope(_RUNS),
    "batch.short_until": _Scope(_PRETRAIN),
    "batch.short_length": _Scope(_PRETRAIN, _has_short_rows),
    "batch.length_ramp": _Scope(_PRETRAIN, _has_short_rows),
    "batch.ramp_step": _Scope(_TRAINING, lambda use: use.settings.batch.ramp_until),

    "optimizer": _Scope(_TRAINING, _builds_optimizer),
    "optimizer.momentum": _Scope(_TRAINING, _optimizer_is("muon")),
    "optimizer.rounds": _Scope(_TRAINING, _optimizer_is("muon")),
    "optimizer.table_beta2": _Scope(_TRAINING, _steps_tables_by_row),
    "optimizer.beta1": _Scope(_TRAINING, _takes_betas),
    "optimizer.beta2": _Scope(_TRAINING, _takes_betas),
    "optimizer.epsilon": _Scope(_TRAINING, _takes_epsilon),
    "optimizer.relative": _Scope(_TRAINING, _optimizer_is("lion", "sophia")),
    "optimizer.plain_undecayed": _Scope(_TRAINING, _optimizer_is("lamb")),
    "optimizer.rho": _Scope(_TRAINING, _optimizer_is("sophia")),
    "optimizer.curvature_every": _Scope(_TRAINING, _optimizer_is("sophia")),
    "optimizer.lookahead_share": _Scope(
        _TRAINING, lambda use: _builds_optimizer(use) and use.settings.optimizer.lookahead
    ),
    "optimizer.loss_scale": _Scope(_TRAINING, lambda use: use.precision == "fp16"),
    "optimizer.loss_scale_every": _Scope(_TRAINING, lambda use: use.precision == "fp16"),
    "optimizer.clip": _Scope(_TRAINING),

    "schedule": _Scope(_TRAINING),
    "schedule.warmup": _Scope(_TRAINING, _takes_warmup),
    "schedule.warmup_from_floor": _Scope(_TRAINING, _warms_up),
    "schedule.plateau": _Scope(_TRAINING, _scores_on_the_way),
    "schedule.plateau_factor": _Scope(
        _TRAINING, lambda use: _scores_on_the_way(use) and use.settings.schedule.plateau
    ),
    "schedule.cooldown": _Scope(_TRAINING, _schedule_has("trapezoid", "inverse_root")),
    "schedule.floor": _Scope(
        _TRAINING, lambda use: _ends_at_floor(use) or use.settings.schedule.warmup_from_floor
    ),
    "schedule.power": _Scope(_TRAINING, _schedule_has("linear", "polynomial")),
    "schedule.steps": _Scope(
        _TRAINING, lambda use: _counts_updates(use) or use.settings.batch.accumulation
    ),
    "schedule.warmup_steps": _Scope(_TRAINING, _counts_warmup_steps),
    "schedule.decay_steps": _Scope(_TRAINING, _schedule_has("cosine_decay", "linear_decay")),
    "schedule.decay_every": _Scope(_TRAINING, _schedule_has("decay_every")),
    "schedule.decay_factor": _Scope(_TRAINING, _schedule_has("decay_every")),

    "depth": _Scope(_RUNS, _stacks),
    "depth.policy": _Scope(_RUNS),
    "depth.state": _Scope(
        _RUNS, lambda use: _stacks(use) or is_import_path(use.settings.depth.policy)
    ),
    "depth.gamma": _Scope(_RUNS, lambda use: use.settings.depth.policy == "drop"),

    "selection": _Scope(_PRETRAIN, lambda use: use.settings.selection.policy == "rho"),
    "selection.policy": _Scope(_PRETRAIN),
    "selection.beta": _Scope(_PRETRAIN, lambda use: use.settings.selection.policy == "backprop"),
    "selection.free": _Scope(_PRETRAIN, lambda use: use.settings.selection.policy != "all"),

    "softmax": _Scope(
        _PRETRAIN, lambda use: use.settings.softmax.sampled_until and _predicts_tokens(use)
    ),
    "softmax.sampled_until": _Scope(_PRETRAIN),

    "eval": _Scope(_TRAINING, _scores_on_the_way),
    "eval.enabled": _Scope(_TRAINING),
    "eval.every": _Scope(_TRAINING, lambda use: use.has_validation),
    "eval.batch": _Scope(_READING, lambda use: use.job == "finetune" or _scores(use)),
    "eval.rate": _Scope(_TEXT, lambda use: _scores(use) and _restores_tokens(use)),
    "eval.part": _Scope(_TEXT, _scores),
    "eval.max_examples": _Scope(_TRAINING | _TEXT | _SPLITTING, _scores),

    "checkpoint": _Scope(_TRAINING, lambda use: use.has_folder),
    "checkpoint.every": _Scope(_TRAINING, _saves_on_the_way),
    "checkpoint.keep_best": _Scope(_TRAINING, lambda use: use.has_folder and use.has_validation),
    "checkpoint.export_best": _Scope(_TRAINING, _keeps_best),

    "recovery": _Scope(_TRAINING),
    "recovery.max_skips": _Scope(_TRAINING, lambda use: use.settings.recovery.policy != "stop"),
    "recovery.max_rollbacks": _Scope(_TRAINING, _rolls_back),
    "recovery.stop_after": _Scope(
        _TRAINING, lambda use: use.settings.recovery.stop_above is not None
    ),

    "parallel": _Scope(_TRAINING, lambda use: use.processes > 1),
    "parallel.recompute": _Scope(_RUNS),
    "parallel.rate_scaling": _Scope(_RUNS),
    "parallel.processes": _Scope(_RUNS, lambda use: use.settings.parallel.rate_scaling != "none"),

    "log": _Scope(_TRAINING),
    "log.histograms": _Scope(_TRAINING, _inspects_weights),
    "log.tensors": _Scope(_TRAINING, _inspects_weights),
    "log.samples": _Scope(_RUNS, _predicts_tokens),
    "log.prompt": _Scope(_RUNS, _takes_prompt),
    "log.share_samples": _Scope(_RUNS, _shares_samples),
}  # fmt: skip
