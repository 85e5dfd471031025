"""Generating text: continuing a prompt, filling its masks or answering it."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.hub.folder import suppressed_ids
from shoestring.hub.tokenizer import with_typed_gaps
from shoestring.models.base import Model
from shoestring.models.generation import SamplingConfig, answers, fillings
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request
from shoestring.settings.sampling import USUAL_TOP_K, require_sampling
from shoestring.store.load_model import open_language_model
from shoestring.tasks.base import task_of, task_spec
from shoestring.tokenizer.characters import warn_of_unseen
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, decoder_start, end_ids
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import repair_typed

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 80
_LONGEST_ANSWER = 2**20  # an encoder-decoder sets aside room for all of it
_ONLY_IN_TRANSFORMERS = (
    "repetition_penalty",
    "no_repeat_ngram_size",
    "min_length",
    "min_new_tokens",
    "num_beams",
    "min_p",
    "typical_p",
    "bad_words_ids",
)
_MASK = re.compile(r"\[MASK\]|<mask>")


def generate_as_asked(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str,
    max_tokens: int,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int,
) -> str:
    """Check a user's prompt and sampling flags, and return what `generate_text` makes of them."""
    config = model.config
    require_sampling(max_tokens, temperature, top_k, top_p, seed)
    if config.decoder_layers and max_tokens > _LONGEST_ANSWER:
        raise InputError(f"--max-tokens must be at most {_LONGEST_ANSWER:,} for this model.")
    usual = SamplingConfig(config.family_spec.temperature, USUAL_TOP_K, 1.0, seed)
    sampling = sampling_for(config, usual, temperature, top_k, top_p)
    prompt = repair_typed(prompt)
    warn_of_unseen(config, [_without_gaps(prompt, config)], "the prompt")
    return generate_text(model, tokenizer, prompt, max_tokens, sampling)


def generate_text(
    model: Model, tokenizer: Tokenizer, prompt: str, max_tokens: int, sampling: SamplingConfig
) -> str:
    """Return the prompt as a decoder continues it or an encoder fills it in.

    An encoder-decoder returns only its answer.
    """
    prompt = repair_typed(prompt)
    if not model.config.family_spec.generates:
        return _fill_masks(model, tokenizer, prompt, sampling)
    if model.config.causal:
        return _continue_prompt(model, tokenizer, prompt, max_tokens, sampling)
    return _answer_prompt(model, tokenizer, prompt, max_tokens, sampling)


def _continue_prompt(
    model: Model, tokenizer: Tokenizer, prompt: str, max_tokens: int, sampling: SamplingConfig
) -> str:
    """Return the prompt, followed by what a decoder writes after it."""
    vocab = Vocabulary.of(tokenizer)
    if model.config.head.task and (ending := task_spec(task_of(model.config)).prompt_ending):
        prompt = prompt.rstrip() + ending  # as fine-tuning ended it
    before, _ = around_text(vocab, model.config)
    ids = [*before, *tokenizer.encode(prompt)]
    written = write(model, tokenizer, ids or [vocab.end], max_tokens, sampling)
    # Decoded alone, the new tokens could lose the space that they begin with.
    return prompt + tokenizer.decode(ids + written).removeprefix(tokenizer.decode(ids))


def _answer_prompt(
    model: Model, tokenizer: Tokenizer, prompt: str, max_tokens: int, sampling: SamplingConfig
) -> str:
    """Return what an encoder-decoder writes for the prompt, which may have masks."""
    vocab = Vocabulary.of(tokenizer)
    if len(vocab.sentinels):
        prompt = _replace_masks_with_sentinels(prompt)
    elif vocab.has_mask:
        prompt = _respell_masks(prompt, tokenizer, vocab)
    before, after = around_text(vocab, model.config)
    row = [*before, *with_typed_gaps(tokenizer).encode(prompt).ids, *after]
    if model.config.origin.stock:
        _require_room(row, model.config)
    answer = write(model, tokenizer, row, max_tokens, sampling)
    return tokenizer.backend.decode(answer, skip_special_tokens="<extra_id_" not in prompt)


def _fill_masks(model: Model, tokenizer: Tokenizer, prompt: str, sampling: SamplingConfig) -> str:
    """Return the prompt with a token of an encoder's choice in the place of each mask."""
    vocab = Vocabulary.of(tokenizer)
    ids = with_typed_gaps(tokenizer).encode(_respell_masks(prompt, tokenizer, vocab)).ids
    row = [vocab.start, *ids, vocab.separator]
    if vocab.mask not in row:
        raise InputError("An encoder fills gaps. Mark one in the prompt: 'It was a [MASK] day.'")
    _require_room(row, model.config)
    tokens = fillings(model, row, vocab.mask, sampling.sampler(suppressed_ids(model, tokenizer)))

    def fill(gap: re.Match[str]) -> str:
        piece = vocab.token_strings[next(tokens)]
        if gap[0].startswith(" "):
            return piece
        return piece.lstrip(" ")

    return re.sub(f" ?(?:{_MASK.pattern})", fill, prompt)


