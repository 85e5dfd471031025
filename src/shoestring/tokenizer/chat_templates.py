"""Giving a model a chat template: ChatML, or one that the user wrote."""

import json
import logging

import tokenizers

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.settings.origin import Conventions
from shoestring.tokenizer.chat import ChatFormat, RejectedError
from shoestring.tokenizer.special_tokens import Vocabulary, end_ids
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_TURN_START = "<|im_start|>"
_TURN_END = "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + END + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def rename_tokens_for_chatml(tokenizer: Tokenizer) -> Tokenizer:
    """Return one of our own tokenizers with two of its special tokens renamed to ChatML's.

    The end of a text becomes the end of a turn, and the idle separator its start. So the model
    needs no new weights, and already knows how to stop.
    """
    if tokenizer.backend.token_to_id(_TURN_END) is not None:
        return tokenizer
    stored = tokenizer.backend.to_str()
    for old, new in ((tokenizer.end_token, _TURN_END), ("[SEP]", _TURN_START)):
        stored = stored.replace(json.dumps(old, ensure_ascii=False), json.dumps(new))
    return Tokenizer(tokenizers.Tokenizer.from_str(stored), _TURN_END)


def write_chatml(tokenizer: Tokenizer) -> str:
    """Return the ChatML template. Without ChatML's tokens, a turn ends as a text does."""
    end = tokenizer.end_token
    if tokenizer.backend.token_to_id(_TURN_END) in tokenizer.special_ids:
        end = _TURN_END
    return _CHATML.replace("END", repr(end))


def add_start_token(config: Architecture, tokenizer: Tokenizer) -> Architecture:
    """Make the template begin with the token that the model expects before any text, if any."""
    start = config.origin.start_id
    if start is None:
        return config
    ids = ChatFormat(tokenizer, config).encode_greeting()
    if start in ids[:2]:  # a template's file may begin with a blank line
        return config
    token = tokenizer.backend.id_to_token(start)
    log.info(f"The chat template now begins with {token}, as all of the model's texts do.")
    opening = "{{ " + repr(token) + " }}"
    return set_template(config, tokenizer, f"{opening}{config.origin.chat_template}")


def set_template(config: Architecture, tokenizer: Tokenizer, template: str) -> Architecture:
    """Give a model the template, and let the token that ends a turn end its generation."""
    conventions = (config.origin.conventions or {}) | Conventions(chat_template=template)
    config = config.replace_origin(conventions=conventions)
    try:
        end_of_turn = ChatFormat(tokenizer, config).encode_greeting()[-1]
    except RejectedError as error:
        raise InputError(
            f"The chat template fails on a question and its answer: {error}. To train with "
            "another, set task.chat_template."
        ) from error
    ends = end_ids(Vocabulary.of(tokenizer), config)
    if end_of_turn in ends:
        return config
    generation = config.origin.generation | {"eos_token_id": [*ends, end_of_turn]}
    return config.replace_origin(conventions=conventions | Conventions(generation=generation))
