"""The data of pretraining: rows from a token store."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from shoestring.budget.plans import sample_plans, split_evenly
from shoestring.data.sampler import Prefetched, mixed_counts, training_rows
from shoestring.data.token_store import TokenStore
from shoestring.events import UpdatePlan
from shoestring.models.base import Model
from shoestring.models.transformer import Transformer
from shoestring.objectives.base import Objective, objective_spec, text_tokens
from shoestring.objectives.randomness import SeededRows
from shoestring.objectives.validation import validate_by_source
from shoestring.protocols import Examples, Validation
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary

_PREFETCH_TOKENS = 2**17
_MOST_SHAPES = 4


class PretrainDataModule:
    """This serves a token store to the loop, as training rows and as held-out windows."""

    def __init__(self, store: TokenStore) -> None:
        self.store = store
        self.tokenizer = store.tokenizer

    def module(self, model: Model, settings: Settings) -> Objective:
        """Return the model inside the run's objective."""
        if isinstance(model, Transformer) and not settings.objective.sentence_order:
            for head in (model.pooler, model.order):
                if head is not None:  # a published model may have it
                    head.requires_grad_(False)
        counts = mixed_counts(self.store, settings.data.weights)
        counts = np.pad(counts, (0, model.config.vocab_size - len(counts)))
        vocab = Vocabulary.of(self.tokenizer)
        return objective_spec(settings).module(model, settings, vocab, counts)

    def examples(self, settings: Settings, reader: str = "model") -> Examples:
        """Return the training rows, each with a key if the objective draws at random."""
        rows: Examples = training_rows(self.store, settings, text_tokens(settings), reader)
        if objective_spec(settings).is_random:
            rows = SeededRows(rows, settings.seed)
        if settings.device != "cpu":  # `BatchLoader` then works ahead, on its own share alone
            return rows
        return Prefetched(rows, max(settings.batch.size, _PREFETCH_TOKENS // settings.data.length))

    def validation(self, module: Objective) -> Validation | None:
        """Return the held-out batches of every source, or None if there is no held-out text."""
        return validate_by_source(
            self.store.valid, lambda stream: module.validation(stream, self.tokenizer)
        )

    def rehearsals(
        self, settings: Settings, processes: int
    ) -> Iterator[tuple[np.ndarray, UpdatePlan]]:
        """Yield random rows and a plan for each common shape of batch, to compile ahead."""
        plans = (split_evenly(plan, processes) for plan in sample_plans(settings))
        shapes = Counter((plan.micro, plan.rows % plan.micro, plan.length) for plan in plans)
        # Special tokens are never masked, so rows of them would leave an encoder's loss out.
        ids = np.flatnonzero(Vocabulary.of(self.tokenizer).is_text)
        random = np.random.default_rng(0)
        for (micro, rest, length), _ in shapes.most_common(_MOST_SHAPES):
            for rows in (micro, rest):
                if not rows:
                    continue
                noise = random.choice(ids, (rows * processes, text_tokens(settings) + 1))
                yield noise, UpdatePlan(0, 0.0, 0.0, len(noise), rows, length)

    def sizes(self) -> dict[str, int]:
        """Return the size of the training text, for the run's summary."""
        train = self.store.train
        return {
            "documents": len(train.offsets) - 1,
            "bytes": train.bytes,
            "tokens": train.text_tokens(),
        }

    def write_predictions(self, *_: object) -> None:
        """Write nothing, since a corpus has no test split."""
