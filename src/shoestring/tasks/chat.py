"""Learning to hold a conversation, with the loss on the assistant's turns alone."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.budget.flops import head_flops, row_flops
from shoestring.errors import InputError
from shoestring.events import Scores
from shoestring.models.generation import answers
from shoestring.objectives.loss import token_terms
from shoestring.protocols import Term
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.conversations import load_conversations, load_held_out, read_unanswered
from shoestring.tables.examples import Cells, Encoded, Example
from shoestring.tasks.base import FinetuneTask, TaskSpec, padded
from shoestring.tasks.text_to_text import as_prediction
from shoestring.tokenizer.chat import (
    ChatFormat,
    RejectedError,
    Tools,
    Turn,
    add_start_token,
    chatml,
    with_chatml_tokens,
    with_template,
)
from shoestring.tokenizer.special_tokens import end_ids
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

log = logging.getLogger(__name__)


class ChatBatch(NamedTuple):
    ids: Tensor
    attention_mask: Tensor
    places: Tensor  # of the assistant's tokens, in the flattened rows
    sizes: Tensor  # how many of them each row has


class Chat(FinetuneTask):
    """An encoded example's target is those places, or None for a prompt."""

    head, needs_every_example = "text", True

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        if not (config.causal and config.head.predicts_tokens):
            raise InputError(f"{name} is no causal language model, as {task} needs. Name a gpt.")

    @classmethod
    def with_tokens(
        cls, config: Architecture, tokenizer: Tokenizer, settings: Settings
    ) -> tuple[Architecture, Tokenizer]:
        asked, template = settings.task.chat_template, config.origin.chat_template
        if asked and asked.lower() != "chatml":
            try:
                template = Path(asked).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise InputError(
                    f"Setting task.chat_template: cannot read {asked}: {error}. Write chatml, or "
                    "name a Jinja file in UTF-8."
                ) from error
        elif config.origin.is_published and not (asked or template):
            raise InputError(
                f"{settings.from_model} has no chat template. Start from its instruction-tuned "
                "version, or give it one with --set task.chat_template=chatml."
            )
        elif asked or not template:
            log.info("The model gets the ChatML template.")
            tokenizer = tokenizer if config.origin.is_published else with_chatml_tokens(tokenizer)
            template = chatml(tokenizer)
        config = with_template(config, tokenizer, template)
        if asked:  # a model's own template is what it was trained with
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
        if not config.origin.chat_template:
            raise InputError("The model has no chat template. Use `finetune --task chat` first.")
        format, length = ChatFormat(tokenizer, config), settings.data.length
        encoded, skipped = [], defaultdict[str, list[str]](list)
        for example in examples:
            text, messages, tools = example.text, example.target, _tools_of(example)
            if messages[-1].role == "user":
                encoded.append(_encode_prompt(format, text, messages, tools, length))
                continue
            try:
                ids, places = format.taught(messages, tools, length)
            except RejectedError as error:
                skipped[f"that the chat template refuses ({error})"].append(text)
                continue
            if places := [place for place in places if place < length]:
                encoded.append(Encoded(ids[: places[-1] + 1], 0, len(ids) > length, places))
            else:
                skipped[f"with no answer in the first data.length={length} tokens"].append(text)
        for reason, texts in skipped.items():
            count = f"{counted(len(texts), 'conversation')} {reason}, such as {texts[0][:40]!r}"
            if not encoded:
                raise InputError(f"There is nothing to learn from or score: {count}. Repair them.")
            log.warning(f"Skipped {count}.")
        _report_lost(format, examples)
        return encoded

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
        places = [n * ids.shape[1] + at for n, e in enumerate(examples) for at in e.target or ()]
        sizes = [*map(self.target_count, examples)]
        return ChatBatch(ids, mask, torch.tensor(places, dtype=torch.long), torch.tensor(sizes))

    def forward(self, batch: ChatBatch) -> dict[str, Term]:
        outputs = self.model.token_states(batch.ids, places=batch.places - 1)
        targets = batch.ids.flatten()[batch.places]
        if self.training:
            return token_terms(self, outputs, targets)
        losses, hits = self.model.token_scorer()(outputs, targets)
        for_errors = {"guess": hits, "truth": torch.ones_like(hits), "size": batch.sizes}
        return {"loss": Term(losses.sum(), len(hits)), "accuracy": Term(hits.sum(), len(hits))} | {
            name: Term(values.sum(), len(values), values) for name, values in for_errors.items()
        }

    def summarise(self, scores: Scores) -> Scores:
        return Scores(scores.examples, {key: scores.metrics[key] for key in ("loss", "accuracy")})

    def predictions(self, batch: ChatBatch) -> list[Cells]:
        sizes, ends = (
            batch.attention_mask.sum(dim=1).tolist(),
            end_ids(self.vocab, self.model.config),
        )
        prompts = [row[:size] for row, size in zip(batch.ids.tolist(), sizes, strict=True)]
        most = self.settings.task.max_answer
        rows = answers(self.model, prompts, [0, *ends], most)
        return [as_prediction(self.tokenizer.decode(row), len(row) >= most) for row in rows]


def _tools_of(example: Example) -> Tools:
    return json.loads(example.pair or "null")


def _report_lost(format: ChatFormat, examples: Sequence[Example]) -> None:
    lost = defaultdict[str, list[str]](list)
    for example in examples:
        with suppress(RejectedError):  # such a conversation has been counted as skipped
            for part in format.find_lost(example.target, _tools_of(example)):
                lost[part].append(example.text)
    for part, texts in lost.items():
        log.warning(
            f"The chat template leaves out or rewrites {part} in "
            f"{counted(len(texts), 'conversation')}, such as {texts[0][:40]!r}."
        )


def _encode_prompt(
    format: ChatFormat, text: str, messages: Sequence[Turn], tools: Tools, length: int
) -> Encoded:
    try:
        ids = format.prompt(messages, tools, length)
    except RejectedError as error:
        raise InputError(f"The chat template refuses {text[:40]!r}: {error}. Repair it.") from error
    return Encoded(ids[-length:], 0, len(ids) > length, None)


def _turns(question: str, answer: str) -> Cells:
    turns = (("user", question), ("assistant", answer))
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


CHAT = TaskSpec(
    Chat,
    "accuracy",
    load_conversations,
    load_held_out,
    examples=(_turns("Tea?", "Yes"), _turns("Who?", "Alice")),
    packages=("transformers", "jinja2"),
    budget="3epochs",
    length=2048,
    batch_size=8,
    read_inputs=read_unanswered,
    # Conversations are long and their models large, and a few give a good mean loss.
    defaults={"eval.max_examples": 128, "eval.interim_examples": 16},
)
