"""The commands that train, or get ready to."""

import re
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shoestring.api.arguments import (
    Overrides,
    data_exists,
    require_seed_count,
    to_amount,
    to_model_name,
    to_optional_path,
    to_path,
    to_prices,
    to_request,
)
from shoestring.errors import InputError
from shoestring.planning.cards import parse_hardware
from shoestring.protocols import Observer
from shoestring.readers.spooling import Corpus
from shoestring.settings.keys import DEFAULTS, SIZED, Flat
from shoestring.settings.presets import read_recipe, summarize_recipes
from shoestring.settings.request import AUTO, Request
from shoestring.utils.files import PathLike
from shoestring.utils.global_state import float32_by_default
from shoestring.utils.signals import Control
from shoestring.utils.units import parse_budget

if TYPE_CHECKING:
    from shoestring.planning.forecast import Plan
    from shoestring.runs.train import Command
    from shoestring.store.run_folder import Run

_MOST_ROWS_SHOWN = 10_000


@float32_by_default()
def train(
    corpus: Corpus = (),
    budget: str | None = None,
    *,
    recipe: str | None = None,
    out: PathLike | None = None,
    valid: Corpus | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    settings: Overrides | None = None,
    from_model: PathLike | None = None,
    prices: PathLike | None = None,
    deadline: str | None = None,
    pause_after: str | None = None,
    extend: str | None = None,
    replay: PathLike | None = None,
    dry_run: bool = False,
    control: Control | None = None,
    observers: Observer | Iterable[Observer] = (),
    quiet: bool = False,
) -> "Run":
    """Pretrain a model, or resume the run in `out`.

    `settings` is --set, and `from_model` --from. Each of `observers` is called with every event,
    and through `control` another thread can ask for a save or a stop.
    """
    began = time.time()
    flags = _collect_pretraining_flags(budget, recipe, seed, from_model, prices)
    request = to_request(corpus, valid, config, settings, **flags)
    if replay and (deadline or extend or dry_run):
        raise InputError("A replay takes no --deadline, --extend or --dry-run. Leave that out.")
    if dry_run and extend:
        raise InputError("--extend does not go with --dry-run. Leave one out.")
    more = to_amount("--extend", extend)
    command = _build_command(began, out, deadline, pause_after, control, observers, quiet)
    from shoestring.runs.train import train_run

    original = to_optional_path(replay)
    return train_run(request, replace(command, extend=more, replay=original, dry_run=dry_run))


@float32_by_default()
def finetune(
    model: PathLike,
    task: str,
    data: Corpus,
    budget: str | None = None,
    *,
    out: PathLike | None = None,
    valid: Corpus | None = None,
    seed: int | None = None,
    seeds: int = 1,
    config: PathLike | None = None,
    settings: Overrides | None = None,
    deadline: str | None = None,
    pause_after: str | None = None,
    control: Control | None = None,
    observers: Observer | Iterable[Observer] = (),
    quiet: bool = False,
) -> "Run":
    """Fine-tune a model on a task. Without a `budget`, for the task's usual epochs.

    With several `seeds`, or the task `glue`, the summary has medians under `tasks`.
    """
    began = time.time()
    require_seed_count(seeds)
    if re.fullmatch(r"0+[a-z]*", str(budget)):  # such as 0epochs
        raise InputError(
            "To score without training, use: shoestring evaluate MODEL PATH --task NAME."
        )
    flags = {"budget": budget, "seed": seed, "from_model": to_model_name(model), "task.name": task}
    request = to_request(data, valid, config, settings, **flags)
    names = request.settings.corpus
    if not (names and data_exists(names[0])):
        raise InputError(
            f"Cannot find --data {data}. Name a file or a folder or, for GLUE, hf:nyu-mll/glue."
        )
    command = _build_command(began, out, deadline, pause_after, control, observers, quiet)
    from shoestring.runs.suite import finetune_run

    return finetune_run(request, command, seeds)