def write(
    model: Model,
    tokenizer: Tokenizer,
    prompt: list[int],
    max_tokens: int,
    sampling: SamplingConfig,
    on_token: Callable[[int], object] = lambda _: None,
) -> list[int]:
    """Sample the ids that follow the prompt, up to an end id. `on_token` sees each when drawn."""
    vocab = Vocabulary.of(tokenizer)
    ends = end_ids(vocab, model.config)
    draw = sampling.sampler(suppressed_ids(model, tokenizer))
    drawn: list[int] = []

    def choose(logits: torch.Tensor) -> torch.Tensor:
        if not drawn or drawn[-1] not in ends:  # an accelerator looks for the end only at times
            drawn.append(draw(logits[0]))
            on_token(drawn[-1])
        return torch.full([1], drawn[-1], device=logits.device)

    bounds = [decoder_start(vocab, model.config), *ends]
    return answers(model, [prompt], bounds, max_tokens, choose)[0]


def open_for_writing(name: str, request: Request) -> tuple[Model, Tokenizer]:
    """Open a model that predicts tokens, on the device that the request asks for."""
    model, tokenizer = open_language_model(name, request.settings)
    return model.to(Hardware.choose(request.settings).device), tokenizer


def sampling_for(
    config: Architecture,
    usual: SamplingConfig,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
) -> SamplingConfig:
    """Choose how to sample: as the user asks, or else as the model says, or else as `usual`."""
    own = {key: value for key, value in config.origin.generation.items() if value is not None}
    _warn_of_unapplied(own, is_stock=bool(config.origin.stock))
    sampling = usual
    if own.get("do_sample"):  # what it leaves out is as in transformers
        sampling = replace(usual, temperature=own.get("temperature", 1.0), top_p=1.0)
    elif "do_sample" in own:
        sampling = replace(usual, temperature=0.0)
    from_model = {key: own[key] for key in ("top_k", "top_p") if key in own}
    asked = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    from_user: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
    sampling = replace(sampling, **(from_model | from_user))
    if not sampling.temperature and (top_k is not None or top_p is not None):
        log.warning("--top-k and --top-p have no effect at temperature 0. Give a --temperature.")
    return sampling


def _warn_of_unapplied(generation: dict[str, Any], is_stock: bool) -> None:
    """Warn of those of a model's generation settings that are switched on but not applied."""
    ignored: tuple[str, ...] = _ONLY_IN_TRANSFORMERS
    remedy = " --set model.implementation=transformers applies most."
    if is_stock:
        ignored = ("num_beams",)
        remedy = ""
    if keys := ", ".join(key for key in ignored if generation.get(key, 1) not in (0, 1)):
        log.warning(f"These generation settings of the model are not applied: {keys}.{remedy}")


def sample_text(model: Model, tokenizer: Tokenizer, prompt: str | None) -> str:
    """Write a sample that shows how a run is doing, or else return why the prompt is refused.

    A bad prompt is no reason to lose a run.
    """
    family = model.config.family_spec
    prompt = prompt or ""
    if not prompt and not family.causal:
        prompt = family.prompt
    if not family.generates and not _MASK.search(prompt):
        prompt += " [MASK]"
    sampling = SamplingConfig(family.temperature, USUAL_TOP_K, top_p=1.0, seed=0)
    try:
        return generate_text(model, tokenizer, prompt, SAMPLE_TOKENS, sampling)
    except InputError as error:
        return f"Setting log.prompt: {error}"


def _without_gaps(prompt: str, config: Architecture) -> str:
    """Return what the model reads of a prompt as text, which is less its masks and sentinels."""
    if config.causal:
        return prompt
    return re.sub(rf"{_MASK.pattern}|<extra_id_\d+>", "", prompt)


def _require_room(row: list[int], config: Architecture) -> None:
    """Refuse a prompt that is longer than the model's context."""
    if len(row) > config.length:
        raise InputError(
            f"The prompt has {len(row)} tokens, and the model takes {config.length}. Shorten it."
        )


def _respell_masks(prompt: str, tokenizer: Tokenizer, vocab: Vocabulary) -> str:
    """Write each [MASK] or <mask> as the tokenizer spells its mask token."""
    return _MASK.sub(str(tokenizer.backend.id_to_token(vocab.mask)), prompt)


def _replace_masks_with_sentinels(prompt: str) -> str:
    """Write the masks as <extra_id_0>, <extra_id_1> and so on."""
    numbers = count()
    return _MASK.sub(lambda _: f"<extra_id_{next(numbers)}>", prompt)
