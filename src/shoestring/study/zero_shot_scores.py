"""Scoring a comparison's models on a zero-shot task, and storing each result beside its run."""

import logging
from pathlib import Path
from typing import cast

from shoestring.events import ScoresJSON
from shoestring.scoring.zero_shot import score_zero_shot
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.store.load_model import open_model
from shoestring.store.run_folder import RunFolder
from shoestring.study.records import VERSION, ScoresRecord
from shoestring.tables.questions import read_questions
from shoestring.utils.files import read_json, write_json
from shoestring.utils.hashing import fingerprint

log = logging.getLogger(__name__)


class ZeroShotTask:
    """A task's questions, read once for all the models."""

    def __init__(self, scoring: Flat) -> None:
        self.name: str = scoring["task.name"]
        self._settings = scoring | {"task.name": None}
        self._questions = read_questions(self.name, Request.gather({}, overrides=self._settings))
        self._identity = fingerprint(
            [(each.file.name, each.texts(), each.answer, each.field) for each in self._questions]
        )

    def has_scored(self, run: RunFolder) -> bool:
        """Tell whether the stored scores are of these questions and the run's present weights."""
        record = _read_record(run)
        return record is not None and record["inputs"] == self._fingerprint_inputs(run)

    def score(self, run: RunFolder, device: str) -> None:
        """Score a run's model, and store the result."""
        if _read_record(run):
            log.info("The examples or the weights have changed, so the stored scores are replaced.")
        request = Request.gather({}, overrides=self._settings | {"device": device})
        model, tokenizer = open_model(str(run.path), True, run.read_settings())
        scores = score_zero_shot(model, tokenizer, self.name, self._questions, request)
        record = ScoresRecord(version=VERSION, inputs=self._fingerprint_inputs(run), scores=scores)
        write_json(_record_path(run), record)

    def _fingerprint_inputs(self, run: RunFolder) -> str:
        return fingerprint(run.read_summary()["weights_sha256"], self._identity)


def read_zero_shot_scores(run: RunFolder) -> ScoresJSON:
    """Return a run's stored scores. One that did not finish soundly has none."""
    record = _read_record(run)
    if record is None:
        return {}
    return record["scores"]


def _read_record(run: RunFolder) -> ScoresRecord | None:
    path = _record_path(run)
    if not path.is_file():
        return None
    return cast(ScoresRecord, read_json(path, VERSION))


def _record_path(run: RunFolder) -> Path:
    return run.path.with_name(f"{run.path.name}-scores.json")