@float32_by_default()
def plan(
    corpus: Corpus = (),
    budget: str | None = None,
    *,
    recipe: str | None = None,
    valid: Corpus | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    settings: Overrides | None = None,
    from_model: PathLike | None = None,
    prices: PathLike | None = None,
    hardware: str | None = None,
    corpus_tokens: str | float | None = None,
) -> "Plan":
    """Return what `train` would do with the same arguments. Its `origins` say why.

    `corpus_tokens`, such as "100B", may stand for the corpus. With `hardware`, such as "8xh100",
    it is an estimate for those cards.
    """
    flags = _collect_pretraining_flags(budget, recipe, seed, from_model, prices)
    request = to_request(corpus, valid, config, settings, **flags)
    if hardware is not None:
        return _plan_for_cards(request, hardware, corpus_tokens)
    tokens = _parse_token_count(corpus_tokens)
    if tokens is None:
        request.require_corpus_and_budget()
    request.settings.required_budget()
    from shoestring.distributed.device import Hardware
    from shoestring.planning.estimate import estimate_here
    from shoestring.planning.pretrain import plan_pretraining

    here = Hardware.choose(request.settings)
    if tokens is None:
        return plan_pretraining(request, here, must_fit=False).forecast
    return estimate_here(request, here, tokens)


@float32_by_default()
def prepare(
    corpus: Corpus,
    out: PathLike,
    *,
    budget: str | None = None,
    recipe: str | None = None,
    valid: Corpus | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    settings: Overrides | None = None,
    show: int = 0,
) -> dict[str, Any]:
    """Clean and tokenize a corpus into `out`: as much as `budget` can read, or else all of it.

    With `show`, the report has that many `examples`: the first training rows, decoded.
    """
    if not 0 <= show <= _MOST_ROWS_SHOWN:
        raise InputError(f"--show must be from 0 to {_MOST_ROWS_SHOWN:,}.")
    request = to_request(corpus, valid, config, settings, budget=budget, recipe=recipe, seed=seed)
    if request.settings.budget is None:
        request = request.override({"budget": "1epochs"}, "command")
    from shoestring.runs.prepare import prepare_corpus

    return prepare_corpus(request, to_path(out), show)


def recipes(name: str | None = None) -> Flat:
    """Return each recipe with a line about it or, given a name, every setting of that recipe."""
    if name is None:
        return summarize_recipes()
    return DEFAULTS | dict.fromkeys(SIZED, AUTO) | {"recipe": name} | read_recipe(name)


def _plan_for_cards(request: Request, hardware: str, corpus_tokens: str | float | None) -> "Plan":
    count, card = parse_hardware(str(hardware))
    tokens = _parse_token_count(corpus_tokens)
    request.settings.required_budget()
    if request.settings.prices:
        raise InputError("--prices are those of another machine than --hardware. Leave one out.")
    from shoestring.planning.estimate import estimate_for_cards

    return estimate_for_cards(request, count, card, tokens)


def _parse_token_count(written: str | float | None) -> float | None:
    """Read --corpus-tokens, such as `500M` or `1,000,000 tokens`."""
    if written is None:
        return None
    number = re.sub(r"(?i)tokens?$", "", str(written).replace(",", ""))
    try:
        return parse_budget(f"{number}tokens").size
    except InputError:
        raise InputError(
            f"--corpus-tokens {written} is not a count from 1 to 1e18. Write it like 500M or 100B."
        ) from None


def _collect_pretraining_flags(
    budget: str | None,
    recipe: str | None,
    seed: int | None,
    from_model: PathLike | None,
    prices: PathLike | None,
) -> Flat:
    paths = {"from_model": to_model_name(from_model), "prices": to_prices(prices)}
    return {"budget": budget, "recipe": recipe, "seed": seed, **paths}


def _build_command(
    began: float,
    out: PathLike | None,
    deadline: str | None,
    pause_after: str | None,
    control: Control | None,
    observers: Observer | Iterable[Observer],
    quiet: bool,
) -> "Command":
    limit = to_amount("--deadline", deadline)
    pause = to_amount("--pause-after", pause_after)
    if limit and limit.unit != "seconds":
        raise InputError(f"--deadline {deadline} is not a time. Write it like 90s or 4h.")
    from shoestring.runs.train import Command

    if callable(observers):
        observers = [observers]
    folder = to_optional_path(out)
    return Command(began, folder, control or Control(), list(observers), quiet, limit, pause)
