"""Generating text: continuing a prompt, filling its masks or answering it."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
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
from shoestring.store.load_model import open_language_model
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, decoder_start, end_ids
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import repair_typed

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 80
USUAL_TOP_K = 50  # as in transformers
_ONLY_IN_TRANSFORMERS = (
    *("repetition_penalty", "no_repeat_ngram_size", "min_length", "min_new_tokens", "num_beams"),
    *("min_p", "typical_p", "bad_words_ids"),
)
_MASK = re.compile(r"\[MASK\]|<mask>")


def generate_text(
    model: Model, tokenizer: Tokenizer, prompt: str, max_tokens: int, sampling: SamplingConfig
) -> str:
    """A decoder continues the prompt, an encoder fills its masks, an encoder-decoder answers."""
    prompt = repair_typed(prompt)
    if not model.config.family_spec.generates:
        return _filled(model, tokenizer, prompt, sampling)
    vocab, config = Vocabulary.of(tokenizer), model.config
    before, after = around_text(vocab, config)
    if config.causal:
        if (config.head.task or {}).get("name") in ("seq2seq", "sni"):  # as fine-tuning ended it
            prompt = prompt.rstrip() + "\n"
        ids = [*before, *tokenizer.encode(prompt)]
        written = write(model, tokenizer, ids or [vocab.end], max_tokens, sampling)
        return prompt + decoded_after(tokenizer, ids, written)
    if len(vocab.sentinels):
        prompt = _numbered_gaps(prompt)
    elif vocab.has_mask:
        prompt = _MASK.sub(str(tokenizer.backend.id_to_token(vocab.mask)), prompt)
    row = [*before, *with_typed_gaps(tokenizer).encode(prompt).ids, *after]
    if config.origin.stock:
        _require_room(row, config)
    answer = write(model, tokenizer, row, max_tokens, sampling)
    return tokenizer.backend.decode(answer, skip_special_tokens="<extra_id_" not in prompt)


def write(
    model: Model,
    tokenizer: Tokenizer,
    prompt: list[int],
    max_tokens: int,
    sampling: SamplingConfig,
    on_token: Callable[[int], object] = lambda _: None,
) -> list[int]:
    """The ids that follow the prompt, up to an end id. `on_token` sees each as it is drawn."""
    vocab, draw = Vocabulary.of(tokenizer), sampling.sampler(suppressed_ids(model, tokenizer))
    ends, drawn = end_ids(vocab, model.config), list[int]()

    def choose(logits: torch.Tensor) -> torch.Tensor:
        if not drawn or drawn[-1] not in ends:  # an accelerator looks for the end only at times
            drawn.append(draw(logits[0]))
            on_token(drawn[-1])
        return torch.full([1], drawn[-1], device=logits.device)

    bounds = [decoder_start(vocab, model.config), *ends]
    return answers(model, [prompt], bounds, max_tokens, choose)[0]


def open_for_writing(name: str, request: Request, command: str) -> tuple[Model, Tokenizer]:
    with request.warning_of_unread(command):
        model, tokenizer = open_language_model(name, request.settings)
        return model.to(Hardware.choose(request.settings).device), tokenizer


def sampling_for(
    config: Architecture,
    usual: SamplingConfig,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
) -> SamplingConfig:
    """What the user left open follows the model's own generation settings, and then `usual`."""
    own = {key: value for key, value in config.origin.generation.items() if value is not None}
    if own.get("do_sample"):  # what it leaves out is as in transformers
        usual = replace(usual, temperature=own.get("temperature", 1.0), top_p=1.0)
    elif "do_sample" in own:
        usual = replace(usual, temperature=0.0)
    ignored = ("num_beams",) if config.origin.stock else _ONLY_IN_TRANSFORMERS
    if keys := ", ".join(key for key in ignored if own.get(key, 1) not in (0, 1)):
        remedy = (
            "" if config.origin.stock else " --set model.implementation=transformers applies most."
        )
        log.warning(f"These generation settings of the model are not applied: {keys}.{remedy}")
    from_model = {key: own[key] for key in ("top_k", "top_p") if key in own}
    asked = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    from_user: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
    sampling = replace(usual, **from_model | from_user)
    if not sampling.temperature and from_user.keys() & {"top_k", "top_p"}:
        log.warning("--top-k and --top-p have no effect at temperature 0. Give a --temperature.")
    return sampling


def sample_text(model: Model, tokenizer: Tokenizer, prompt: str | None) -> str:
    """To show how a run is doing. It never fails, since a prompt is no reason to lose a run."""
    family = model.config.family_spec
    prompt = prompt or ("" if family.causal else family.prompt)
    if not family.generates and not _MASK.search(prompt):
        prompt += " [MASK]"
    sampling = SamplingConfig(family.temperature, USUAL_TOP_K, 1.0, 0)
    try:
        return generate_text(model, tokenizer, prompt, SAMPLE_TOKENS, sampling)
    except InputError as error:
        return f"Setting log.prompt: {error}"


def _filled(model: Model, tokenizer: Tokenizer, prompt: str, sampling: SamplingConfig) -> str:
    vocab = Vocabulary.of(tokenizer)
    typed = _MASK.sub(str(tokenizer.backend.id_to_token(vocab.mask)), prompt)
    row = [vocab.start, *with_typed_gaps(tokenizer).encode(typed).ids, vocab.separator]
    if vocab.mask not in row:
        raise InputError("An encoder fills gaps. Mark one in the prompt: 'It was a [MASK] day.'")
    _require_room(row, model.config)
    tokens = fillings(model, row, vocab.mask, sampling.sampler(suppressed_ids(model, tokenizer)))

    def fill(gap: re.Match[str]) -> str:
        piece = vocab.token_strings[next(tokens)]
        return piece if gap[0].startswith(" ") else piece.lstrip(" ")

    return re.sub(f" ?(?:{_MASK.pattern})", fill, prompt)


def _require_room(row: list[int], config: Architecture) -> None:
    if len(row) > config.length:
        raise InputError(
            f"The prompt has {len(row)} tokens, and the model takes {config.length}. Shorten it."
        )


def without_gaps(prompt: str, config: Architecture) -> str:
    """What the model reads of it as text."""
    return prompt if config.causal else re.sub(rf"{_MASK.pattern}|<extra_id_\d+>", "", prompt)


def _numbered_gaps(prompt: str) -> str:
    numbers = iter(range(len(prompt)))
    return _MASK.sub(lambda _: f"<extra_id_{next(numbers)}>", prompt)


def decoded_after(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> str:
    """Decoded alone, they could lose the space that they begin with."""
    return tokenizer.decode(before + ids).removeprefix(tokenizer.decode(before))
