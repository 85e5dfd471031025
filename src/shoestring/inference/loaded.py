"""A model that is opened once, and then used as often as needed."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.inference.embed import Embedder, embed_rows
from shoestring.inference.embed_files import Embedded, Outputs, embed_files
from shoestring.inference.generate import generate_as_asked
from shoestring.inference.predict import Predictor
from shoestring.kernels.build import without_kernels
from shoestring.readers.python_data import as_rows
from shoestring.readers.spooling import Texts
from shoestring.settings.request import Request
from shoestring.store.load_model import open_with_pipeline, require_token_head
from shoestring.tables.examples import Cells
from shoestring.utils.global_state import float32_by_default


class LoadedModel:
    """What `shoestring.load` returns. Its methods write nothing to disk, and threads take turns."""

    def __init__(self, name: str, request: Request) -> None:
        self._name = name
        self._request = request
        self._opened = open_with_pipeline(name, request.settings)
        self._opened.model.eval().to(Hardware.choose(request.settings).device)
        self._turn = threading.Lock()
        self.config = self._opened.model.config

    def __repr__(self) -> str:
        return f"<LoadedModel {self._name}>"

    def predict(self, texts: Iterable[Any] | Texts) -> list[Cells]:
        """Return a row for each text, with its `prediction`. A pair of texts is a tuple."""
        rows = as_rows(_require_several(texts))
        for row in rows:
            if row.cells.keys() == {"1", "2"}:  # a tuple's cells
                row.cells.update(text=row.cells.pop("1"), pair=row.cells.pop("2"))
        with self._serving():
            return self._predictor.predict(rows)

    def embed(self, texts: Iterable[Any] | Texts) -> np.ndarray:
        """Return a float32 vector of unit length for each text."""
        rows = as_rows(_require_several(texts))
        with self._serving():
            return embed_rows(self._embedder, rows, self._request.settings)

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 100,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> str:
        """Return what `shoestring.generate` does for the same arguments."""
        require_token_head(self.config, self._name)
        model, tokenizer, _ = self._opened
        with self._serving():
            sampling = (max_tokens, temperature, top_k, top_p, seed)
            return generate_as_asked(model, tokenizer, prompt, *sampling)

    def predict_files(self) -> list[Cells]:
        """Predict for the rows of the files that the model's request names."""
        return self._predictor.predict(None)

    def embed_files(self, out: Outputs | None) -> Embedded:
        """Embed the rows of the files that the model's request names, into `out` if given."""
        return embed_files(self._embedder, self._request, out)

    @cached_property
    def _predictor(self) -> Predictor:
        model, tokenizer, _ = self._opened
        return Predictor(model, tokenizer, self._name, self._request)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self._opened, self._name, self._request)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        # Building the kernels would take seconds, and write to the cache.
        with self._turn, float32_by_default(), without_kernels():
            yield


def _require_several(texts: Iterable[Any] | Texts) -> Iterable[Any]:
    """Refuse a lone string, which would be read as a text for each of its characters."""
    if isinstance(texts, Texts):
        texts = texts.texts
    if isinstance(texts, str | bytes | Path):
        raise InputError("A loaded model takes a list of texts. For one text, pass [text].")
    return texts
