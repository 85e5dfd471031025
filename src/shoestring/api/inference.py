"""The commands that use a model."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoestring.api.arguments import Overrides, to_path, to_request
from shoestring.data.reading.spooling import Corpus
from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.settings.registry import TASKS
from shoestring.settings.request import Request
from shoestring.settings.validators import LARGEST, LARGEST_COUNT, SMALLEST, Limits, one_of
from shoestring.utils.files import PathLike, require_vacant
from shoestring.utils.global_state import float32_by_default
from shoestring.utils.plugins import require

log = logging.getLogger(__name__)

SAMPLING_LIMITS = {
    "--max-tokens": Limits(0, LARGEST_COUNT),
    "--temperature": Limits(SMALLEST, LARGEST, or_zero=True),
    "--top-k": Limits(0, LARGEST_COUNT),
    "--top-p": Limits(SMALLEST, 1),
    "--seed": Limits(0, LARGEST_COUNT),
}
_LONGEST_ANSWER = 2**20  # an encoder-decoder sets aside room for all of it
ZERO_SHOT_TASKS = ("blimp", "lambada", "piqa", "choice")


def task_name(task: str) -> str:
    """The proper spelling of a zero-shot or fine-tuning task."""
    try:
        return one_of([*ZERO_SHOT_TASKS, *TASKS])(task)
    except ValueError as error:
        raise InputError(f"--task {error}") from None


@float32_by_default()
def evaluate(
    model: PathLike,
    corpus: Corpus,
    *,
    task: str | None = None,
    per_token: bool = False,
    settings: Overrides | None = None,
) -> ScoresJSON:
    """Score all of a corpus or, for a fine-tuned model or a `task`, labelled data.

    The tasks `blimp`, `lambada`, `piqa` and `choice` are zero-shot: they take a pretrained model.
    With `per_token` there is also `tokens`: the `token`, `id` and `loss` of each.
    """
    task = None if task is None else task_name(task)
    is_zero_shot = task in ZERO_SHOT_TASKS
    flags = {} if is_zero_shot else {"task.name": task}
    request = to_request(corpus, None, None, settings, **flags)
    if not request.settings.corpus:
        raise InputError("There is no text to score. Name files or folders.")
    if is_zero_shot and per_token:
        raise InputError(f"--per-token is for plain text. Leave it out, or --task {task}.")
    if is_zero_shot:
        return _evaluate_zero_shot(os.fspath(model), str(task), request)
    from shoestring.checkpoint.load_model import open_model, require_token_head
    from shoestring.inference.evaluate import corpus_losses, score_text
    from shoestring.inference.predict import score_task

    with request.warning_of_unread("evaluate"):
        name = os.fspath(model)
        network, tokenizer = open_model(name)
        is_task = request.settings.task.name or network.config.labels or network.config.task
        if is_task and not per_token:
            return score_task(network, tokenizer, name, request).as_json()
        if per_token or not network.config.is_embedder:
            require_token_head(network.config, name)
        tokens = (
            {"tokens": corpus_losses(network, tokenizer, request.settings)} if per_token else {}
        )
        return score_text(network, tokenizer, request).as_json() | tokens


def _evaluate_zero_shot(name: str, task: str, request: Request) -> ScoresJSON:
    from shoestring.checkpoint.load_model import open_model
    from shoestring.inference.zero_shot import require_scorable, score_zero_shot
    from shoestring.inference.zero_shot_data import read_questions

    with request.warning_of_unread(f"--task {task}"):
        questions = read_questions(task, request)
        network, tokenizer = open_model(name)
        require_scorable(network.config, name, task)
        return score_zero_shot(network, tokenizer, task, questions, request)


@float32_by_default()
def predict(
    model: PathLike, data: Corpus, *, settings: Overrides | None = None
) -> list[dict[str, Any]]:
    """Each row of `data` with a `prediction` added, and a classifier's `confidence`."""
    request = to_request(data, None, None, settings)
    if not request.settings.corpus:
        raise InputError("There is nothing to label. Name a file.")
    from shoestring.checkpoint.load_model import open_model
    from shoestring.inference.predict import predict_rows

    with request.warning_of_unread("predict"):
        return predict_rows(*open_model(os.fspath(model)), os.fspath(model), request)


@float32_by_default()
def generate(
    model: PathLike,
    prompt: str = "",
    *,
    max_tokens: int = 100,
    temperature: float | None = None,
    top_k: int = 50,
    top_p: float = 1.0,
    seed: int = 0,
    settings: Overrides | None = None,
) -> str:
    """The prompt continued by a decoder or filled in by an encoder, or an encoder-decoder's answer.

    `temperature` is 0.8 for decoders and otherwise 0, which is greedy. `top_k` 0 sets no limit.
    """
    request = to_request((), None, None, settings)
    numbers = (max_tokens, temperature or 0, top_k, top_p, seed)
    for (flag, limits), number in zip(SAMPLING_LIMITS.items(), numbers, strict=True):
        if number not in limits:
            raise InputError(f"{flag} must be {limits}.")
    from shoestring.checkpoint.load_model import open_language_model
    from shoestring.distributed.device import Hardware
    from shoestring.inference.generate import generate_text
    from shoestring.models.generation import SamplingConfig

    sampling = SamplingConfig(temperature or 0.0, top_k, top_p, seed)
    network, tokenizer = open_language_model(os.fspath(model))
    if network.config.decoder_layers and max_tokens > _LONGEST_ANSWER:
        raise InputError(f"--max-tokens must be at most {_LONGEST_ANSWER:,} for this model.")
    if temperature is None:
        sampling = replace(sampling, temperature=network.config.family_spec.temperature)
    with request.warning_of_unread("generate"):
        network.to(Hardware.choose(request.settings).device)
    return generate_text(network, tokenizer, prompt, max_tokens, sampling)


@float32_by_default()
def export(
    model: PathLike,
    folder: PathLike,
    *,
    format: str = "transformers",
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write the model to a new folder and, with `push`, to that repository on the Hub."""
    if format not in ("transformers", "gguf"):
        raise InputError(f"Unknown format '{format}'. Choose from: transformers, gguf.")
    if public and not push:
        raise InputError("--public goes with --push REPO. Add that, or leave it out.")
    if format == "gguf":
        require("--format gguf", "gguf")
    if not (to_path(folder) / "README.md").exists():  # else it may be this export, to push again
        require_vacant(to_path(folder), "Export to a new or empty folder.")
    from shoestring.hub import push as hub
    from shoestring.inference.export import export_model

    if push:
        hub.require_pushable(push)
    export_model(os.fspath(model), to_path(folder), format)
    if push:
        log.info(f"Pushed to {hub.push(to_path(folder), push, public)}")
    return to_path(folder)
