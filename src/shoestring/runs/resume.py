"""Getting a run folder ready to train in, whether it is new or was begun before."""

import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoestring.budget.prices import Prices
from shoestring.data.corpus import open_corpus
from shoestring.distributed.device import Hardware
from shoestring.distributed.group import ProcessGroup
from shoestring.errors import InputError
from shoestring.objectives.data_module import PretrainDataModule
from shoestring.planning.finetune import plan_finetuning
from shoestring.planning.plan import DataModule, Planned
from shoestring.planning.pretrain import plan_pretraining
from shoestring.readers.hub_datasets import revisions
from shoestring.runs.deadline import Deadline
from shoestring.runs.extend import complete_extension, extend
from shoestring.runs.identity import (
    INPUTS,
    defining_settings,
    fingerprint_inputs,
    require_same_corpus,
    require_same_inputs,
    resumed_settings,
)
from shoestring.runs.setup import RunContext
from shoestring.settings.keys import as_flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.store.run_folder import RunFolder
from shoestring.tasks.base import task_spec
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.utils.files import NEW_FOLDER, require_vacant, sync, write_json
from shoestring.utils.units import Amount

log = logging.getLogger(__name__)


@dataclass
class RunStarter:
    """Begins a run in a folder, or checks that the request is for the one there and resumes it."""

    folder: RunFolder
    request: Request
    stack: ExitStack  # holds the folder's lock until the command ends
    deadline: Deadline | None
    group: ProcessGroup

    def open(self, original: RunFolder | None, more: Amount | None) -> RunContext | None:
        """Return what to build the run from, or None if it has ended and is to stay so.

        `original` is a run to replay, and `more` extends the budget. The main process alone plans
        and writes.
        """
        context = None
        with self.group.barrier():
            if self.group.is_main:
                context = self._begin_or_resume(original, more)
        settings = self.group.all_gather(context.settings if context else None)[0]
        with self.group.barrier():
            if not self.group.is_main:
                context = self._open_as_worker(settings)
        return context

    def _begin_or_resume(
        self, original: RunFolder | None, more: Amount | None
    ) -> RunContext | None:
        folder = self.folder
        if more and not folder.has_begun():
            raise InputError(f"There is no run to extend in {folder.path}. Name one with --out.")
        if original and folder.has_begun() and not folder.replayed.exists():
            raise InputError(f"{folder.path} holds a run that is not a replay. {NEW_FOLDER}")
        if folder.has_begun() and (more or not self._replaces_a_failed_start()):
            return self._resume(more)
        return self._begin(original)

    def _replaces_a_failed_start(self) -> bool:
        """Tell whether the request is for another run, and the one here failed before training."""
        folder = self.folder
        request = self.request
        if folder.has_trained() or not (request.settings.corpus and request.settings.budget):
            return False
        try:
            settings = resumed_settings(folder, request)
            require_same_inputs(folder, settings, INPUTS)
            _reopen_data(folder, settings)
        except InputError:
            return True
        return False

    def _open_as_worker(self, settings: Settings | None) -> RunContext | None:
        """Open the run that the main process has made ready, with the settings that it chose."""
        if not self.folder.has_begun():
            raise InputError(
                f"Process {self.group.rank} does not see the run in {self.folder.path}. Put --out "
                "on storage that every machine shares."
            )
        if settings is None:
            return None
        data_module = _reopen_data(self.folder, settings)()
        return RunContext(self.folder, settings, data_module, Hardware.choose(settings, self.group))

    def _begin(self, original: RunFolder | None) -> RunContext:
        """Plan a new run, and make its folder only once all input has passed."""
        folder = self.folder
        request = self.request
        request.require_corpus_and_budget()
        if not folder.is_run():
            require_vacant(folder.path, NEW_FOLDER)
        hardware = Hardware.choose(request.settings, self.group)
        replaces = folder.has_begun()
        plan = self._plan(hardware)
        if original:
            require_same_corpus(original, plan.identity)
            require_same_inputs(original, plan.settings, INPUTS)
        settings = self._complete_settings(plan.settings)
        texts = settings.corpus + settings.valid
        inputs = fingerprint_inputs(settings) | revisions(texts, settings.data.cache)
        self.stack.enter_context(folder.locked())
        if folder.has_begun() and (folder.has_trained() or not replaces):
            raise InputError(f"Another process has just begun a run in {folder.path}. {NEW_FOLDER}")
        folder.clear()
        log.info(str(plan.forecast))
        folder.update_record(
            corpus=plan.identity,
            inputs=inputs,
            settings=defining_settings(settings),
            automatic=[key for key in ("device", "precision") if not request.is_given(key)],
            starts=[],
            architecture=plan.config.to_flat(),
        )
        folder.write_tokenizer(plan.data_module.tokenizer)
        if settings.prices:  # a copy, so that the run does not depend on the file
            write_json(folder.prices, Prices.read(settings.prices).model_dump())
        if original:
            sync(Path(shutil.copyfile(original.metrics, folder.replayed)))
            _copy_probe(original, folder)
        folder.write_settings(settings)
        self._note_start(hardware, {})
        return RunContext(folder, settings, plan.data_module, hardware)

    def _plan(self, hardware: Hardware) -> Planned[Any]:
        request = self.request
        if self.deadline:
            request = self.deadline.limit_request(request)
        if request.settings.task.name:
            return plan_finetuning(request, hardware)
        return plan_pretraining(request, hardware)

    def _complete_settings(self, planned: Settings) -> Settings:
        """Return the settings to store: with the processes, and the budget as it was asked for."""
        asked = self.request.settings
        processes = asked.parallel.processes or self.group.world_size
        return updated(planned, {"budget": str(asked.budget), "parallel.processes": processes})

    def _resume(self, more: Amount | None) -> RunContext | None:
        """Check the request against the stored run, and make that ready to go on."""
        folder = self.folder
        request = self.request
        settings = resumed_settings(folder, request)
        if folder.has_ended() and more is None:
            require_same_inputs(folder, settings, request.given)
            if request.settings.corpus or request.settings.valid:
                _reopen_data(folder, settings)
            return None
        hardware = Hardware.choose(settings, self.group)
        require_same_inputs(folder, settings, request.given)
        finish_reading = _reopen_data(folder, settings)
        self.stack.enter_context(folder.locked())
        data_module = finish_reading()
        if more is not None:
            extend(folder, more)
        elif folder.has_ended():
            return None  # another process got there while we read the corpus
        complete_extension(folder)
        settings = self._store_changes(hardware)
        folder.summary.unlink(missing_ok=True)
        is_rushed = self.deadline and not self.deadline.allows_compiling()
        if is_rushed and not request.is_given("compile"):
            settings = updated(settings, {"compile": False})
        return RunContext(folder, settings, data_module, hardware)

    def _store_changes(self, hardware: Hardware) -> Settings:
        """Write the settings that this command changes, and return all as they now stand."""
        folder = self.folder
        before = as_flat(folder.read_settings())
        in_use = {"device": hardware.setting, "precision": hardware.precision}
        folder.write_settings(updated(resumed_settings(folder, self.request), in_use))
        settings = folder.read_settings()
        now = as_flat(settings)
        changes = {key: [before[key], now[key]] for key in now if now[key] != before[key]}
        self._note_start(hardware, changes)
        return settings

    def _note_start(self, hardware: Hardware, changes: dict[str, list[object]]) -> None:
        """Add this command to the run's record, and say what is new since the last one."""
        starts = self.folder.read_record()["starts"]
        if starts and starts[-1]["hardware"] != str(hardware):
            log.info(f"The hardware was {starts[-1]['hardware']} and is now {hardware}.")
        for key, (before, now) in changes.items():
            log.info(f"Setting {key} was {before} and is now {now}.")
        self.folder.update_record(starts=[*starts, {"hardware": str(hardware), "changes": changes}])


