"""Learning to hold a conversation, with the loss on the assistant's turns alone."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.budget.flops import head_flops, row_flops
from shoestring.errors import InputError
from shoestring.events import Scores
from shoestring.objectives.loss import token_terms
from shoestring.protocols import Term
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.conversations import load_conversations, load_held_out, read_unanswered
from shoestring.tables.examples import Cells, Encoded, Example
from shoestring.tasks.base import FinetuneTask, TaskSpec, padded
from shoestring.tasks.preview import Piece, split_at_taught
from shoestring.tasks.text_to_text import write_answers
from shoestring.tokenizer.chat import ChatFormat, EncodedChat, RejectedError, Tools
from shoestring.tokenizer.chat_templates import (
    add_start_token,
    rename_tokens_for_chatml,
    set_template,
    write_chatml,
)
from shoestring.tokenizer.special_tokens import end_ids
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_QUOTED = 40  # characters of a conversation that a message shows


class ChatBatch(NamedTuple):
    """Conversations, padded to one length."""

    ids: Tensor
    attention_mask: Tensor
    places: Tensor  # of the assistant's tokens, in the flattened rows
    sizes: Tensor  # how many of them each row has


class Chat(FinetuneTask):
    """Teaches a decoder the assistant's turns of conversations.

    An encoded example's target is the places of its taught ids, or None if it is a prompt.
    """

    head = "text"
    needs_every_example = True

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        if not (config.causal and config.head.predicts_tokens):
            raise InputError(f"{name} is no causal language model, as {task} needs. Name a gpt.")

    @classmethod
    def with_tokens(
        cls, config: Architecture, tokenizer: Tokenizer, settings: Settings
    ) -> tuple[Architecture, Tokenizer]:
        """Give the model the template that the user asks for, or its own, or else ChatML."""
        asked = settings.task.chat_template
        own = config.origin.chat_template
        if not asked and own:  # what it was trained with, so it needs no start token added
            return set_template(config, tokenizer, own), tokenizer
        if not asked and config.origin.is_published:
            raise InputError(
                f"{settings.from_model} has no chat template. Start from its instruction-tuned "
                "version, or give it one with --set task.chat_template=chatml."
            )
        if asked and asked.lower() != "chatml":
            template = _read_template(asked)
        else:
            log.info("The model gets the ChatML template.")
            if not config.origin.is_published:
                tokenizer = rename_tokens_for_chatml(tokenizer)
            template = write_chatml(tokenizer)
        config = set_template(config, tokenizer, template)
        if asked:
            config = add_start_token(config, tokenizer)
        return config, tokenizer

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Encode conversations, or prompts, and report what is skipped or lost on the way."""
        if not config.origin.chat_template:
            raise InputError("The model has no chat template. Use `finetune --task chat` first.")
        encoder = _ConversationEncoder(ChatFormat(tokenizer, config), settings.data.length)
        for example in examples:
            encoder.add(example)
        return encoder.finish()

    @classmethod
    def show_example(
        cls, example: Encoded, tokenizer: Tokenizer, config: Architecture
    ) -> list[Piece]:
        """Return the conversation as the template writes it, with the taught answers marked."""
        return split_at_taught(tokenizer, example.ids, set(example.target))

    def badness(self, scores: Scores) -> float:
        return scores.metrics["loss"]

    def target_count(self, example: Encoded) -> int:
        return len(example.target or ())

    def flops(self, example: Encoded) -> float:
        config = self.model.active_config
        head = self.target_count(example) * head_flops(config, config.vocab_size)
        return row_flops(config, len(example.ids)) + head

    def batch(self, examples: Sequence[Encoded]) -> ChatBatch:
        ids, mask = padded([example.ids for example in examples], self.vocab.pad)
        places = []
        for row, example in enumerate(examples):
            places += [row * ids.shape[1] + place for place in example.target or ()]
        sizes = [self.target_count(example) for example in examples]
        return ChatBatch(ids, mask, torch.tensor(places, dtype=torch.long), torch.tensor(sizes))

    def forward(self, batch: ChatBatch) -> dict[str, Term]:
        outputs = self.model.token_states(batch.ids, places=batch.places - 1)
        targets = batch.ids.flatten()[batch.places]
        if self.training:
            return token_terms(self, outputs, targets)
        losses, hits = self.model.token_scorer()(outputs, targets)
        terms = {"loss": Term(losses.sum(), len(hits)), "accuracy": Term(hits.sum(), len(hits))}
        for_standard_error = {"guess": hits, "truth": torch.ones_like(hits), "size": batch.sizes}
        for name, values in for_standard_error.items():
            terms[name] = Term(values.sum(), len(values), values)
        return terms

    def summarise(self, scores: Scores) -> Scores:
        return Scores(scores.examples, {key: scores.metrics[key] for key in ("loss", "accuracy")})

    def predictions(self, batch: ChatBatch) -> list[Cells]:
        ends = end_ids(self.vocab, self.model.config)
        return write_answers(self, batch.ids, batch.attention_mask, ends)


