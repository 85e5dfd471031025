"""Upgrading what earlier releases stored to today's formats. No other module knows an old one.

Each function takes plain data, as it was read from a file, and returns it in today's format. None
changes its argument or rewrites a file, so a read-only folder still opens. The module imports
nothing of shoestring's, so that any package can call it where it opens a file.
"""

from collections.abc import Mapping
from typing import Any

Stored = Mapping[str, Any]

_FIRST_RULES = {"data.rules": 1}
_FIRST_READING = _FIRST_RULES | {"data.discovery": "basic", "task.stratify": False}
_LOOKAHEAD_KEYS = {"slow", "ahead"}


def upgrade_run_settings(settings: Stored) -> dict[str, Any]:
    """Upgrade a run's config.yaml, so that it finds the same text and splits it the same way."""
    return {**_FIRST_READING, **settings}


def upgrade_repeated_settings(settings: Stored) -> dict[str, Any]:
    """Upgrade the settings of a stored run from which a new run starts, as under `--config`."""
    return {**_FIRST_RULES, **settings}


def upgrade_run_record(record: Stored) -> dict[str, Any]:
    """Upgrade a run's run.json.

    Release 0.1.0 recorded neither a run's inputs nor its settings, so there are none to check.
    It read only a sample of a Hub dataset's shards, and its runs must go on with that sample.
    """
    return {"inputs": {}, "settings": {}, "samples_shards": "inputs" not in record, **record}


def upgrade_checkpoint(checkpoint: Stored) -> dict[str, Any]:
    """Upgrade a checkpoint. An older one has seen no plateau, and has averaged no weights."""
    updater = dict(checkpoint["updater"])
    if "lookahead" not in updater:
        updater["optimizer"], updater["lookahead"] = _separate_lookahead(updater["optimizer"])
        updater["optimizer_groups"] = []
    updater["methods"] = {"average": {"count": 0, "means": {}}, **updater["methods"]}
    clock = {"plateau": {"factor": 1.0, "best": None, "misses": 0}, **checkpoint["clock"]}
    return {**checkpoint, "updater": updater, "clock": clock}


def _separate_lookahead(states: Stored) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the optimizer's state and Lookahead's, which release 0.1.0 stored as one."""
    optimizer = {}
    lookahead = {}
    for weight, stored in states.items():
        state = dict(stored)
        if state.keys() >= _LOOKAHEAD_KEYS:
            lookahead[weight] = {key: state.pop(key) for key in _LOOKAHEAD_KEYS}
        optimizer[weight] = state
    return optimizer, lookahead


def upgrade_corpus_manifest(manifest: Stored) -> dict[str, Any]:
    """Upgrade a prepared corpus's corpus.json, in which release 0.1.0 listed no checksums."""
    return {"checksums": {}, **manifest}


def upgrade_comparison(record: Stored) -> dict[str, Any]:
    """Upgrade a comparison.json. Its `version` stays, for `restate_question`."""
    cells: dict[str, dict[str, Any]] = {}
    for budget, variants in record["cells"].items():
        cells[budget] = {
            name: {**cell, "settings": upgrade_repeated_settings(cell["settings"])}
            for name, cell in variants.items()
        }
    return {**record, "question": {"scoring": None, **record["question"]}, "cells": cells}


def restate_question(question: Stored, version: int) -> dict[str, Any]:
    """Return a command's question as a comparison.json of that version would have recorded it.

    In version 1, `task.*` settings went to pretraining, and fine-tuning took 5 epochs by default.
    """
    if version > 1 or not question["tuning"]:
        return dict(question)
    given = dict(question["given"])
    tuning = {"budget": "5epochs"}
    for key, value in question["tuning"].items():
        if key.startswith("task.") and key != "task.name":
            given[key] = value
        else:
            tuning[key] = value
    return {**question, "given": given, "tuning": tuning}
