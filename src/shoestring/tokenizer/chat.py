"""A conversation as ids: control tokens come from the chat template, and never from a message."""

import json
import logging
import re
import sys
import uuid
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from os.path import commonprefix
from typing import Any, NamedTuple

import tokenizers

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.settings.origin import Conventions
from shoestring.tokenizer.special_tokens import Vocabulary, end_ids, named_tokens
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_START, _END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + END + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_SECRET = uuid.uuid4().hex  # so that no message can hold a mark
_CONTROL_NEXT = re.compile(rf"\s*\[{_SECRET}\d+\]")
_PRIVATE_USE = 0xE000  # the first of the characters that have no meaning
_SPARE_TOKENS = 256  # next to a cut, which may fall inside a word or a control token's alias
_REASONING = ("reasoning_content", "reasoning", "thinking")  # fields that the assistant writes


class Message(NamedTuple):
    role: str
    content: str

    @property
    def fields(self) -> Mapping[str, Any]:
        return {}

    @property
    def is_taught(self) -> bool:
        return self.role == "assistant"


class DetailedMessage(NamedTuple):
    """A message with further fields for the template, or an answer that is only context."""

    role: str
    content: str
    fields: Mapping[str, Any]
    is_taught: bool


Turn = Message | DetailedMessage
Tools = list[Any] | None  # the functions that a conversation offers, as JSON Schema
GREETING = (Message("user", "Hi"), Message("assistant", "Hello"))


class Span(NamedTuple):
    """A stretch of the characters of a rendered conversation."""

    start: int
    stop: int


