"""A conversation as ids: control tokens come from the chat template, and never from a message."""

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
from shoestring.tokenizer.special_tokens import named_tokens
from shoestring.tokenizer.tokenizer import Tokenizer

_SECRET = uuid.uuid4().hex  # so that no message can hold a mark
_CONTROL_NEXT = re.compile(rf"\s*\[{_SECRET}\d+\]")
_DISGUISE = re.compile(rf"\({_SECRET}(\d+)\)", re.IGNORECASE)  # a template may change the case
_PRIVATE_USE = 0xE000  # the first of the characters that have no meaning
_SPARE_TOKENS = 256  # next to a cut, which may fall inside a word or a control token's alias
_CHARACTERS_PER_TOKEN = 8  # more than nearly any text has
_LONGEST_REASON = 200  # characters of a template's error
_REASONING = ("reasoning_content", "reasoning", "thinking")  # fields that the assistant writes


class Message(NamedTuple):
    """One turn of a conversation. Those of the assistant are taught."""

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
_GREETING = (Message("user", "Hi"), Message("assistant", "Hello"))


class Span(NamedTuple):
    """A stretch of the characters of a rendered conversation."""

    start: int
    stop: int


class EncodedChat(NamedTuple):
    """A conversation as the model reads it."""

    ids: list[int]
    taught: list[int]  # the places of the ids that carry loss
    lost: list[str]  # what the template leaves out or rewrites, such as "the tools"


class RejectedError(InputError):
    """The template does not take this conversation."""


