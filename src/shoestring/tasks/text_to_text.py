"""A text for a text, from an encoder-decoder or a decoder."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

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
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tasks.base import FinetuneTask, padded
from shoestring.tasks.baselines import commonest_answer, held_out, nearest_answer, scored
from shoestring.tasks.columns import ANSWER
from shoestring.tasks.examples import Cells, Encoded, Example, TaskData, frame
from shoestring.tasks.tabular import tabular_task
from shoestring.tokenizer.special_tokens import Vocabulary, around_text, decoder_start
from shoestring.tokenizer.tokenizer import Tokenizer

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

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        if not (config.family_spec.generates and config.token_head):
            raise InputError(
                f"{name} cannot write text, as {task} needs. Name a seq2seq or gpt model."
            )

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        room, most = prompt_room(settings), settings.task.max_answer
        if config.causal:  # the answer shares its row, on a new line
            most = settings.data.length - room
            examples = [Example(_as_prompt(example), None, example.target) for example in examples]
        elif config.stock:  # its positions may be learned
            most = min(most, config.length - 1)
        before = [] if config.causal else around_text(Vocabulary.of(tokenizer), config)[0]

        def answer(text: str) -> list[int]:
            return [*[*before, *tokenizer.encode(text)][: most - 1], tokenizer.end_id]

        return [
            e._replace(answers=[*map(answer, e.target or ())])
            for e in frame(examples, tokenizer, config, room, keep_end=config.causal)
        ]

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
        scores = torch.from_numpy(_row_scores(self._answers(batch), batch.references))
        return terms | {
            name: Term(values.sum(), len(values), values)
            for name, values in zip(_FIGURES, scores.T, strict=True)
        }

    def predictions(self, batch: AnswerBatch) -> list[Cells]:
        return [{"prediction": answer} for answer in self._answers(batch)]

    def _answers(self, batch: AnswerBatch) -> list[str]:
        sizes = batch.attention_mask.sum(dim=1).tolist()
        bounds = decoder_start(self.vocab, self.model.config), self.vocab.end
        prompts = [row[:size] for row, size in zip(batch.prompts.tolist(), sizes, strict=True)]
        rows = answers(self.model, prompts, bounds, self.settings.task.max_answer)
        return [self.tokenizer.decode(row).strip() for row in rows]


def prompt_room(settings: Settings) -> int:
    length = settings.data.length
    is_shared = settings.model.family_spec.causal
    return length - min(settings.task.max_answer, length // 2) if is_shared else length


def _as_prompt(example: Example) -> str:
    return "\n".join(filter(None, (example.text, example.pair))).rstrip() + "\n"


def _row_scores(written: Sequence[str], references: Sequence[list[str] | None]) -> np.ndarray:
    """A row for each answer, and a column for each of `_FIGURES`."""
    pairs = zip(written, (right or [] for right in references), strict=True)
    return np.array([(rouge_l(answer, right), answer in right) for answer, right in pairs], float)


def _baseline(answer: Callable[[TaskData], list[str]], data: TaskData) -> ScoresJSON:
    def means(_: np.ndarray, rows: np.ndarray) -> dict[str, float]:
        return dict(zip(_FIGURES, rows.mean(axis=0).tolist(), strict=True))

    references = [example.target for example in held_out(data)]
    return scored(data, _row_scores(answer(data), references), means)


def rouge_l(answer: str, references: Sequence[str]) -> float:
    """From 0 to 100, against the best reference."""
    scores = (_scorer().score(reference, answer)["rougeL"].fmeasure for reference in references)
    return 100.0 * max(scores, default=0)


@cache
def _scorer() -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Naming the tokenizer avoids a line of logging that would set up the root logger.
    return rouge_scorer.RougeScorer(["rougeL"], tokenizer=tokenizers.DefaultTokenizer(True))


SEQ2SEQ = tabular_task(
    TextToText,
    ANSWER,
    "rouge_l",
    examples=({"input": "The cat", "target": "sat"}, {"input": "The dog", "target": "ran"}),
    packages=("rouge_score",),
    batch_size=8,
    baselines={
        "majority": partial(_baseline, commonest_answer),
        "tfidf": partial(_baseline, nearest_answer),
    },
)
