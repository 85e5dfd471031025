"""A text for a text, from an encoder-decoder or a decoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoestring.budget.flops import head_flops, row_flops
from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.models.generation import answers
from shoestring.objectives.base import NO_TARGET
from shoestring.objectives.loss import token_terms
from shoestring.protocols import Term
from shoestring.scoring.baselines import commonest_answer, held_out, nearest_answer, scored
from shoestring.scoring.rouge import rouge_l
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.conversation_columns import require_whole_answers
from shoestring.tables.examples import Cells, Encoded, Example, TaskData, frame
from shoestring.tables.last_answers import split_conversations
from shoestring.tables.roles import ANSWER, find_answer
from shoestring.tables.schema import ColumnMatch, Role
from shoestring.tasks.base import LONGEST_ROW, FinetuneTask, most_tokens, padded, whole_length
from shoestring.tasks.tabular import tabular_task
from shoestring.tokenizer.chat import trim_answer
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, decoder_start
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import report_unknown
from shoestring.utils.units import clamp

_METRICS = ("rouge_l", "exact_match")
_AROUND_ANSWER = 2  # special tokens, at most
_AROUND_PROMPT = 4
_PROMPT_ENDING = "\n"  # after which a decoder answers


class AnswerBatch(NamedTuple):
    """Prompts and their answers, each padded to one length."""

    prompts: Tensor
    attention_mask: Tensor
    decoder_inputs: Tensor  # for a decoder, each prompt followed by its answer
    places: Tensor  # of the targets, in the flattened rows
    targets: Tensor
    references: list[list[str] | None]  # the right answers of each row


class TextToText(FinetuneTask):
    """Teaches a model to write an answer for a prompt, and scores it by ROUGE-L."""

    head = "text"
    needs_every_example = True  # for the standard error
    is_english = False  # then ROUGE stems the words

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        if not (config.family_spec.generates and config.head.predicts_tokens):
            raise InputError(
                f"{name} cannot write text, as {task} needs. Name a seq2seq or gpt model."
            )

    @classmethod
    def limits(
        cls, data: TaskData, tokenizer: Tokenizer, config: Architecture, settings: Settings
    ) -> dict[str, int]:
        """Return the settings under which the longest prompt and answer are whole."""
        longest = most_tokens((text for each in data.labelled for text in each.target), tokenizer)
        max_answer = int(clamp(settings.task.max_answer, longest + _AROUND_ANSWER, LONGEST_ROW))
        beside_prompt = _AROUND_PROMPT
        if config.causal:  # the answer shares its row
            beside_prompt += max_answer
        length = whole_length(data, tokenizer, config, settings, beside_prompt)
        return {"task.max_answer": max_answer, "data.length": length}

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Encode each prompt and its right answers. An answer that is cut gets no end token.

        That token would teach the model to stop there.
        """
        written = [text for example in examples for text in example.target or ()]
        report_unknown(tokenizer, written, "the targets", must_learn=False)
        opening: list[int] = []
        if config.causal:
            examples = [Example(_join_prompt(each), None, each.target) for each in examples]
        else:
            opening, _ = around_text(Vocabulary.of(tokenizer), config)

        encoded = []
        prompts = frame(examples, tokenizer, config, prompt_room(settings), keep_end=config.causal)
        for prompt in prompts:
            room = _answer_room(len(prompt.ids), config, settings)
            bare = tokenizer.encode_enough(prompt.target or (), room)
            whole = [[*opening, *ids, tokenizer.end_id] for ids in bare]
            is_cut = prompt.is_cut or any(len(ids) > room for ids in whole)
            encoded.append(prompt._replace(answers=[ids[:room] for ids in whole], is_cut=is_cut))
        return encoded

    def target_count(self, example: Encoded) -> int:
        return len(example.answers[0])

    def flops(self, example: Encoded) -> float:
        config = self.model.active_config
        answer = self.target_count(example)
        length = len(example.ids)
        if config.causal:
            length += answer
        return row_flops(config, length, answer) + answer * head_flops(config, config.vocab_size)

    def batch(self, examples: Sequence[Encoded]) -> AnswerBatch:
        config = self.model.config
        pad = self.vocab.pad
        input_rows = []
        target_rows = []
        for example in examples:
            lead = example.ids if config.causal else [decoder_start(self.vocab, config)]
            answer = example.answers[0] if example.answers else [pad]
            input_rows.append(lead + answer[:-1])
            target_rows.append([NO_TARGET] * (len(lead) - 1) + answer)
        prompts, attention_mask = padded([example.ids for example in examples], pad)
        decoder_inputs, _ = padded(input_rows, pad)
        targets = padded(target_rows, NO_TARGET)[0].flatten()
        places = (targets != NO_TARGET).nonzero()[:, 0]
        references = [example.target for example in examples]
        return AnswerBatch(
            prompts, attention_mask, decoder_inputs, places, targets[places], references
        )

    def forward(self, batch: AnswerBatch) -> dict[str, Term]:
        if self.model.config.causal:
            outputs = self.model.token_states(batch.decoder_inputs, places=batch.places)
        else:
            outputs = self.model.token_states(
                batch.prompts, batch.attention_mask, None, batch.decoder_inputs, batch.places
            )
        terms = token_terms(self, outputs, batch.targets)
        if self.training:
            return terms
        written = [cells["prediction"] for cells in self.predictions(batch)]
        scores = torch.from_numpy(_score_answers(written, batch.references, self.is_english))
        for name, values in zip(_METRICS, scores.T, strict=True):
            terms[name] = Term(values.sum(), len(values), values)
        return terms

    def predictions(self, batch: AnswerBatch) -> list[Cells]:
        return write_answers(self, batch.prompts, batch.attention_mask, [self.vocab.end])