def _copy_probe(original: RunFolder, replay: RunFolder) -> None:
    """Give a replay the heads and trials of its original, since those followed the clock too."""
    if not original.probe.exists():
        return
    if original.folds.exists():
        shutil.copytree(original.folds, replay.folds, dirs_exist_ok=True)
    shutil.copyfile(original.head, replay.head)
    shutil.copyfile(original.probe, replay.probe)


def _reopen_data(folder: RunFolder, settings: Settings) -> Callable[[], DataModule]:
    """Refuse data that has changed, and return a function that does the slow tokenizing."""
    tokenizer = folder.read_tokenizer()
    if settings.task.name:
        data = task_spec(settings.task.name).load(settings, tokenizer)
        require_same_corpus(folder, data.identity)
        return lambda: FinetuneDataModule(data, tokenizer, folder.read_architecture(), settings)
    corpus = open_corpus(settings, tokenizer, sample_only=folder.read_record()["samples_shards"])
    require_same_corpus(folder, corpus.read(settings.data.max_bytes)[0])
    return lambda: PretrainDataModule(corpus.tokenize(settings.data.vocab_size))


def require_unchanged(run: RunFolder) -> None:
    """Refuse a comparison's run if anything that it read from outside has changed."""
    settings = run.read_settings()
    if not settings.task.name:  # fine-tuning starts from another run of the comparison
        require_same_inputs(run, settings, INPUTS)
    _reopen_data(run, settings)


def replay_source(path: Path, request: Request) -> tuple[RunFolder, Request]:
    """Return the run to replay, and a request for exactly its settings."""
    original = RunFolder(path)
    if not original.has_begun() or not original.has_ended():
        raise InputError(f"--replay takes a run that has ended, and {path} is not one.")
    settings = as_flat(resumed_settings(original, request))
    if not request.is_given("precision"):
        settings["precision"] = original.read_settings().precision
    return original, Request.gather({}, overrides=settings)