class RejectedError(InputError):
    """The template does not take this conversation."""


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, config: Architecture) -> None:
        from transformers import PreTrainedTokenizerFast

        self._end = tokenizer.end_id
        tokens = named_tokens(tokenizer, config)
        self._renderer = PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            chat_template=config.origin.chat_template,
            **{key: token for key, token in tokens.items() if re.fullmatch("..._token", key)},
        )
        # The encoder finds no control string in text, so the template's own get secret aliases.
        self._encoder, added = (
            tokenizer.copy_of_encoder(),
            tokenizer.backend.get_added_tokens_decoder(),
        )
        self._controls = {added[index].content: index for index in tokenizer.special_ids}
        self._typed = {index: string for string, index in self._controls.items()}
        self._ids: dict[int | None, int] = {}
        for index in tokenizer.special_ids:
            sides = {"lstrip": added[index].lstrip, "rstrip": added[index].rstrip}
            self._encoder.add_tokens(
                [tokenizers.AddedToken(_alias(index), normalized=False, **sides)]
            )
            self._ids[self._encoder.token_to_id(_alias(index))] = index
        self._control = re.compile("|".join(map(re.escape, sorted(self._controls, key=len)[::-1])))

    def prompt(
        self, messages: Sequence[Turn], tools: Tools = None, room: int = sys.maxsize
    ) -> list[int]:
        """Return the ids up to where the assistant's next turn begins.

        The beginning may be left out, if more than `room` ids remain.
        """
        text = self._render(messages, tools, is_prompt=True)
        return self._encode_enough(text, room, from_end=True)[0]

    def taught(
        self, messages: Sequence[Turn], tools: Tools = None, room: int = sys.maxsize
    ) -> tuple[list[int], list[int]]:
        """Return the ids, and the places of those to learn. A taught answer must come last.

        The template gets the messages as they are, so the ids are those that transformers gives.
        The end may be left out, if more than `room` ids remain.
        """
        text = self._render(messages, tools)
        last = self._find_answer(text, messages, tools, len(messages) - 1)
        if last is None:
            raise RejectedError("it leaves out the last answer")
        earlier = (number for number, each in enumerate(messages[:-1]) if each.is_taught)
        spans = [*filter(None, (self._find_answer(text, messages, tools, n) for n in earlier))]

        # What is taught must stay the same when the other turns change, or it holds some of them.
        varied = self._render(_vary_context(messages, _find_unused_character(text)), tools)
        if not all(text[start:stop] in varied for start, stop in [*spans, last]):
            raise RejectedError("it mixes an answer with the other turns")

        # Whatever the template writes between a prompt and the answer is the assistant's too.
        prompt = self._render(messages[:-1], tools, is_prompt=True)
        is_continued = text.startswith(prompt) and len(prompt) < last.start
        if is_continued and text[len(prompt) : last.stop] in varied:
            last = Span(len(prompt), last.stop)
        spans = sorted([*spans, last])

        # So is the control token that ends a turn. The last turn needs one, to learn to stop.
        if not _CONTROL_NEXT.match(text, spans[-1].stop):
            text = text[: spans[-1].stop] + _alias(self._end)
        spans = [_add_end_token(span, text) for span in spans]

        ids, ends = self._encode_enough(text[: spans[-1].stop], room)
        places: set[int] = set()
        for start, stop in spans:
            places.update(range(bisect_right(ends, start), bisect_right(ends, stop)))
        return ids, sorted(places - {0})  # nothing predicts the first token

    def find_lost(self, messages: Sequence[Turn], tools: Tools = None) -> list[str]:
        """Name the parts of a conversation that the template leaves out or rewrites."""
        text = self._render(messages, tools, is_prompt=messages[-1].role == "user")
        roles = {each.role for each in messages if each.content.strip() not in text}
        lost = [f"a turn of the {role}" for role in sorted(roles)]

        without: dict[str, tuple[Sequence[Turn], Tools]] = {}
        if tools:
            without["the tools"] = (messages, None)
        for name in sorted({name for message in messages for name in message.fields}):
            without[f"the field '{name}'"] = ([_drop_fields(m, [name]) for m in messages], tools)
        for part, rest in without.items():
            with suppress(RejectedError):  # then the template needs that part
                if self._render(*rest, is_prompt=messages[-1].role == "user") == text:
                    lost.append(part)
        return lost

    def end_of_turn(self) -> int:
        return self.taught(GREETING)[0][-1]

    def _find_answer(
        self, text: str, messages: Sequence[Turn], tools: Tools, number: int
    ) -> Span | None:
        """Find the stretch of `text` that changes when that answer is replaced by another.

        This holds however a template trims, rewrites or moves an answer. None if it leaves it out.
        """
        stand_in = _find_unused_character(text)
        changed = list(messages)
        changed[number] = _drop_fields(messages[number], _REASONING)._replace(content=stand_in)
        other = self._render(changed, tools)
        if other == text:
            return None
        start = len(commonprefix([text, other]))  # noqa: RUF071
        after = len(commonprefix([text[start:][::-1], other[start:][::-1]]))  # noqa: RUF071
        if other.count(stand_in) > 1:
            raise RejectedError("it writes an answer more than once")
        return Span(start, len(text) - after)

    def _render(self, messages: Sequence[Turn], tools: Tools, is_prompt: bool = False) -> str:
        rows = [{**each.fields, "role": each.role, "content": each.content} for each in messages]
        try:
            text = self._renderer.apply_chat_template(
                self._hide_controls(rows),
                tools=self._hide_controls(tools),
                tokenize=False,
                add_generation_prompt=is_prompt,
            )
        except Exception as error:  # a template is a program
            raise RejectedError(" ".join(str(error).split())[:200].rstrip(".")) from error
        text = self._control.sub(lambda own: _alias(self._controls[own[0]]), str(text))
        return re.sub(rf"(?i)\({_SECRET}(\d+)\)", lambda mark: self._typed[int(mark[1])], text)

    def _hide_controls(self, value: Any) -> Any:
        """Disguise each control string in a JSON value, to tell it from the template's own."""
        if isinstance(value, str):
            return self._control.sub(lambda typed: f"({_SECRET}{self._controls[typed[0]]})", value)
        if isinstance(value, list):
            return [self._hide_controls(each) for each in value]
        if isinstance(value, dict):
            return {self._hide_controls(key): self._hide_controls(value[key]) for key in value}
        return value

    def _encode_enough(
        self, text: str, room: int, from_end: bool = False
    ) -> tuple[list[int], list[int]]:
        """Encode a text, or a part with more than `room` ids: a long one takes much memory."""
        size = 8 * (room + _SPARE_TOKENS)
        while size < len(text):
            ids, ends = self._encode(text[-size:] if from_end else text[:size])
            if len(ids) > room + _SPARE_TOKENS:
                return ids, ends
            size *= 2
        return self._encode(text)

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids, and the character at which each token ends."""
        encoding = self._encoder.encode(text, add_special_tokens=False)
        return [self._ids.get(i, i) for i in encoding.ids], [end for _, end in encoding.offsets]


def _alias(index: int) -> str:
    return f"[{_SECRET}{index}]"


def _find_unused_character(text: str) -> str:
    return next(each for each in map(chr, count(_PRIVATE_USE)) if each not in text)


def _vary_context(messages: Sequence[Turn], character: str) -> list[Turn]:
    """Put a character around each turn that is not taught."""
    varied = list(messages)
    for number, message in enumerate(messages):
        if not message.is_taught:
            varied[number] = message._replace(content=character + message.content + character)
    return varied


def _add_end_token(span: Span, text: str) -> Span:
    if control := _CONTROL_NEXT.match(text, span.stop):
        return span._replace(stop=control.end())
    return span


def _drop_fields(message: Turn, names: Sequence[str]) -> DetailedMessage:
    kept = {name: value for name, value in message.fields.items() if name not in names}
    return DetailedMessage(message.role, message.content, kept, message.is_taught)


def trim_answer(text: str) -> str:
    """Remove the white space around a generated answer, except the indent of its first line.

    A lone space is no indent: it comes with the first word's token.
    """
    return re.sub(r"\A(\s*\n| (?=\S))", "", text).rstrip()


def with_chatml_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """For our own. The end of a text becomes the end of a turn, and the idle separator its start.

    So the model needs no new weights, and already knows how to stop.
    """
    if tokenizer.backend.token_to_id(_END) is not None:
        return tokenizer
    stored = tokenizer.backend.to_str()
    for old, new in ((tokenizer.end_token, _END), ("[SEP]", _START)):
        stored = stored.replace(json.dumps(old, ensure_ascii=False), json.dumps(new))
    return Tokenizer(tokenizers.Tokenizer.from_str(stored), _END)


def chatml(tokenizer: Tokenizer) -> str:
    """In a vocabulary without ChatML's tokens, turns end with the end-of-text token."""
    has_end = tokenizer.backend.token_to_id(_END) in tokenizer.special_ids
    return _CHATML.replace("END", repr(_END if has_end else tokenizer.end_token))


