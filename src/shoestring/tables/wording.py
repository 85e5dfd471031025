"""How a multiple-choice question is put to a model: a context, and the texts that may follow it."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_BLANK = re.compile(r"(?<![\w)\]}])_+(?![\w{])", re.ASCII)  # but not a_b or LaTeX's }_{
_LAST_WORD = re.compile(r"(?<!\S)\S*\Z")
_CONNECTIVES = {"cause": "because", "effect": "therefore"}


class Parts(NamedTuple):
    """A question as its row has it."""

    passages: list[str]
    question: str  # empty if the table has none
    choices: list[str]


class Wording(NamedTuple):
    """A question as the model reads it."""

    context: str
    continuations: list[str]  # one for each choice
    change: str = ""  # what was done, beyond putting the parts one after another


def word_questions(questions: Sequence[Parts], is_yes_or_no: bool) -> list[Wording]:
    """Return each question's context and continuations, and say how any were reworded."""
    all_have_blanks = all(_has_one_blank(parts.question) for parts in questions)
    wordings = []
    for parts in questions:
        # Among other questions, one that ends with a question mark may ask about an underscore.
        is_cloze = _has_one_blank(parts.question) and not parts.question.rstrip().endswith("?")
        if is_yes_or_no:
            wordings.append(_ask_yes_or_no(parts))
        elif parts.passages and parts.question.strip().lower() in _CONNECTIVES:
            wordings.append(_connect_cause_and_effect(parts))
        elif all_have_blanks or is_cloze:
            wordings.append(_fill_blank(parts))
        else:
            context = "\n".join(filter(None, [*parts.passages, parts.question]))
            wordings.append(Wording(context, parts.choices))
    for change, count in Counter(each.change for each in wordings if each.change).items():
        log.info(f"In {counted(count, 'question')}, {change}.")
    return wordings


def _has_one_blank(text: str) -> bool:
    return len(_BLANK.findall(text)) == 1


def _fill_blank(parts: Parts) -> Wording:
    """Put each choice in the question's blank, as in WinoGrande. The context ends at a space."""
    before, after = _BLANK.split(parts.question)
    start = _LAST_WORD.sub("", before, count=1)
    attached = before.removeprefix(start)  # such as an opening quotation mark
    continuations = [f"{attached}{choice}{after}" for choice in parts.choices]
    return Wording(
        "\n".join([*parts.passages, start]), continuations, "each choice fills the blank"
    )


def _connect_cause_and_effect(parts: Parts) -> Wording:
    """Make one sentence of COPA's premise and each choice, with "because" or "therefore"."""
    premise = "\n".join(parts.passages).rstrip().removesuffix(".")
    connective = _CONNECTIVES[parts.question.strip().lower()]
    continuations = [_begin_in_lower_case(choice) for choice in parts.choices]
    change = f"the word '{connective}' joins the premise and each choice"
    return Wording(f"{premise} {connective}", continuations, change)


def _begin_in_lower_case(sentence: str) -> str:
    if re.match(r"I\b", sentence):
        return sentence
    return sentence[0].lower() + sentence[1:]


def _ask_yes_or_no(parts: Parts) -> Wording:
    """Ask for an answer after the question, since "yes" and "no" do not continue it."""
    question = parts.question.rstrip()
    if question[-1].isalnum():  # BoolQ leaves out the question mark
        question += "?"
    context = "\n".join([*parts.passages, f"Question: {question}", "Answer:"])
    change = "'yes' and 'no' are the choices, after 'Question: …' and 'Answer:'"
    return Wording(context, parts.choices, change)
