"""ROUGE-L in any script. rouge-score's own tokenizer keeps only a-z and 0-9."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

# Thai to Khmer, kana and the Han characters put no spaces between words.
_UNSPACED = re.compile(
    "([\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff])"
)


def rouge_l(answer: str, references: Sequence[str], is_english: bool = False) -> float:
    """From 0 to 100, against the best reference."""
    if answer in references and not is_english:  # even if it has no words
        return 100.0
    scores = (_scorer(is_english).score(each, answer)["rougeL"].fmeasure for each in references)
    return 100.0 * max(scores, default=0)


@cache
def _scorer(is_english: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    english = tokenizers.DefaultTokenizer(use_stemmer=True)
    return rouge_scorer.RougeScorer(
        ["rougeL"], tokenizer=english if is_english else _Words(english)
    )


class _Words:
    """Runs of letters, marks and digits, or single characters. ASCII words are stemmed as usual."""

    def __init__(self, english: Any) -> None:
        self._english = english

    def tokenize(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFKC", text).casefold()
        kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text)
        words = _UNSPACED.sub(r" \1 ", kept).split()
        return [self._english.tokenize(word)[0] if word.isascii() else word for word in words]