def write_answers(
    task: FinetuneTask, prompts: Tensor, attention_mask: Tensor, ends: Sequence[int]
) -> list[Cells]:
    """Return the model's greedy `prediction` for each padded prompt, up to one of the `ends`.

    An answer that reaches task.max_answer first is marked `unfinished`.
    """
    sizes = attention_mask.sum(dim=1).tolist()
    rows = [row[:size] for row, size in zip(prompts.tolist(), sizes, strict=True)]
    bounds = [decoder_start(task.vocab, task.model.config), *ends]
    max_answer = task.settings.task.max_answer
    results = []
    for ids in answers(task.model, rows, bounds, max_answer):
        cells: Cells = {"prediction": trim_answer(task.tokenizer.decode(ids))}
        if len(ids) >= max_answer:
            cells["unfinished"] = True
        results.append(cells)
    return results


def prompt_room(settings: Settings) -> int:
    """Return the most tokens that a prompt may have. A decoder's shares a row with its answer."""
    length = settings.data.length
    if settings.model.family_spec.causal:
        return length - min(settings.task.max_answer, length // 2)
    return length


def _answer_room(prompt_length: int, config: Architecture, settings: Settings) -> int:
    """Return the most tokens that the answer to a prompt of this length may have."""
    if config.causal:
        return min(settings.task.max_answer, settings.data.length - prompt_length)
    if config.origin.stock:  # its positions may be learned
        return min(settings.task.max_answer, config.length - 1)
    return settings.task.max_answer


def _join_prompt(example: Example) -> str:
    """Return a decoder's prompt: the text and any second text, ending in a new line."""
    return "\n".join(filter(None, (example.text, example.pair))).rstrip() + _PROMPT_ENDING


def _score_answers(
    written: Sequence[str], references: Sequence[list[str] | None], is_english: bool
) -> np.ndarray:
    """Return the `_METRICS` of each written answer, which has been trimmed, as a row."""
    rows = []
    for answer, right_answers in zip(written, references, strict=True):
        trimmed = [trim_answer(each) for each in right_answers or []]
        rows.append((rouge_l(answer, trimmed, is_english), answer in trimmed))
    return np.array(rows, float)


def _score_baseline(
    answer_all: Callable[[TaskData], list[str]], is_english: bool, data: TaskData
) -> ScoresJSON:
    """Score the answers that a simple method gives to the held-out prompts."""

    def average(_: np.ndarray, rows: np.ndarray) -> dict[str, float]:
        return dict(zip(_METRICS, rows.mean(axis=0).tolist(), strict=True))

    written = [trim_answer(answer) for answer in answer_all(data)]
    references = [example.target for example in held_out(data)]
    return scored(data, _score_answers(written, references, is_english), average)


def make_baselines(is_english: bool) -> dict[str, Callable[[TaskData], ScoresJSON]]:
    """Return the baselines by name: the commonest answer, and that of the nearest prompt."""
    methods = {"majority": commonest_answer, "tfidf": nearest_answer}
    return {name: partial(_score_baseline, each, is_english) for name, each in methods.items()}


def _find_whole_answer(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column of the answers, but never guess at one key of an object."""
    if match.settings.data.rules > 1:
        require_whole_answers(match, role)
    return find_answer(match, role)


SEQ2SEQ = tabular_task(
    TextToText,
    replace(ANSWER, find=_find_whole_answer),
    "rouge_l",
    layout='{"input": "The cat", "target": "sat"}',
    reshape=split_conversations,
    examples=({"input": "The cat", "target": "sat"}, {"input": "The dog", "target": "ran"}),
    packages=("rouge_score", "sklearn", "scipy"),
    batch_size=8,
    prompt_ending=_PROMPT_ENDING,
    baselines=make_baselines(is_english=False),
)
