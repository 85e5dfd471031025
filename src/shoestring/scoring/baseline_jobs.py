"""Scoring a task's baselines one after another, so that one that fails costs only its own score."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shoestring.events import ScoresJSON
from shoestring.scoring.baselines import keep_error_of
from shoestring.scoring.metrics import average_folds

log = logging.getLogger(__name__)

Job = Callable[[], ScoresJSON | None]  # None if the baseline does not apply


class BaselineScores(NamedTuple):
    """What the baselines of a task scored."""

    scores: dict[str, ScoresJSON]
    missing: list[str]  # the names of those that failed, or that there was no time for


def run_baseline_jobs(
    jobs: Mapping[str, Sequence[Job]], metric: str, is_stopped: Callable[[], bool] = lambda: False
) -> BaselineScores:
    """Run each baseline's jobs, one to a fold, and average their scores, until `is_stopped`."""
    found = BaselineScores({}, [])
    for name, folds in jobs.items():
        scores = []
        try:
            for job in folds:
                if is_stopped():
                    return found
                scores.append(job())
        except Exception as error:  # whatever it is, the model's own score stands
            log.warning(f"Skipping the baseline '{name}': {str(error) or repr(error)}")
            found.missing.append(name)
            continue
        if complete := [keep_error_of(metric, each) for each in scores if each]:
            found.scores[name] = average_folds(complete)
    return found
