"""Planning the route of a published encoder: a linear probe first, and then tuning if it pays."""

import logging
from pathlib import Path
from statistics import fmean

from shoestring.errors import InputError
from shoestring.hub.contents import SENTENCE_FILES
from shoestring.hub.sentence import Pipeline, read_pipeline
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.origin import Conventions
from shoestring.settings.schema import Settings
from shoestring.store.find_model import find_model
from shoestring.tables.examples import TaskData
from shoestring.tasks.base import task_spec
from shoestring.tokenizer.special_tokens import template
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import clamp

log = logging.getLogger(__name__)

_PROMPT_NAMES = ("classification", "query")  # for a model that has no default prompt
_WATCHED_TOKENS = 60_000  # in the held-out rows that show whether tuning gains
_WATCHED_ROWS = (64, 1000)


def labels_single_texts(config: Architecture, data: TaskData, settings: Settings) -> bool:
    """Tell whether a published encoder is to give each text, and not each pair, its labels."""
    is_published_encoder = config.origin.is_published and not config.family_spec.generates
    can_probe = task_spec(settings.task.name).module.can_probe
    return is_published_encoder and can_probe and data.fields.pair is None


def suggest_watching(lengths: list[int]) -> Flat:
    """Return when to compare the tuned model with the probe, and on how many rows."""
    least, most = _WATCHED_ROWS
    rows = clamp(least, _WATCHED_TOKENS / fmean(lengths), most)
    return {"eval.every": "50%", "eval.interim_examples": int(rows)}


def read_as_published(config: Architecture, tokenizer: Tokenizer, name: str) -> Architecture:
    """Return a classifier's architecture with the pooling and prompt of the model's own vectors."""
    pipeline = _find_pipeline(name)
    if prompt := _choose_prompt(pipeline):
        log.info(f"Each text follows the model's prompt {prompt!r}, which the export adds too.")
        config = _frame_with_prompt(config, tokenizer.encode(prompt.rstrip()))
    reads_first = pipeline.poolings == ("cls",)
    if config.origin.stock or config.shared_blocks:  # its export can only pool as its class does
        return config
    if DESIGNS[config.design].transform_classifier:
        return config.replace_head(pooling="first" if reads_first else "mean")
    return config.replace_head(pooling="first" if reads_first else "normed_mean", pooler=False)


def _find_pipeline(name: str) -> Pipeline:
    """Return the model's sentence-transformers steps, or the usual ones if we cannot read them."""
    place = find_model(name, quiet=True, extras=SENTENCE_FILES)
    if not isinstance(place, Path):
        return Pipeline()
    try:
        return read_pipeline(place, name)
    except InputError:  # loading the model has warned that they are left out
        return Pipeline()


def _choose_prompt(pipeline: Pipeline) -> str:
    by_name = {name.lower(): prompt for name, prompt in pipeline.prompts.items()}
    named = (by_name[name] for name in _PROMPT_NAMES if name in by_name)
    return pipeline.prompt or next(named, "")


def _frame_with_prompt(config: Architecture, prompt: list[int]) -> Architecture:
    """Put the prompt among the tokens that go before a single text."""
    single = list(template(config, is_pair=False))
    place = single.index("$A")
    single[place:place] = map(str, prompt)
    framing = Conventions(framing=[single, template(config, is_pair=True)])
    return config.replace_origin(conventions=(config.origin.conventions or {}) | framing)