class _ConversationEncoder:
    """Encodes conversations one by one, and counts those that lose something or are skipped."""

    def __init__(self, chat_format: ChatFormat, length: int) -> None:
        self._format = chat_format
        self._length = length
        self._encoded: list[Encoded] = []
        self._skipped = defaultdict[str, list[Example]](list)  # by the reason
        self._incomplete = defaultdict[str, list[Example]](list)  # by the part that is lost

    def add(self, example: Example) -> None:
        """Encode a conversation to learn from or, if the user speaks last, a prompt."""
        if example.target[-1].role == "user":
            self._add_prompt(example)
        else:
            self._add_answered(example)

    def finish(self) -> list[Encoded]:
        """Return what was encoded, after warning of the losses. Refuse if nothing is left."""
        for reason, examples in self._skipped.items():
            count = f"{counted(len(examples), 'conversation')} {reason}"
            first = _quote(examples[0])
            if not self._encoded:
                raise InputError(
                    f"There is nothing to learn from or score: {count}, such as {first}. "
                    "Repair them."
                )
            log.warning(f"Skipped {count}, such as {first}.")
        for part, examples in self._incomplete.items():
            log.warning(
                f"The chat template leaves out or rewrites {part} in "
                f"{counted(len(examples), 'conversation')}, such as {_quote(examples[0])}."
            )
        return self._encoded

    def _add_prompt(self, example: Example) -> None:
        """Keep the end of a prompt. None may be skipped, since each gets a prediction."""
        try:
            chat = self._format.encode_prompt(example.target, _parse_tools(example), self._length)
        except RejectedError as error:
            raise InputError(
                f"The chat template refuses {_quote(example)}: {error}. Repair it."
            ) from error
        self._keep(example, chat, chat.ids[-self._length :], None)

    def _add_answered(self, example: Example) -> None:
        """Keep a conversation up to its last taught id that fits in a row, or skip it."""
        tools = _parse_tools(example)
        try:
            chat = self._format.encode_for_training(example.target, tools, self._length)
        except RejectedError as error:
            self._skipped[f"that the chat template refuses ({error})"].append(example)
            return
        taught = [place for place in chat.taught if place < self._length]
        if not taught:
            reason = f"with no answer in the first data.length={self._length} tokens"
            self._skipped[reason].append(example)
            return
        self._keep(example, chat, chat.ids[: taught[-1] + 1], taught)

    def _keep(
        self, example: Example, chat: EncodedChat, ids: list[int], taught: list[int] | None
    ) -> None:
        """Record the `ids` that are kept of a conversation, and what its template lost."""
        self._encoded.append(Encoded(ids, 0, len(chat.ids) > self._length, taught))
        for part in chat.lost:
            self._incomplete[part].append(example)


def _read_template(path: str) -> str:
    """Read the Jinja file that task.chat_template names."""
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Setting task.chat_template: cannot read {path}: {error}. Write chatml, or "
            "name a Jinja file in UTF-8."
        ) from error


def _parse_tools(example: Example) -> Tools:
    """Return the tools of a conversation, which its example holds as JSON in its `pair`."""
    return json.loads(example.pair or "null")


def _quote(example: Example) -> str:
    """Return the beginning of a conversation's questions, in quotation marks."""
    return repr(example.text[:_QUOTED])


def _make_sample_row(question: str, answer: str) -> Cells:
    turns = (("user", question), ("assistant", answer))
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


CHAT = TaskSpec(
    Chat,
    "accuracy",
    load_conversations,
    load_held_out,
    examples=(_make_sample_row("Tea?", "Yes"), _make_sample_row("Who?", "Alice")),
    packages=("transformers", "jinja2"),
    budget="3epochs",
    length=2048,
    answers_fill_row=True,
    batch_size=8,
    next_command=("chat",),
    read_inputs=read_unanswered,
    # Conversations are long and their models large, and a few give a good mean loss.
    defaults={"eval.max_examples": 128, "eval.interim_examples": 16},
)