class ChatFormat:
    """Applies a model's chat template, and finds the tokens that the assistant writes."""

    def __init__(self, tokenizer: Tokenizer, config: Architecture) -> None:
        from transformers import PreTrainedTokenizerFast

        self._end_id = tokenizer.end_id
        tokens = named_tokens(tokenizer, config)
        self._renderer = PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            chat_template=config.origin.chat_template,
            **{key: token for key, token in tokens.items() if re.fullmatch("..._token", key)},
        )

        added = tokenizer.backend.get_added_tokens_decoder()
        self._control_ids = {added[index].content: index for index in tokenizer.special_ids}
        self._control_strings = {index: string for string, index in self._control_ids.items()}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._any_control = re.compile("|".join(map(re.escape, longest_first)))

        # The encoder finds no control string in text, so the template's own get secret aliases.
        self._encoder = tokenizer.copy_of_encoder()
        self._ids_of_aliases: dict[int | None, int] = {}
        for index in tokenizer.special_ids:
            alias = _make_alias(index)
            sides = {"lstrip": added[index].lstrip, "rstrip": added[index].rstrip}
            self._encoder.add_tokens([tokenizers.AddedToken(alias, normalized=False, **sides)])
            self._ids_of_aliases[self._encoder.token_to_id(alias)] = index

    def encode_prompt(
        self, messages: Sequence[Turn], tools: Tools = None, room: int = sys.maxsize
    ) -> EncodedChat:
        """Encode a conversation up to where the assistant's next turn begins.

        The beginning may be left out, if more than `room` ids remain.
        """
        text = self._render(messages, tools, is_prompt=True)
        ids, _ = self._encode_enough(text, room, from_end=True)
        return EncodedChat(ids, [], self._list_lost(text, messages, tools, is_prompt=True))

    def encode_for_training(
        self, messages: Sequence[Turn], tools: Tools = None, room: int = sys.maxsize
    ) -> EncodedChat:
        """Encode a conversation that ends with a taught answer, and find the ids to learn.

        The template gets the messages as they are, so the ids are those that transformers gives.
        The end may be left out, if more than `room` ids remain.
        """
        text = self._render(messages, tools)
        spans = self._find_taught_spans(text, messages, tools)
        lost = self._list_lost(text, messages, tools, is_prompt=False)

        # The control token that ends a turn is taught. The last turn needs one, to learn to stop.
        if not _CONTROL_NEXT.match(text, spans[-1].stop):
            text = text[: spans[-1].stop] + _make_alias(self._end_id)
        spans = [_add_end_token(span, text) for span in spans]

        ids, ends = self._encode_enough(text[: spans[-1].stop], room)
        places: set[int] = set()
        for start, stop in spans:
            places.update(range(bisect_right(ends, start), bisect_right(ends, stop)))
        places.discard(0)  # nothing predicts the first token
        return EncodedChat(ids, sorted(places), lost)

    def encode_greeting(self) -> list[int]:
        """Return the ids of a short exchange, which end with the token that ends a turn."""
        return self.encode_for_training(_GREETING).ids

    def _find_taught_spans(self, text: str, messages: Sequence[Turn], tools: Tools) -> list[Span]:
        """Return the stretches of the rendered `text` that the taught answers fill, in order."""
        last = self._find_answer(text, messages, tools, len(messages) - 1)
        if last is None:
            raise RejectedError("it leaves out the last answer")
        earlier = []
        for number, message in enumerate(messages[:-1]):
            if message.is_taught and (span := self._find_answer(text, messages, tools, number)):
                earlier.append(span)

        # What is taught must stay the same when the other turns change, or it holds some of them.
        varied = self._render(_vary_context(messages, _find_unused_character(text)), tools)
        if not all(text[start:stop] in varied for start, stop in [*earlier, last]):
            raise RejectedError("it mixes an answer with the other turns")

        # Whatever the template writes between a prompt and the answer is the assistant's too.
        prompt = self._render(messages[:-1], tools, is_prompt=True)
        is_continued = text.startswith(prompt) and len(prompt) < last.start
        if is_continued and text[len(prompt) : last.stop] in varied:
            last = Span(len(prompt), last.stop)
        return sorted([*earlier, last])

    def _list_lost(
        self, text: str, messages: Sequence[Turn], tools: Tools, is_prompt: bool
    ) -> list[str]:
        """Name the parts of a conversation that its rendered `text` leaves out or rewrites."""
        roles = {message.role for message in messages if message.content.strip() not in text}
        lost = [f"a turn of the {role}" for role in sorted(roles)]

        without: dict[str, tuple[Sequence[Turn], Tools]] = {}
        if tools:
            without["the tools"] = (messages, None)
        for name in sorted({name for message in messages for name in message.fields}):
            others = [_drop_fields(message, [name]) for message in messages]
            without[f"the field '{name}'"] = (others, tools)
        for part, rest in without.items():
            with suppress(RejectedError):  # then the template needs that part
                if self._render(*rest, is_prompt=is_prompt) == text:
                    lost.append(part)
        return lost

    def _find_answer(
        self, text: str, messages: Sequence[Turn], tools: Tools, number: int
    ) -> Span | None:
        """Find the stretch of `text` that changes when that answer is replaced by another.

        This holds however a template trims, rewrites or moves an answer. If it leaves the answer
        out, return None.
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
        """Apply the template, and put an alias in the place of each control token that it wrote."""
        rows = [{**each.fields, "role": each.role, "content": each.content} for each in messages]
        try:
            text = self._renderer.apply_chat_template(
                self._disguise_controls(rows),
                tools=self._disguise_controls(tools),
                tokenize=False,
                add_generation_prompt=is_prompt,
            )
        except Exception as error:  # a template is a program
            reason = " ".join(str(error).split())[:_LONGEST_REASON]
            raise RejectedError(reason.rstrip(".")) from error
        text = self._any_control.sub(lambda own: _make_alias(self._control_ids[own[0]]), str(text))
        return _DISGUISE.sub(lambda disguise: self._control_strings[int(disguise[1])], text)

    def _disguise_controls(self, value: Any) -> Any:
        """Disguise each control string in a JSON value, to tell it from the template's own."""
        if isinstance(value, str):
            return self._any_control.sub(
                lambda typed: f"({_SECRET}{self._control_ids[typed[0]]})", value
            )
        if isinstance(value, list):
            return [self._disguise_controls(each) for each in value]
        if isinstance(value, dict):
            return {
                self._disguise_controls(key): self._disguise_controls(each)
                for key, each in value.items()
            }
        return value

    def _encode_enough(
        self, text: str, room: int, from_end: bool = False
    ) -> tuple[list[int], list[int]]:
        """Encode a text, or a part with more than `room` ids: a long one takes much memory."""
        size = _CHARACTERS_PER_TOKEN * (room + _SPARE_TOKENS)
        while size < len(text):
            ids, ends = self._encode(text[-size:] if from_end else text[:size])
            if len(ids) > room + _SPARE_TOKENS:
                return ids, ends
            size *= 2
        return self._encode(text)

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids, and the character at which each token ends."""
        encoding = self._encoder.encode(text, add_special_tokens=False)
        ids = [self._ids_of_aliases.get(index, index) for index in encoding.ids]
        return ids, [end for _, end in encoding.offsets]


def _make_alias(index: int) -> str:
    """Return the string that stands for a control token in a rendered conversation."""
    return f"[{_SECRET}{index}]"


def _find_unused_character(text: str) -> str:
    """Return a character that does not occur in the text."""
    return next(each for each in map(chr, count(_PRIVATE_USE)) if each not in text)


def _vary_context(messages: Sequence[Turn], character: str) -> list[Turn]:
    """Put a character around each turn that is not taught."""
    varied = list(messages)
    for number, message in enumerate(messages):
        if not message.is_taught:
            varied[number] = message._replace(content=character + message.content + character)
    return varied


def _add_end_token(span: Span, text: str) -> Span:
    """Extend a span over the control token that follows it, if one does."""
    if control := _CONTROL_NEXT.match(text, span.stop):
        return span._replace(stop=control.end())
    return span


def _drop_fields(message: Turn, names: Sequence[str]) -> DetailedMessage:
    """Return the message without those of its further fields."""
    kept = {name: value for name, value in message.fields.items() if name not in names}
    return DetailedMessage(message.role, message.content, kept, message.is_taught)


def trim_answer(text: str) -> str:
    """Remove the white space around a generated answer, except the indent of its first line.

    A lone space is no indent: it comes with the first word's token.
    """
    return re.sub(r"\A(\s*\n| (?=\S))", "", text).rstrip()
