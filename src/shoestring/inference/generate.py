"""Generating text: continuing a prompt, filling its masks or answering it."""

import re
from itertools import islice, takewhile

import torch

from shoestring.errors import InputError
from shoestring.hub.folder import suppressed_ids
from shoestring.hub.tokenizer import with_typed_gaps
from shoestring.models.generation import SamplingConfig, answers, continuation, fillings
from shoestring.models.transformer import Transformer
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer

SAMPLE_TOKENS = 80
_MASK = re.compile(r"\[MASK\]|<mask>")


def generate_text(
    model: Transformer, tokenizer: Tokenizer, prompt: str, max_tokens: int, sampling: SamplingConfig
) -> str:
    """A decoder continues the prompt, an encoder fills its masks, an encoder-decoder answers."""
    prompt = prompt.encode(errors="replace").decode()
    if not model.config.family_spec.generates:
        return _filled(model, tokenizer, prompt, sampling)
    banned, start = suppressed_ids(model, tokenizer), model.config.start_id
    if model.config.causal:
        ids = [*([] if start is None else [start]), *tokenizer.encode(prompt)]
        tokens = continuation(model, ids or [tokenizer.end_id], sampling, banned)
        ended = takewhile(tokenizer.end_id.__ne__, islice(tokens, max_tokens))
        return prompt + _after(tokenizer, ids, [*ended])
    vocab = Vocabulary.of(tokenizer)
    typed = with_typed_gaps(tokenizer).encode(_numbered_gaps(prompt)).ids
    draw = sampling.sampler(banned)

    def choose(logits: torch.Tensor) -> torch.Tensor:
        return torch.full([1], draw(logits[0]), device=logits.device)

    [answer] = answers(model, [[*typed, vocab.end]], (vocab.pad, vocab.end), max_tokens, choose)
    return tokenizer.backend.decode(
        answer, skip_special_tokens="<extra_id_" not in _numbered_gaps(prompt)
    )


def sample_text(model: Transformer, tokenizer: Tokenizer, prompt: str | None) -> str:
    """To show how a run is doing. It never fails, since a prompt is no reason to lose a run."""
    family = model.config.family_spec
    prompt = prompt or ("" if family.causal else family.prompt)
    if not family.generates and not _MASK.search(prompt):
        prompt += " [MASK]"
    try:
        return generate_text(
            model, tokenizer, prompt, SAMPLE_TOKENS, SamplingConfig(family.temperature, 50, 1.0, 0)
        )
    except InputError as error:
        return f"Setting log.prompt: {error}"


def _filled(model: Transformer, tokenizer: Tokenizer, prompt: str, sampling: SamplingConfig) -> str:
    vocab = Vocabulary.of(tokenizer)
    typed = _MASK.sub(str(tokenizer.backend.id_to_token(vocab.mask)), prompt)
    row = [vocab.start, *with_typed_gaps(tokenizer).encode(typed).ids, vocab.separator]
    if vocab.mask not in row:
        raise InputError("An encoder fills gaps. Mark one in the prompt: 'It was a [MASK] day.'")
    if len(row) > model.config.length:
        raise InputError(
            f"The prompt has {len(row)} tokens, and the model takes {model.config.length}. "
            "Shorten it."
        )
    tokens = fillings(model, row, vocab.mask, sampling.sampler(suppressed_ids(model, tokenizer)))

    def fill(gap: re.Match[str]) -> str:
        piece = vocab.token_strings[next(tokens)]
        return piece if gap[0].startswith(" ") else piece.lstrip(" ")

    return re.sub(f" ?(?:{_MASK.pattern})", fill, prompt)


def _numbered_gaps(prompt: str) -> str:
    numbers = iter(range(len(prompt)))
    return _MASK.sub(lambda _: f"<extra_id_{next(numbers)}>", prompt)


def _after(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> str:
    """Decoded alone, they could lose the space that they begin with."""
    return tokenizer.decode(before + ids).removeprefix(tokenizer.decode(before))
