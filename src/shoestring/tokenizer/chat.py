"""A conversation as ids: control tokens come from the chat template, and never from a message."""

import json
import re
import uuid
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import tokenizers

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture, Conventions
from shoestring.tokenizer.special_tokens import Vocabulary, end_ids, named_tokens
from shoestring.tokenizer.tokenizer import Tokenizer

_START, _END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + END + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_SECRET = uuid.uuid4().hex  # so that no message can hold a mark
_OPEN, _CLOSE = f"<{_SECRET}>", f"</{_SECRET}>"


class Message(NamedTuple):
    role: str
    content: str


class RejectedError(InputError):
    """The template does not take this conversation."""


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, config: Architecture) -> None:
        from transformers import PreTrainedTokenizerFast

        self._end = tokenizer.end_id
        tokens = named_tokens(tokenizer, config)
        self._renderer = PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            chat_template=config.chat_template,
            **{key: token for key, token in tokens.items() if re.fullmatch("..._token", key)},
        )
        # The encoder finds no control string in text, so the template's own get secret aliases.
        self._encoder, added = (
            tokenizer.copy_of_encoder(),
            tokenizer.backend.get_added_tokens_decoder(),
        )
        self._controls = {added[index].content: index for index in tokenizer.special_ids}
        self._ids: dict[int | None, int] = {}
        for index in tokenizer.special_ids:
            sides = {"lstrip": added[index].lstrip, "rstrip": added[index].rstrip}
            self._encoder.add_tokens(
                [tokenizers.AddedToken(_alias(index), normalized=False, **sides)]
            )
            self._ids[self._encoder.token_to_id(_alias(index))] = index
        self._control = re.compile("|".join(map(re.escape, sorted(self._controls, key=len)[::-1])))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant's next turn begins."""
        return self._encode(self._render(messages, is_prompt=True))[0]

    def taught(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """The ids, and the places of those that the assistant writes. Its turn must come last."""
        marked = [
            Message(role, f"{_OPEN}{content}{_CLOSE}" if role == "assistant" else content)
            for role, content in messages
        ]
        rendered = self._render(marked, is_prompt=False)
        if _CLOSE not in rendered:
            raise RejectedError("it leaves out the assistant's turns")
        # Whatever the template writes between a prompt and the answer is the assistant's too.
        if rendered.startswith(prompt := self._render(marked[:-1], is_prompt=True)):
            rendered = prompt + _OPEN + rendered[len(prompt) :].replace(_OPEN, "")
        # So is the control token that ends a turn. The last turn needs one, to learn to stop.
        rendered = re.sub(rf"{_CLOSE}(\s*\[{_SECRET}\d+\])", rf"\1{_CLOSE}", rendered)
        rendered = rendered[: rendered.rindex(_CLOSE)]
        rendered += "" if re.search(rf"{_SECRET}\d+\]$", rendered) else _alias(self._end)
        text, spans, start = "", [], 0
        for part in re.split(f"({_OPEN}|{_CLOSE})", rendered + _CLOSE):
            if part == _OPEN:
                start = len(text)
            elif part == _CLOSE:
                spans.append((start, len(text)))
            else:
                text += part
        ids, ends = self._encode(text)
        places = (
            range(bisect_right(ends, start), bisect_right(ends, stop)) for start, stop in spans
        )
        return ids, [place for turn in places for place in turn if place]

    def end_of_turn(self) -> int:
        return self.taught([Message("user", "Hi"), Message("assistant", "Hello")])[0][-1]

    def _render(self, messages: Sequence[Message], is_prompt: bool) -> str:
        def hidden(typed: re.Match[str]) -> str:
            return f"({_SECRET}{self._controls[typed[0]]})"

        rows = [{"role": role, "content": self._control.sub(hidden, x)} for role, x in messages]
        try:
            text = self._renderer.apply_chat_template(
                rows, tokenize=False, add_generation_prompt=is_prompt
            )
        except Exception as error:  # a template is a program
            raise RejectedError(" ".join(str(error).split())[:200].rstrip(".")) from error
        text = self._control.sub(lambda own: _alias(self._controls[own[0]]), str(text))
        typed = {str(index): string for string, index in self._controls.items()}
        return re.sub(rf"\({_SECRET}(\d+)\)", lambda mark: typed[mark[1]], text)

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        """With the character at which each token ends."""
        encoding = self._encoder.encode(text, add_special_tokens=False)
        return [self._ids.get(i, i) for i in encoding.ids], [end for _, end in encoding.offsets]


def _alias(index: int) -> str:
    return f"[{_SECRET}{index}]"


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


def with_template(config: Architecture, tokenizer: Tokenizer, template: str) -> Architecture:
    """And with the token that ends a turn among those that end generation."""
    conventions = (config.conventions or {}) | Conventions(chat_template=template)
    config = replace(config, conventions=conventions)
    try:
        end = ChatFormat(tokenizer, config).end_of_turn()
    except RejectedError as error:
        raise InputError(
            f"The chat template fails on a question and its answer: {error}. To train with "
            "another, set task.chat_template."
        ) from error
    if end in (ends := end_ids(Vocabulary.of(tokenizer), config)):
        return config
    generation = config.generation | {"eos_token_id": [*ends, end]}
    return replace(config, conventions=conventions | Conventions(generation=generation))
