"""The data of fine-tuning: labelled examples."""

import copy
import logging
import math
import sys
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
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Encoded, Example, TaskData
from shoestring.tables.splitting import split_into_folds
from shoestring.tasks.base import FinetuneTask, task_spec
from shoestring.tasks.chunks import LONGEST_TEXT
from shoestring.tasks.preview import format_preview
from shoestring.tasks.sampler import LengthGroupedSampler
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import report_unknown
from shoestring.utils.console import muting_log
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_REHEARSED_ROWS = 2


class FinetuneDataModule:
    """The examples as ids. Under cross-validation it trains on them all, and has `folds`."""

    def __init__(
        self, data: TaskData, tokenizer: Tokenizer, config: Architecture, settings: Settings
    ) -> None:
        self.tokenizer = tokenizer
        self._config = config
        self._settings = settings
        self._spec = task_spec(settings.task.name)
        if data.train:
            data = data.as_learnt(settings.task.folds)
        self._data = data
        self._train = self._encode(data.train, "training")
        self._valid = {
            name: self._encode(part, "validation") for name, part in data.valid.items() if part
        }
        # What the latest evaluation asked for.
        self._limit: int | None = None
        self._part: Part = "all"

    def folds(self) -> list["FinetuneDataModule"]:
        """Return a module for each fold, which holds that fold out."""
        modules = []
        for data in split_into_folds(self._data, self._settings.task.folds):
            module = copy.copy(self)
            module._data = data
            module._train = self._select_encoded(data.train)
            module._valid = {
                name: self._select_encoded(part) for name, part in data.valid.items() if part
            }
            module._limit = self._settings.eval.max_examples
            module._part = "all"
            modules.append(module)
        return modules

    def _select_encoded(self, examples: Sequence[Example]) -> list[Encoded]:
        """Return the encoded rows of some of the training examples."""
        if len(self._train) != len(self._data.train):  # the task split or skipped some
            with muting_log():  # it has all been said of the same rows
                return self._encode(examples, "training")
        by_id = dict(zip(map(id, self._data.train), self._train, strict=True))
        return [by_id[id(example)] for example in examples]

    def _encode(self, examples: Sequence[Example], split: str) -> list[Encoded]:
        """Encode examples, and say what the tokenizer cannot spell and what is cut short."""
        texts = [text for example in examples for text in (example.text, example.pair) if text]
        report_unknown(self.tokenizer, texts, f"the {split} texts", split == "training")
        encoded = self._spec.module.encode(examples, self.tokenizer, self._config, self._settings)
        if cut := sum(example.is_cut for example in encoded):
            limits = f"data.length={self._settings.data.length}"
            if any(example.later_chunks for example in encoded):
                limits = f"{LONGEST_TEXT:,} tokens"
            if any(map(self._has_cut_answer, encoded)):
                limits += f" and task.max_answer={self._settings.task.max_answer}"
            log.warning(f"Cut short to {limits}: {counted(cut, f'{split} example')}.")
        return encoded

    def _has_cut_answer(self, example: Encoded) -> bool:
        return bool(example.answers) and example.answers[0][-1] != self.tokenizer.end_id

    def preview(self) -> str:
        """Return the first training example as the model reads it, with the taught part marked.

        It is the user's text, so it is for the terminal only.
        """
        pieces = self._spec.module.show_example(self._train[0], self.tokenizer, self._config)
        return format_preview(pieces)

    @property
    def training_rows(self) -> list[Encoded]:
        """The examples that are learnt, in the order of their files."""
        return self._train

    @property
    def lengths(self) -> list[int]:
        """The tokens in each training row."""
        return [len(example.ids) for example in self._train]

    @property
    def longest(self) -> int:
        """The tokens in the longest training row, with its answer."""
        sizes = (len(each.ids) + max(map(len, each.answers), default=0) for each in self._train)
        return min(max(sizes), self._settings.data.length)

    def module(self, model: Model, settings: Settings) -> FinetuneTask:
        """Return the task around a model that is to be trained, with its head's first values."""
        module = self.scorer(model, settings)
        module.init_head(self._train)
        return module

    def scorer(self, model: Model, settings: Settings) -> FinetuneTask:
        """Return the task around a model as it is."""
        return self._spec.module(model, settings, self.tokenizer)

    def examples(self, settings: Settings) -> LengthGroupedSampler:
        """Return the training examples in the order of training."""
        return LengthGroupedSampler(self._train, settings.batch.size, settings.seed)

    def validation(self, module: FinetuneTask) -> Validation | None:
        """Return a function that yields the held-out batches, or None if no row is held out."""
        if not self._valid:
            return None

        def batches(limit: int | None, part: Part = "all") -> Iterator[tuple[Any, int]]:
            self._limit = limit
            self._part = part
            return self._held_out_batches(module)

        return batches

    def _choose_places(self) -> dict[str, list[int]]:
        """Return the places in each source that the latest evaluation drew on, evenly spread."""
        sources = {name: self._places_in_part(name) for name in self._valid}
        total = max(1, sum(map(len, sources.values())))
        share = min(1, (self._limit or total) / total)
        chosen = {}
        for name, places in sources.items():
            count = math.ceil(len(places) * share)
            chosen[name] = [places[number * len(places) // count] for number in range(count)]
        return chosen

    def _places_in_part(self, source: str) -> list[int]:
        """Return all places or a half, drawn at random since a file's labels may alternate."""
        order = np.random.default_rng(0).permutation(len(self._valid[source]))
        return sorted(order[PARTS[self._part]].tolist())

    def _held_out_batches(self, module: FinetuneTask) -> Iterator[tuple[Any, int]]:
        for name, chosen in self._choose_places().items():
            for batch, places in module.by_length([self._valid[name][at] for at in chosen]):
                if len(self._valid) > 1:
                    yield FromSource(name, batch), len(places)
                else:
                    yield batch, len(places)

    def batches_as_scored(self, module: FinetuneTask, examples: int) -> Iterator[tuple[Any, int]]:
        """Yield the latest evaluation's batches, which a deadline may have ended at `examples`."""
        for batch, size in self._held_out_batches(module):
            if examples <= 0:
                return
            examples -= size
            yield batch, size

    def as_scored(self, module: FinetuneTask, examples: int) -> TaskData:
        """Return the data with only the held-out rows of `batches_as_scored`."""
        valid = {}
        for name, scored in self._places_as_scored(module, examples).items():
            rows = self._data.valid[name]
            if len(scored) == len(self._valid[name]):
                valid[name] = rows
            elif len(rows) != len(self._valid[name]):
                raise ShoestringError("Only parts of some held-out examples were scored.")
            elif scored:
                valid[name] = [rows[at] for at in scored]
        return replace(self._data, valid=valid)

    def rows_as_scored(
        self, module: FinetuneTask, examples: int = sys.maxsize
    ) -> dict[str, list[Encoded]]:
        """Return the held-out rows of `batches_as_scored` as ids, by source."""
        scored = self._places_as_scored(module, examples)
        return {
            name: [self._valid[name][at] for at in scored[name]] for name in scored if scored[name]
        }

    def _places_as_scored(self, module: FinetuneTask, examples: int) -> dict[str, list[int]]:
        """Return the places in each source of the latest evaluation's first `examples`."""
        found = {}
        for name, chosen in self._choose_places().items():
            found[name] = chosen
            if examples < len(chosen):
                batches = module.by_length([self._valid[name][at] for at in chosen])
                order = [chosen[place] for _, places in batches for place in places]
                found[name] = sorted(order[: max(0, examples)])
            examples -= len(found[name])
        return found

    def rehearsals(
        self, settings: Settings, processes: int
    ) -> list[tuple[list[Encoded], UpdatePlan]]:
        """Return an update to run before the clock starts, so that a shortage shows at once."""
        rows = [each._replace(later_chunks=()) for each in self._train[:_REHEARSED_ROWS]]
        micro = _REHEARSED_ROWS
        if processes > 1 and settings.device != "cpu":  # they cannot survive a later shortage
            micro = min(settings.batch.micro, math.ceil(settings.batch.size / processes))
            longest = max(self._train, key=lambda example: len(example.ids))
            rows = [longest._replace(later_chunks=())] * (micro * processes)
        size = max(_REHEARSED_ROWS, len(rows))
        return [(rows, UpdatePlan(0, 0.0, 0.0, size, micro, settings.data.length))]

    def sizes(self) -> dict[str, int]:
        """Count the training examples, and those of each split that are cut short."""
        valid = [example for part in self._valid.values() for example in part]
        return {
            "examples": len(self._train),
            "cut_training": sum(example.is_cut for example in self._train),
            "cut_validation": sum(example.is_cut for example in valid),
        }

    def write_predictions(self, folder: Path, module: FinetuneTask, hardware: Hardware) -> None:
        """Write a file of numbered predictions for each test split."""
        for name, examples in self._data.tests.items():
            folder.mkdir(exist_ok=True)
            rows = self.predict(module, examples, hardware)
            numbered = [{"index": number} | row for number, row in enumerate(rows)]
            self._spec.write_predictions(folder / name, numbered)

    @torch.no_grad()
    def predict(
        self, module: FinetuneTask, examples: Sequence[Example], hardware: Hardware
    ) -> list[Cells]:
        """Return the cells of each example's prediction, with `cut` if any was cut short."""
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
