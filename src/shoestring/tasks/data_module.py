"""The data of fine-tuning: labelled examples."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shoestring.distributed.device import Hardware
from shoestring.errors import ShoestringError
from shoestring.events import UpdatePlan
from shoestring.models.base import Model
from shoestring.models.train_module import eval_mode
from shoestring.protocols import PARTS, FromSource, Part, Validation
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Encoded, Example, LengthGroupedSampler, TaskData
from shoestring.tables.splitting import split_into_folds
from shoestring.tasks.base import FinetuneTask, task_spec
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import report_unknown
from shoestring.utils.console import muting_log
from shoestring.utils.units import counted

log = logging.getLogger(__name__)


class FinetuneDataModule:
    """The examples as ids. Under cross-validation it trains on them all, and has `folds`."""

    def __init__(
        self, data: TaskData, tokenizer: Tokenizer, config: Architecture, settings: Settings
    ) -> None:
        self.tokenizer, self._config, self._settings = tokenizer, config, settings
        self._spec = task_spec(settings.task.name)
        self._data = data = data.as_learnt(settings.task.folds if data.train else 1)
        self._train = self._encode(data.train, "training")
        self._valid = {
            name: self._encode(part, "validation") for name, part in data.valid.items() if part
        }
        self._limit: int | None = None  # of the latest evaluation
        self._part: Part = "all"

    def folds(self) -> list["FinetuneDataModule"]:
        """Return a module for each fold, which holds that fold out."""
        settings, modules = updated(self._settings, {"task.folds": 1}), []
        for data in split_into_folds(self._data, self._settings.task.folds):
            with muting_log():  # it has all been said of the same rows
                module = FinetuneDataModule(data, self.tokenizer, self._config, settings)
            module._limit = settings.eval.max_examples
            modules.append(module)
        return modules

    def _encode(self, examples: Sequence[Example], split: str) -> list[Encoded]:
        texts = [text for example in examples for text in example[:2] if text]
        report_unknown(self.tokenizer, texts, f"the {split} texts", split == "training")
        encoded = self._spec.module.encode(examples, self.tokenizer, self._config, self._settings)
        if cut := sum(example.is_cut for example in encoded):
            limits = f"data.length={self._settings.data.length}"
            if any(
                each.answers and each.answers[0][-1] != self.tokenizer.end_id for each in encoded
            ):
                limits += f" and task.max_answer={self._settings.task.max_answer}"
            log.warning(f"Cut short to {limits}: {counted(cut, f'{split} example')}.")
        return encoded

    @property
    def lengths(self) -> list[int]:
        """The tokens in each training row."""
        return [len(example.ids) for example in self._train]

    @property
    def longest(self) -> int:
        """Tokens in a training row, with its answer."""
        sizes = (len(e.ids) + max(map(len, e.answers), default=0) for e in self._train)
        return min(max(sizes), self._settings.data.length)

    def module(self, model: Model, settings: Settings) -> FinetuneTask:
        module = self.scorer(model, settings)
        module.init_head(self._train)
        return module

    def scorer(self, model: Model, settings: Settings) -> FinetuneTask:
        """Around the model as it is."""
        return self._spec.module(model, settings, self.tokenizer)

    def examples(self, settings: Settings) -> LengthGroupedSampler:
        return LengthGroupedSampler(self._train, settings.batch.size, settings.seed)

    def validation(self, module: FinetuneTask) -> Validation | None:
        def batches(limit: int | None, part: Part = "all") -> Iterator[tuple[Any, int]]:
            self._limit, self._part = limit, part
            return self._batches(module)

        return batches if self._valid else None

    def _chosen(self) -> Iterator[tuple[str, list[int]]]:
        """The places in each source that the latest evaluation drew on, evenly spread."""
        sources = {name: self._places_in_part(name) for name in self._valid}
        total = max(1, sum(map(len, sources.values())))
        for name, places in sources.items():
            count = math.ceil(len(places) * min(1, (self._limit or total) / total))
            yield name, [places[number * len(places) // count] for number in range(count)]

    def _places_in_part(self, source: str) -> list[int]:
        """A half is drawn at random, since a file's labels may alternate."""
        order = np.random.default_rng(0).permutation(len(self._valid[source]))
        return sorted(order[PARTS[self._part]].tolist())

    def _batches(self, module: FinetuneTask) -> Iterator[tuple[Any, int]]:
        for name, chosen in self._chosen():
            for batch, places in module.by_length([self._valid[name][at] for at in chosen]):
                yield FromSource(name, batch) if len(self._valid) > 1 else batch, len(places)

    def batches_as_scored(self, module: FinetuneTask, examples: int) -> Iterator[tuple[Any, int]]:
        """Those of the latest evaluation, which a deadline may have ended after that many rows."""
        for batch, size in self._batches(module):
            if examples <= 0:
                return
            examples -= size
            yield batch, size

    def as_scored(self, module: FinetuneTask, examples: int) -> TaskData:
        """With only the held-out rows of `batches_as_scored`."""
        valid = {}
        for name, chosen in self._chosen():
            rows, encoded = self._data.valid[name], self._valid[name]
            if examples < len(chosen):
                batches = module.by_length([encoded[at] for at in chosen])
                order = [chosen[place] for _, places in batches for place in places]
                chosen = sorted(order[: max(0, examples)])
            examples -= len(chosen)
            if len(chosen) == len(encoded):
                valid[name] = rows
            elif len(rows) != len(encoded):
                raise ShoestringError("Only parts of some held-out examples were scored.")
            elif chosen:
                valid[name] = [rows[at] for at in chosen]
        return replace(self._data, valid=valid)

    def rehearsals(
        self, settings: Settings, processes: int
    ) -> list[tuple[list[Encoded], UpdatePlan]]:
        rows, micro = self._train[:2], 2
        if processes > 1 and settings.device != "cpu":  # they cannot survive a later shortage
            micro = min(settings.batch.micro, math.ceil(settings.batch.size / processes))
            rows = [max(self._train, key=lambda example: len(example.ids))] * (micro * processes)
        return [(rows, UpdatePlan(0, 0.0, 0.0, max(2, len(rows)), micro, settings.data.length))]

    def sizes(self) -> dict[str, int]:
        valid = [example for part in self._valid.values() for example in part]
        return {
            "examples": len(self._train),
            "cut_training": sum(example.is_cut for example in self._train),
            "cut_validation": sum(example.is_cut for example in valid),
        }

    def write_predictions(self, folder: Path, module: FinetuneTask, hardware: Hardware) -> None:
        for name, examples in self._data.tests.items():
            folder.mkdir(exist_ok=True)
            rows = enumerate(self.predict(module, examples, hardware))
            self._spec.write_predictions(folder / name, [{"index": n} | row for n, row in rows])

    @torch.no_grad()
    def predict(
        self, module: FinetuneTask, examples: Sequence[Example], hardware: Hardware
    ) -> list[Cells]:
        encoded = self._encode(examples, "unlabelled")
        found: dict[int, Cells] = {}
        with eval_mode(module):
            for batch, places in module.by_length(encoded):
                found.update(zip(places, module.predictions(hardware.move(batch)), strict=True))
        rows = [found[place] for place in range(len(examples))]
        if any(example.is_cut for example in encoded):
            for row, example in zip(rows, encoded, strict=True):
                row["cut"] = row.get("cut") or example.is_cut
        return rows
