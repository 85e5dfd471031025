"""Holding a conversation with a model, turn by turn."""

import logging
from collections.abc import Callable
from dataclasses import replace

from shoestring.errors import InputError
from shoestring.inference.generate import USUAL_TOP_K, write
from shoestring.models.base import Model
from shoestring.models.generation import SamplingConfig
from shoestring.tokenizer.chat import ChatFormat, Message, RejectedError, trim_answer, with_template
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import repair_typed
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

# A small model that always takes the likeliest token repeats itself without end.
USUAL_SAMPLING = SamplingConfig(temperature=0.7, top_k=USUAL_TOP_K, top_p=0.9, seed=0)


class Conversation:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        name: str,
        system: str | None,
        max_tokens: int,
        sampling: SamplingConfig,
    ) -> None:
        if not (model.config.causal and model.config.origin.chat_template):
            raise InputError(
                f"{name} has no chat template. Use `generate`, or teach it to chat with "
                "`finetune --task chat`."
            )
        model.config = with_template(model.config, tokenizer, model.config.origin.chat_template)
        self._model, self._tokenizer = model, tokenizer
        self._format = ChatFormat(tokenizer, model.config)
        self._max_tokens, self._sampling = max_tokens, sampling
        self.messages = [Message("system", repair_typed(system))] if system else []
        self._first_turn, self._forgotten = len(self.messages), 0

    def answer(self, turn: str, on_text: Callable[[str], object]) -> None:
        self.messages.append(Message("user", repair_typed(turn)))
        prompt, drawn, shown = self._prompt(), list[int](), ""

        def show(text: str) -> None:
            nonlocal shown
            if text.startswith(shown) and text != shown:
                on_text(text[len(shown) :])
                shown = text

        def on_token(token: int) -> None:
            drawn.append(token)  # the next one may finish a character
            show(trim_answer(self._tokenizer.decode(drawn)).rstrip("\N{REPLACEMENT CHARACTER}"))

        seed = (self._sampling.seed + len(self.messages)) % 2**63
        sampling = replace(self._sampling, seed=seed)
        ids = write(self._model, self._tokenizer, prompt, self._max_tokens, sampling, on_token)
        show(text := trim_answer(self._tokenizer.decode(ids)))
        on_text("\n")
        self.messages.append(Message("assistant", text))
        if len(ids) == self._max_tokens:
            log.info(f"The answer was cut off at --max-tokens {self._max_tokens}.")

    def _prompt(self) -> list[int]:
        """Without as many of the first exchanges as leaves room for an answer."""
        length, before = self._model.config.length, self._forgotten
        while True:
            start = self._first_turn + 2 * self._forgotten
            try:
                ids = self._format.prompt(self.messages[: self._first_turn] + self.messages[start:])
            except RejectedError as error:
                raise InputError(
                    f"The chat template refuses this conversation: {error}."
                ) from error
            if (
                len(ids) <= length - min(self._max_tokens, length // 4)
                or not self.messages[start + 1 :]
            ):
                break
            self._forgotten += 1
        if len(ids) >= length:
            raise InputError(
                f"That turn makes a prompt of {len(ids):,} tokens, and the model takes {length:,}. "
                "Shorten it."
            )
        if self._forgotten > before:
            first = counted(self._forgotten, "exchange")
            log.info(f"The context is full, so the model no longer sees the first {first}.")
        return ids
