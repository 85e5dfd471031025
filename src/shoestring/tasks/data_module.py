"""The data of fine-tuning: labelled examples."""

import logging
import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import nn

from shoestring.checkpoint.run_folder import RunFolder
from shoestring.distributed.device import Hardware
from shoestring.engine.evaluate import eval_mode
from shoestring.events import UpdatePlan
from shoestring.models.transformer import Transformer
from shoestring.protocols import FromSource, Validation
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tasks.base import FinetuneTask
from shoestring.tasks.classification import Classification
from shoestring.tasks.examples import (
    Encoded,
    Example,
    LengthGroupedSampler,
    TaskData,
    encode_examples,
)
from shoestring.tasks.glue import GLUE, load_glue
from shoestring.tasks.sni import load_sni
from shoestring.tasks.tabular import load_own
from shoestring.tasks.text_to_text import TextToText
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import fingerprint, to_csv, write_text

log = logging.getLogger(__name__)


def load_task(settings: Settings, tokenizer: Tokenizer, with_training: bool = True) -> TaskData:
    name: Any = settings.task.name
    if name in GLUE:
        return load_glue(settings, name, with_training)
    if name != "sni":
        return load_own(settings, name)
    room = settings.data.length
    if settings.model.family == "decoder":
        room -= min(settings.task.max_answer, room // 2)
    return load_sni(settings, lambda text: len(tokenizer.encode(text)) < room, with_training)


def identity_of(data: TaskData) -> str:
    return fingerprint(data.train, data.valid)


class FinetuneDataModule:
    def __init__(
        self, data: TaskData, tokenizer: Tokenizer, config: Architecture, settings: Settings
    ):
        self.tokenizer, self._data = tokenizer, data
        self._limits = (
            config,
            settings.data.length,
            0 if config.labels else settings.task.max_answer,
        )
        self._train = self.encode(data.train)
        self._valid = {name: self.encode(part) for name, part in data.valid.items()}
        if cut := [f"{n:,} {key[4:]}" for key, n in self.facts().items() if n and "cut" in key]:
            log.warning(
                f"Cut short to data.length={settings.data.length}: {' and '.join(cut)} examples."
            )

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        return encode_examples(examples, self.tokenizer, *self._limits)

    def task(self, model: Transformer, settings: Settings) -> FinetuneTask:
        kind = Classification if model.config.labels else TextToText
        bias = getattr(model.classifier, "bias", None)
        if self._data.kind == "regress" and self._train and bias is not None:
            nn.init.constant_(bias, fmean(each.target for each in self._train))  # whatever the unit
        return kind(model, settings, self.tokenizer)

    def examples(self, settings: Settings) -> LengthGroupedSampler:
        return LengthGroupedSampler(self._train, settings.batch.size, settings.seed)

    def validation(self, task: FinetuneTask) -> Validation:
        total = sum(map(len, self._valid.values()))

        def batches(limit: int | None) -> Iterator[tuple[Any, int]]:
            for name, part in self._valid.items():
                count = math.ceil(len(part) * min(1, (limit or total) / total))
                chosen = [part[number * len(part) // count] for number in range(count)]
                for batch, places in task.by_length(chosen):
                    yield FromSource(name, batch) if len(self._valid) > 1 else batch, len(places)

        return batches

    def rehearsals(
        self, settings: Settings, processes: int
    ) -> list[tuple[list[Encoded], UpdatePlan]]:
        return [(self._train[:2], UpdatePlan(0, 0.0, 0.0, 2, 2, settings.data.length))]

    def facts(self) -> dict[str, int]:
        valid = [example for part in self._valid.values() for example in part]
        return {
            "examples": len(self._train),
            "cut_training": sum(example.is_cut for example in self._train),
            "cut_validation": sum(example.is_cut for example in valid),
        }

    def conclude(self, folder: RunFolder, task: FinetuneTask, hardware: Hardware) -> None:
        """GLUE's prediction files are as its leaderboard wants them."""
        for name, examples in self._data.tests.items():
            folder.predictions.mkdir(exist_ok=True)
            rows = [
                {"index": n} | row
                for n, row in enumerate(predict(task, self.encode(examples), hardware))
            ]
            if task.settings.task.name not in GLUE:
                write_text(folder.predictions / f"{name}.csv", to_csv([*rows[0]], rows))
                continue
            values = (row["prediction"] for row in rows)
            values = (f"{min(max(v, 0), 5):.3f}" if isinstance(v, float) else v for v in values)
            lines = (f"{index}\t{value}\n" for index, value in enumerate(values))
            write_text(folder.predictions / f"{name}.tsv", "index\tprediction\n" + "".join(lines))


@torch.no_grad()
def predict(
    task: FinetuneTask, examples: Sequence[Encoded], hardware: Hardware
) -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    with eval_mode(task):
        for batch, places in task.by_length(examples):
            found.update(zip(places, task.predictions(hardware.move(batch)), strict=True))
    return [found[place] for place in range(len(examples))]
