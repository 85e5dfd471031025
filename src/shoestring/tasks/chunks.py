"""Texts that are longer than a classifier's rows, which it reads whole in several chunks."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from shoestring.settings.architecture import Architecture
from shoestring.tables.examples import Encoded, Example
from shoestring.tokenizer.special_tokens import Vocabulary, around_text
from shoestring.tokenizer.tokenizer import Tokenizer

LONGEST_TEXT = 2**16  # tokens


def reads_in_chunks(config: Architecture, length: int) -> bool:
    """Tell whether the model was made to, and no lower data.length asks for texts to be cut."""
    card = config.head.task or {}
    return card.get("chunks", False) and length >= card["length"]


def split_into_chunks(
    examples: Sequence[Example], tokenizer: Tokenizer, config: Architecture, length: int
) -> list[Encoded]:
    """Encode each text as the fewest rows of like length, each between the special tokens."""
    before, after = around_text(Vocabulary.of(tokenizer), config)
    room = max(1, length - len(before) - len(after))
    texts = tokenizer.encode_enough([example.text for example in examples], LONGEST_TEXT)
    encoded = []
    for example, text in zip(examples, texts, strict=True):
        size = min(len(text), LONGEST_TEXT)
        count = max(1, math.ceil(size / room))
        cuts = [size * number // count for number in range(count + 1)]
        first, *later = (before + text[start:end] + after for start, end in pairwise(cuts))
        is_cut = len(text) > LONGEST_TEXT
        encoded.append(Encoded(first, len(first), is_cut, example.target, later_chunks=later))
    return encoded


def chunk_shares(examples: Sequence[Encoded]) -> Tensor | None:
    """Return the [examples, chunks] matrix that averages each example's chunks, if any has two."""
    if not any(example.later_chunks for example in examples):
        return None
    counts = [len(example.chunks) for example in examples]
    return torch.block_diag(*(torch.full((count,), 1 / count) for count in counts))