def add_start_token(config: Architecture, tokenizer: Tokenizer) -> Architecture:
    """Make the template begin with the token that the model expects before any text, if any."""
    start = config.origin.start_id
    if start is None:
        return config
    ids, _ = ChatFormat(tokenizer, config).taught(GREETING)
    if start in ids[:2]:  # a template's file may begin with a blank line
        return config
    token = tokenizer.backend.id_to_token(start)
    log.info(f"The chat template now begins with {token}, as all of the model's texts do.")
    return with_template(config, tokenizer, f"{{{{ {token!r} }}}}{config.origin.chat_template}")


def with_template(config: Architecture, tokenizer: Tokenizer, template: str) -> Architecture:
    """Give a model the template, and let the token that ends a turn end its generation."""
    conventions = (config.origin.conventions or {}) | Conventions(chat_template=template)
    config = config.replace_origin(conventions=conventions)
    try:
        end = ChatFormat(tokenizer, config).end_of_turn()
    except RejectedError as error:
        raise InputError(
            f"The chat template fails on a question and its answer: {error}. To train with "
            "another, set task.chat_template."
        ) from error
    if end in (ends := end_ids(Vocabulary.of(tokenizer), config)):
        return config
    generation = config.origin.generation | {"eos_token_id": [*ends, end]}
    return config.replace_origin(conventions=conventions | Conventions(generation=generation))
