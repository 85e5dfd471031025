"""The commands that use a model."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoestring.api.arguments import Overrides, request_for_one_use, to_path, to_request
from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.exports.registry import choose_dtype, require_format
from shoestring.readers.spooling import Corpus
from shoestring.settings.architecture import Architecture
from shoestring.settings.effects import Job, Use
from shoestring.settings.keys import updated
from shoestring.settings.registry import TASKS
from shoestring.settings.request import Request
from shoestring.settings.sampling import require_sampling
from shoestring.settings.validators import match_name
from shoestring.utils.files import PathLike, require_vacant
from shoestring.utils.global_state import float32_by_default
from shoestring.utils.plugins import require

if TYPE_CHECKING:
    from shoestring.inference.loaded import LoadedModel

log = logging.getLogger(__name__)

ZERO_SHOT_TASKS = ("blimp", "lambada", "piqa", "choice")


def task_name(task: str) -> str:
    """Return the proper spelling of a zero-shot or fine-tuning task, or refuse an unknown one."""
    try:
        return match_name(task, [*ZERO_SHOT_TASKS, *TASKS])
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
    if task is not None:
        task = task_name(task)
    is_zero_shot = task in ZERO_SHOT_TASKS
    flags = {} if is_zero_shot else {"task.name": task}
    with request_for_one_use(corpus, settings, **flags) as request:
        if not request.settings.corpus:
            raise InputError("There is no text to score. Name files or folders.")
        if is_zero_shot and per_token:
            raise InputError(f"--per-token is for plain text. Leave it out, or --task {task}.")
        if is_zero_shot:
            return _evaluate_zero_shot(os.fspath(model), str(task), request)
        return _evaluate_text_or_task(os.fspath(model), request, per_token)


def _evaluate_text_or_task(name: str, request: Request, per_token: bool) -> ScoresJSON:
    from shoestring.inference.evaluate import corpus_losses, score_text
    from shoestring.inference.score_task import score_task
    from shoestring.store.load_model import open_model, require_token_head

    network, tokenizer = open_model(name, asked=request.settings)
    config = network.config
    is_task = request.settings.task.name or config.head.labels or config.head.task
    if is_task and not per_token:
        request.warn_of_unused(_describe_task_use("score_task", "evaluate", request, config))
        return score_task(network, tokenizer, name, request)
    if per_token or not config.is_embedder:
        require_token_head(config, name)
    request.warn_of_unused(_describe_text_scoring(request, config))
    losses: ScoresJSON = {}
    if per_token:  # first, since it refuses a long text
        losses = {"tokens": corpus_losses(network, tokenizer, request.settings)}
    return score_text(network, tokenizer, request).as_json() | losses


def _evaluate_zero_shot(name: str, task: str, request: Request) -> ScoresJSON:
    from shoestring.scoring.zero_shot import require_scorable, score_zero_shot
    from shoestring.store.load_model import open_model
    from shoestring.tables.questions import read_questions

    questions = read_questions(task, request)
    network, tokenizer = open_model(name, asked=request.settings)
    require_scorable(network.config, name, task)
    request.warn_of_unused(Use("zero_shot", f"--task {task}", request.settings))
    return score_zero_shot(network, tokenizer, task, questions, request)


def _describe_text_scoring(request: Request, config: Architecture) -> Use:
    settings = request.settings
    if config.is_embedder:
        settings = updated(settings, {"objective.name": "passage_contrast"})
    return Use("score_text", "evaluate", settings, family=config.family)


def _describe_task_use(job: Job, command: str, request: Request, config: Architecture) -> Use:
    from shoestring.planning.uses import writes_answers
    from shoestring.tasks.base import task_of

    task = task_of(config)
    if job == "score_task" and request.settings.task.name:
        task = request.settings.task.name
    return Use(job, command, request.settings, config.family, task, writes_answers(task))


@float32_by_default()
def predict(
    model: PathLike, data: Corpus, *, settings: Overrides | None = None
) -> list[dict[str, Any]]:
    """Return each row of `data`, in order, with a `prediction` and a classifier's `confidence`.

    If any text is too long for the model, each row with text has `cut`: whether it was.
    """
    with request_for_one_use(data, settings) as request:
        if not request.settings.corpus:
            raise InputError("There is nothing to label. Name a file.")
        loaded = _load(model, request)
        request.warn_of_unused(_describe_task_use("predict", "predict", request, loaded.config))
        return loaded.predict_files()


@float32_by_default()
def load(model: PathLike, *, settings: Overrides | None = None) -> "LoadedModel":
    """Open a model once, to `predict`, `embed` and `generate` from strings as often as needed."""
    return _load(model, to_request((), None, None, settings))


def _load(model: PathLike, request: Request) -> "LoadedModel":
    from shoestring.inference.loaded import LoadedModel

    return LoadedModel(os.fspath(model), request)


@float32_by_default()
def generate(
    model: PathLike,
    prompt: str = "",
    *,
    max_tokens: int = 100,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    settings: Overrides | None = None,
) -> str:
    """Return the prompt as a decoder continues it or an encoder fills it in, or a model's answer.

    `temperature` 0 is greedy, and `top_k` 0 sets no limit. What is not given follows the model's
    generation settings. Failing those, `top_k` is 50, `top_p` is 1, and `temperature` is 0.8 for a
    decoder and otherwise 0.
    """
    request = to_request((), None, None, settings)
    require_sampling(max_tokens, temperature, top_k, top_p, seed)
    loaded = _load(model, request)
    request.warn_of_unused(Use("generate", "generate", request.settings))
    return loaded.generate(
        prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )


@float32_by_default()
def chat(
    model: PathLike,
    turns: str | Iterable[str],
    *,
    system: str | None = None,
    max_tokens: int = 512,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    settings: Overrides | None = None,
    on_text: Callable[[str], object] | None = None,
) -> list[dict[str, str]]:
    """Answer each of the user's turns, and return the conversation as `role` and `content`.

    A turn is taken only once the one before is answered. `on_text` gets each answer piece by piece,
    and then a newline. Sampling follows the model's generation settings. Failing those,
    `temperature` is 0.7, `top_k` is 50 and `top_p` is 0.9.
    """
    request = to_request((), None, None, settings)
    require_sampling(max_tokens, temperature, top_k, top_p, seed)
    require("chat", "transformers", "jinja2")
    from shoestring.inference.chat import USUAL_SAMPLING, Conversation
    from shoestring.inference.generate import open_for_writing, sampling_for

    name = os.fspath(model)
    network, tokenizer = open_for_writing(name, request)
    request.warn_of_unused(Use("generate", "chat", request.settings))
    usual = replace(USUAL_SAMPLING, seed=seed)
    sampling = sampling_for(network.config, usual, temperature, top_k, top_p)
    conversation = Conversation(network, tokenizer, name, system, max_tokens, sampling)
    if isinstance(turns, str):
        turns = [turns]
    for turn in turns:
        conversation.answer(turn, on_text or (lambda _: None))
    return [message._asdict() for message in conversation.messages]


@float32_by_default()
def export(
    model: PathLike,
    folder: PathLike,
    *,
    format: str = "transformers",
    push: str | None = None,
    public: bool = False,
    dtype: str | None = None,
) -> Path:
    """Write the model to a new folder and, with `push`, to that repository on the Hub.

    `dtype` is the number type of the weights, for a format that offers a choice. GGUF has f32,
    which is its default, f16 and q8_0. ONNX has f32 and int8.
    """
    require_format(format)
    dtype = choose_dtype(format, dtype)
    if public and not push:
        raise InputError("--public goes with --push REPO. Add that, or leave it out.")
    if not (to_path(folder) / "README.md").exists():  # else it may be this export, to push again
        require_vacant(to_path(folder), "Export to a new or empty folder.")
    from shoestring.exports import push as hub
    from shoestring.exports.command import export_model

    if push:
        hub.require_pushable(push)
    export_model(os.fspath(model), to_path(folder), format, dtype)
    if push:
        log.info(f"Pushed to {hub.push(to_path(folder), push, public)}")
    return to_path(folder)
