"""The rules for a text that is too short for its budget. docs/sizing.md gives their sweeps.

They were fitted by the loss on whole documents that a run never saw.
"""

import math

from shoestring.models.induction import can_hold_induction
from shoestring.objectives.base import Sizing, objective_spec
from shoestring.planning.first_rules import select_rules
from shoestring.settings.designs import DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.utils.units import clamp, rounded

USEFUL_EPOCHS = 16  # beyond these, each further pass adds less
SHORT_TOKENS = 2e6  # a text of fewer has so few names that a model learns them by heart
WHOLE_WORDS = 16_384  # a vocabulary from which most words are one token
MOST_TEACHERS = 8
_LATER_EPOCHS = 0.3  # they count for this power of their number
_DISTILLING_FROM = 0.7  # of `count_most_epochs`
_AVERAGING_EPOCHS = 6  # with fewer, the last weights are the best
_AVERAGED_COOLDOWN = 0.35  # the share of the cool-down that is averaged
_PROSE_NOVELTY = 0.033  # the chance of a new word, after 200,000 tokens of English prose
_LONG_ROW_TOKENS = 3e6  # from which a run that spells its words gains by rows of twice the length
# The least that repay an induction head.
_COPYING_WIDTH = 64
_COPYING_TOKENS = 2e5


def is_own_decoder(settings: Settings) -> bool:
    """Tell whether this is a new `gpt` or `gpt-max`, to which most of these rules were fitted."""
    model = settings.model
    is_new = not (settings.from_model or model.config or model.module)
    is_fast_decoder = DESIGNS[model.design].has("qk_norm")
    return is_new and is_fast_decoder and select_rules(settings).adapts_to_short_text


def count_most_epochs(corpus_tokens: float) -> float:
    """Return the passes over a text after which one model has nothing more to gain from it."""
    return 56 * max(1, corpus_tokens / 2e4) ** 0.25


def count_useful_epochs(epochs: float, corpus_tokens: float, settings: Settings) -> float:
    """Return the passes that the model's size is chosen for."""
    if epochs <= USEFUL_EPOCHS:
        return epochs
    if not is_own_decoder(settings):
        return USEFUL_EPOCHS
    later = min(epochs, count_most_epochs(corpus_tokens)) / USEFUL_EPOCHS
    return USEFUL_EPOCHS * later**_LATER_EPOCHS


def estimate_learning_share(epochs: float, corpus_tokens: float, settings: Settings) -> float:
    """Return the share of a run that gains anything. Its batch and cool-down are for that alone.

    The rest goes by at the peak rate, where weight decay undoes whatever the model memorizes.
    """
    if settings.from_model or not select_rules(settings).adapts_to_short_text:
        return 1
    if settings.schedule.name == "trapezoid" and objective_spec(settings).token_head:
        return min(1, count_most_epochs(corpus_tokens) / epochs)
    return 1


def choose_averaged_share(epochs: float, settings: Settings) -> float:
    """Return the share of a model's training, at its end, whose weights are averaged."""
    is_suited = is_own_decoder(settings) and settings.schedule.name == "trapezoid"
    if epochs < _AVERAGING_EPOCHS or not is_suited:
        return 0
    return rounded(_AVERAGED_COOLDOWN * settings.schedule.cooldown)


def count_teachers(epochs: float, corpus_tokens: float, settings: Settings) -> int:
    """Return how many models to train and distil, with time that one model could not use."""
    surplus = epochs / count_most_epochs(corpus_tokens)
    if surplus < _DISTILLING_FROM or not is_own_decoder(settings):
        return 0
    if settings.max_steps or settings.find_obstacle_to_teachers():
        return 0
    return round(clamp(2, 2 * surplus**0.6, MOST_TEACHERS))


def guess_novelty(corpus_tokens: float) -> float:
    """Guess the chance of a new word from a text's size, by Heaps' law as English prose has it."""
    return _PROSE_NOVELTY * (2e5 / corpus_tokens) ** 0.58


def limit_vocabulary(novelty: float, corpus_tokens: float, settings: Settings) -> float:
    """Return the largest vocabulary whose pieces are common enough to spell new words with."""
    if not (novelty and is_own_decoder(settings)):
        return math.inf
    by_words = 1800 * (_PROSE_NOVELTY / novelty) ** 1.2
    return max(512, by_words, corpus_tokens / 400)


def adapt_to_vocabulary(needs: Sizing, vocab_size: float, tokens: float) -> Sizing:
    """Give larger blocks and longer rows to a model that must spell its words."""
    tokens_per_word = clamp(1, math.sqrt(WHOLE_WORDS / vocab_size), 4)
    needs = needs._replace(tokens_per_parameter=needs.tokens_per_parameter / tokens_per_word)
    if tokens_per_word < 2 or tokens <= _COPYING_TOKENS:
        return needs
    needs = needs._replace(least_layers=2, least_width=_COPYING_WIDTH)
    if tokens > _LONG_ROW_TOKENS:
        return needs._replace(length=2 * needs.length)
    return needs


def count_pair_rows(tokens: float, corpus_tokens: float) -> float:
    """Return the rows for a table of token pairs. Over many epochs it only memorizes the text."""
    repeats = max(1, tokens / corpus_tokens / 4)
    return min(tokens / 4, corpus_tokens / 16) / repeats**3


def add_copying(request: Request, tokens: float, corpus_tokens: float) -> Request:
    """Give a decoder an induction head, and the more renaming the shorter its text is."""
    model = request.settings.model
    is_worthwhile = tokens > _COPYING_TOKENS and model.width >= _COPYING_WIDTH
    can_point = DESIGNS[model.design].has("pointer_width")
    if can_point:  # it gains only by the shared head, and only where text is short
        is_worthwhile = is_worthwhile and corpus_tokens < SHORT_TOKENS
    has_room = can_hold_induction(model.width, model.layers, model.heads, model.channels_per_head)
    has_induction = is_worthwhile and has_room
    if request.is_given("model.induction"):
        has_induction = model.induction
    rename = clamp(0, 0.2 * math.log(SHORT_TOKENS / corpus_tokens), 0.4)
    if can_point and is_worthwhile:  # it copies more readily
        rename /= 3
    elif not has_induction:
        rename = 0
    chosen: Flat = {"model.induction": has_induction, "objective.rename": round(rename, 2)}
    wants_short_rows = any(map(request.is_given, ("batch.short_length", "batch.length_ramp")))
    if (has_induction or rename) and not wants_short_rows:
        chosen["batch.short_until"] = 0  # short rows hold so little to copy that it is forgotten
    return request.suggest(chosen, "sizing")
