"""Describing a training command, so that the settings which have no effect on it can be named."""

from pathlib import Path

from shoestring.data.token_store import is_token_store
from shoestring.distributed.device import Hardware
from shoestring.optim.build import optimizer_spec
from shoestring.settings.effects import Job, Use
from shoestring.settings.schema import Settings
from shoestring.tasks.base import task_spec


def describe_run(settings: Settings, hardware: Hardware, *, has_validation: bool) -> Use:
    """Describe a pretraining or fine-tuning run, from its complete settings."""
    task = settings.task.name
    job: Job = "finetune" if task else "pretrain"
    return Use(
        job,
        "this run",
        settings,
        family=settings.model.family,
        task=task,
        writes_answers=task is not None and writes_answers(task),
        processes=hardware.group.world_size,
        precision=hardware.precision,
        has_validation=has_validation,
        has_prepared_corpus=len(settings.corpus) == 1 and is_token_store(Path(settings.corpus[0])),
        has_adamw_beside=optimizer_spec(settings.optimizer).matrices_only,
    )


def describe_trainer(
    settings: Settings,
    hardware: Hardware,
    *,
    has_validation: bool,
    has_folder: bool,
    has_own_optimizer: bool,
) -> Use:
    """Describe the training of a user's own module by `Trainer`."""
    return Use(
        "trainer",
        "this Trainer",
        settings,
        processes=hardware.group.world_size,
        precision=hardware.precision,
        has_validation=has_validation and settings.eval.enabled,
        has_folder=has_folder,
        has_own_optimizer=has_own_optimizer,
        has_adamw_beside=optimizer_spec(settings.optimizer).matrices_only,
    )


def writes_answers(task: str | None) -> bool:
    """Tell whether a task's targets are texts, which the model writes."""
    return task_spec(task).module.head == "text"
