"""A text for a text, from an encoder-decoder or a decoder."""

import math
from collections.abc import Callable, Sequence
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
from shoestring.tables.columns import ANSWER
from shoestring.tables.examples import Cells, Encoded, Example, TaskData, frame
from shoestring.tasks.base import LONGEST_ROW, FinetuneTask, most_tokens, padded, whole_length
from shoestring.tasks.tabular import tabular_task
from shoestring.tokenizer.chat import trim_answer
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, decoder_start
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import report_unknown
from shoestring.utils.units import clamp

_FIGURES = ("rouge_l", "exact_match")


class AnswerBatch(NamedTuple):
    prompts: Tensor
    attention_mask: Tensor
    decoder_inputs: Tensor
    places: Tensor  # of the targets, in the flattened rows
    targets: Tensor
    references: list[list[str] | None]


class TextToText(FinetuneTask):
    head = "text"
    needs_every_example = True  # for the standard error
    is_english = False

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
        answer = most_tokens((text for each in data.labelled for text in each.target), tokenizer)
        answer = int(clamp(settings.task.max_answer, answer + 2, LONGEST_ROW))
        length = whole_length(data, tokenizer, config, settings, 4 + answer * config.causal)
        return {"task.max_answer": answer, "data.length": length}

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        written = [text for example in examples for text in example.target or ()]
        report_unknown(tokenizer, written, "the targets", must_learn=False)
        before = [] if config.causal else around_text(Vocabulary.of(tokenizer), config)[0]
        if config.causal:  # the answer shares its row, on a new line
            examples = [Example(_as_prompt(example), None, example.target) for example in examples]

        def with_answers(example: Encoded) -> Encoded:
            """One that is cut gets no end token, which would teach the model to stop there."""
            room = settings.data.length - len(example.ids) if config.causal else math.inf
            room = config.length - 1 if config.origin.stock and not config.causal else room
            most = int(min(settings.task.max_answer, room))
            whole = [
                [*before, *ids, tokenizer.end_id]
                for ids in tokenizer.encode_enough(example.target or (), most)
            ]
            is_cut = example.is_cut or any(len(ids) > most for ids in whole)
            return example._replace(answers=[ids[:most] for ids in whole], is_cut=is_cut)

        prompts = frame(examples, tokenizer, config, prompt_room(settings), keep_end=config.causal)
        return [*map(with_answers, prompts)]

    def target_count(self, example: Encoded) -> int:
        return len(example.answers[0])

    def flops(self, example: Encoded) -> float:
        config, prompt, answer = (
            self.model.active_config,
            len(example.ids),
            self.target_count(example),
        )
        length = prompt + answer if config.causal else prompt
        return row_flops(config, length, answer) + answer * head_flops(config, config.vocab_size)

    def batch(self, examples: Sequence[Encoded]) -> AnswerBatch:
        pad, is_decoder = self.vocab.pad, self.model.config.causal
        start = decoder_start(self.vocab, self.model.config)
        leads = [example.ids if is_decoder else [start] for example in examples]
        pairs = [
            (lead, e.answers[0] if e.answers else [pad])
            for lead, e in zip(leads, examples, strict=True)
        ]
        rows = [[NO_TARGET] * (len(lead) - 1) + answer for lead, answer in pairs]
        targets = padded(rows, NO_TARGET)[0].flatten()
        places = (targets != NO_TARGET).nonzero()[:, 0]
        return AnswerBatch(
            *padded([example.ids for example in examples], pad),
            padded([lead + answer[:-1] for lead, answer in pairs], pad)[0],
            places,
            targets[places],
            [example.target for example in examples],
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
        rows = _row_scores(written, batch.references, self.is_english)
        scores = torch.from_numpy(rows)
        return terms | {
            name: Term(values.sum(), len(values), values)
            for name, values in zip(_FIGURES, scores.T, strict=True)
        }

    def predictions(self, batch: AnswerBatch) -> list[Cells]:
        sizes = batch.attention_mask.sum(dim=1).tolist()
        bounds = decoder_start(self.vocab, self.model.config), self.vocab.end
        prompts = [row[:size] for row, size in zip(batch.prompts.tolist(), sizes, strict=True)]
        most = self.settings.task.max_answer
        rows = answers(self.model, prompts, bounds, most)
        return [as_prediction(self.tokenizer.decode(row), len(row) >= most) for row in rows]


def as_prediction(answer: str, is_unfinished: bool) -> Cells:
    """Return the cells of a written answer, marked if it was stopped before its end."""
    cells: Cells = {"prediction": trim_answer(answer)}
    if is_unfinished:
        cells["unfinished"] = True
    return cells


def prompt_room(settings: Settings) -> int:
    length = settings.data.length
    is_shared = settings.model.family_spec.causal
    return length - min(settings.task.max_answer, length // 2) if is_shared else length


def _as_prompt(example: Example) -> str:
    return "\n".join(filter(None, (example.text, example.pair))).rstrip() + "\n"


def _row_scores(
    written: Sequence[str], references: Sequence[list[str] | None], is_english: bool
) -> np.ndarray:
    """A row for each answer, and a column for each of `_FIGURES`."""
    trimmed = ([trim_answer(each) for each in right or []] for right in references)
    pairs = zip(map(trim_answer, written), trimmed, strict=True)
    return np.array(
        [(rouge_l(answer, right, is_english), answer in right) for answer, right in pairs], float
    )


def _baseline(
    answer: Callable[[TaskData], list[str]], is_english: bool, data: TaskData
) -> ScoresJSON:
    def means(_: np.ndarray, rows: np.ndarray) -> dict[str, float]:
        return dict(zip(_FIGURES, rows.mean(axis=0).tolist(), strict=True))

    references = [example.target for example in held_out(data)]
    return scored(data, _row_scores(answer(data), references, is_english), means)


def baselines(is_english: bool) -> dict[str, Callable[[TaskData], ScoresJSON]]:
    ways = {"majority": commonest_answer, "tfidf": nearest_answer}
    return {name: partial(_baseline, answer, is_english) for name, answer in ways.items()}


SEQ2SEQ = tabular_task(
    TextToText,
    ANSWER,
    "rouge_l",
    examples=({"input": "The cat", "target": "sat"}, {"input": "The dog", "target": "ran"}),
    packages=("rouge_score", "sklearn", "scipy"),
    batch_size=8,
    baselines=baselines(is_english=False),
)
