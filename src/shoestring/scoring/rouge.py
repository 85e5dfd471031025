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
    """Return the answer's ROUGE-L against the best reference, from 0 to 100."""
    if answer in references and not is_english:  # even if it has no words
        return 100.0
    scorer = _build_scorer(is_english)
    scores = (scorer.score(each, answer)["rougeL"].fmeasure for each in references)
    return 100.0 * max(scores, default=0)


@cache
def _build_scorer(is_english: bool) -> Any:
    """Return rouge-score's scorer, with its own tokenizer for English and ours for any script."""
    from rouge_score import rouge_scorer, tokenizers

    tokenizer = tokenizers.DefaultTokenizer(use_stemmer=True)
    if not is_english:
        tokenizer = _AnyScriptTokenizer(tokenizer)
    return rouge_scorer.RougeScorer(["rougeL"], tokenizer=tokenizer)


class _AnyScriptTokenizer:
    """Its words are runs of letters, marks and digits, or single characters of unspaced scripts."""

    def __init__(self, english: Any) -> None:
        self._english = english

    def tokenize(self, text: str) -> list[str]:
        """Return the words of a text in lower case, with ASCII words stemmed as usual."""
        text = unicodedata.normalize("NFKC", text).casefold()
        kept = "".join(_keep_or_blank(character) for character in text)
        return [self._stem(word) for word in _UNSPACED.sub(r" \1 ", kept).split()]

    def _stem(self, word: str) -> str:
        if word.isascii():
            return self._english.tokenize(word)[0]
        return word


def _keep_or_blank(character: str) -> str:
    """Return a letter, a mark or a digit as it is, and anything else as a space."""
    if unicodedata.category(character)[0] in "LMN":
        return character
    return " "
