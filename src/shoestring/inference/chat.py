"""Holding a conversation with a model, turn by turn."""

import logging
from collections.abc import Callable
from dataclasses import replace

from shoestring.errors import InputError
from shoestring.inference.generate import write
from shoestring.models.base import Model
from shoestring.models.generation import SamplingConfig
from shoestring.settings.sampling import CHAT_SAMPLING
from shoestring.tokenizer.chat import ChatFormat, Message, RejectedError, trim_answer
from shoestring.tokenizer.chat_templates import set_template
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import repair_typed
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

USUAL_SAMPLING = SamplingConfig(**CHAT_SAMPLING, seed=0)
_SEEDS = 2**63  # that torch takes


class Conversation:
    """The `messages` so far between a user and the model `name`, which answers each new turn."""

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
        model.config = set_template(model.config, tokenizer, model.config.origin.chat_template)
        self._model = model
        self._tokenizer = tokenizer
        self._format = ChatFormat(tokenizer, model.config)
        self._max_tokens = max_tokens
        self._sampling = sampling
        self.messages: list[Message] = []
        if system:
            self.messages.append(Message("system", repair_typed(system)))
        self._system_turns = len(self.messages)
        self._forgotten = 0  # exchanges that no longer fit in the context

    def answer(self, turn: str, on_text: Callable[[str], object]) -> None:
        """Add the user's turn and the model's answer, which `on_text` gets piece by piece."""
        self.messages.append(Message("user", repair_typed(turn)))
        prompt = self._fit_prompt()
        drawn: list[int] = []
        shown = ""

        def show(text: str) -> None:
            nonlocal shown
            if text.startswith(shown) and text != shown:
                on_text(text[len(shown) :])
                shown = text

        def on_token(token: int) -> None:
            drawn.append(token)  # the next one may finish a character
            show(trim_answer(self._tokenizer.decode(drawn)).rstrip("\N{REPLACEMENT CHARACTER}"))

        seed = (self._sampling.seed + len(self.messages)) % _SEEDS
        sampling = replace(self._sampling, seed=seed)
        ids = write(self._model, self._tokenizer, prompt, self._max_tokens, sampling, on_token)
        answer = trim_answer(self._tokenizer.decode(ids))
        show(answer)
        on_text("\n")
        self.messages.append(Message("assistant", answer))
        if len(ids) == self._max_tokens:
            log.info(f"The answer was cut off at --max-tokens {self._max_tokens}.")

    def _fit_prompt(self) -> list[int]:
        """Return the ids of the conversation, less as many first exchanges as an answer needs."""
        length = self._model.config.length
        room = length - min(self._max_tokens, length // 4)
        exchanges = (len(self.messages) - self._system_turns) // 2
        forgotten_before = self._forgotten
        ids = self._encode_remembered()
        while len(ids) > room and self._forgotten < exchanges:
            self._forgotten += 1
            ids = self._encode_remembered()
        if len(ids) >= length:
            raise InputError(
                f"That turn makes a prompt of {len(ids):,} tokens, and the model takes {length:,}. "
                "Shorten it."
            )
        if self._forgotten > forgotten_before:
            first = counted(self._forgotten, "exchange")
            log.info(f"The context is full, so the model no longer sees the first {first}.")
        return ids

    def _encode_remembered(self) -> list[int]:
        """Return the ids of the system prompt and of the turns that are not forgotten."""
        system = self.messages[: self._system_turns]
        remembered = self.messages[self._system_turns + 2 * self._forgotten :]
        try:
            return self._format.encode_prompt(system + remembered).ids
        except RejectedError as error:
            raise InputError(f"The chat template refuses this conversation: {error}.") from error
