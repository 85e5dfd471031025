"""Budget in, model out: the order of the sizing rules, and the search for a run's length.

Every rule is a function of the text, and of the tokens that the run will read. That number is in
turn what the budget buys for the model that the rules give, so `size_request` solves for both.
"""

import math
from collections.abc import Sequence

from shoestring.budget.stages import teacher_share
from shoestring.objectives.base import Sizing, objective_spec
from shoestring.planning import dimensions, hyperparameters, short_text
from shoestring.planning.cost import Resources, estimate_updates, tokens_bought
from shoestring.planning.dimensions import LARGE_WIDTH, LARGE_WIDTH_ON_CPU, SHAPES, Shape
from shoestring.planning.memory import count_fitting_rows
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings

# The search for a run's tokens, in powers of two.
_FEWEST_TOKENS = 10.0
_MOST_TOKENS = 50.0
_TOLERANCE = 0.02


def size_run(request: Request, resources: Resources) -> Settings:
    """Return the complete settings that `size_request` arrives at."""
    return size_request(request, resources).settings


def size_request(request: Request, resources: Resources) -> Request:
    """Fill the open settings for the model that suits the budget, or the largest that fits."""
    shapes = list(SHAPES)
    best = _solve(request, resources, shapes)
    sized = best
    while not _fits_device(sized, resources):
        tokens = tokens_bought(sized.settings, resources)
        shapes.pop()
        while shapes:
            if _fits_device(apply_rules(request, resources, tokens, shapes), resources):
                break
            shapes.pop()
        if not shapes:  # what is decided already is too large
            return best
        sized = _solve(request, resources, shapes)
    return sized


def _solve(request: Request, resources: Resources, shapes: Sequence[Shape]) -> Request:
    """Apply the rules for the most tokens that the budget can pay for under their own result."""
    low = _FEWEST_TOKENS
    high = _MOST_TOKENS
    while high - low > _TOLERANCE:
        middle = (low + high) / 2
        sized = apply_rules(request, resources, 2**middle, shapes)
        if tokens_bought(sized.settings, resources) >= 2**middle:
            low = middle
        else:
            high = middle
    return apply_rules(request, resources, 2**low, shapes)


def _fits_device(sized: Request, resources: Resources) -> bool:
    if resources.device_bytes == math.inf:
        return True
    return count_rows_per_pass(sized.settings, resources) > 0


def count_rows_per_pass(
    settings: Settings, resources: Resources, config: Architecture | None = None
) -> int:
    """Return the rows that fit in one pass on each accelerator, or 0 if not even one does.

    Until `compile` is decided, the passes count as eager.
    """
    return count_fitting_rows(
        settings,
        config or settings.architecture(),
        resources.device_bytes,
        precision=resources.precision,
        compiled=settings.compile == "true",
        processes=resources.accelerators,
    )


def fit_micro_batch(
    sized: Request, resources: Resources, config: Architecture | None = None
) -> Request:
    """Replace the sizing rules' micro-batch, which is for a CPU, by what an accelerator holds."""
    if not resources.accelerators or sized.decided_by["batch.micro"] != "sizing":
        return sized
    rows = count_rows_per_pass(sized.settings, resources, config)
    return sized.override({"batch.micro": max(1, rows)}, "hardware")


def apply_rules(
    request: Request, resources: Resources, tokens: float, shapes: Sequence[Shape] = SHAPES
) -> Request:
    """Fill the open settings for a run of that many tokens. Each rule sees the choices before."""
    settings = request.settings
    corpus_tokens = resources.corpus_tokens
    target_share = objective_spec(settings).sizing.target_share
    epochs = tokens / corpus_tokens * resources.repetition_factor * target_share
    useful_tokens = (
        tokens * short_text.count_useful_epochs(epochs, corpus_tokens, settings) / epochs
    )
    most_vocabulary = short_text.limit_vocabulary(resources.novelty, corpus_tokens, settings)
    needs = _find_needs(request, corpus_tokens, tokens, most_vocabulary)

    model = dimensions.choose_model(request, resources, needs, useful_tokens, shapes)
    teachers = 0
    if not request.may_spend_little:
        teachers = short_text.count_teachers(epochs, corpus_tokens, settings)
    request = request.fill(model.as_flat() | {"schedule.teachers": teachers}, "sizing")
    request = _choose_short_cuts(request, resources, tokens)
    data = dimensions.choose_data(request, resources, needs, useful_tokens, most_vocabulary)
    request = request.fill(data.as_flat(), "sizing")
    return _apply_training_rules(request, resources, needs, tokens, epochs)


def _find_needs(
    request: Request, corpus_tokens: float, tokens: float, most_vocabulary: float
) -> Sizing:
    """Return the objective's needs, adapted to the small vocabulary of a short text."""
    settings = request.settings
    needs = objective_spec(settings).sizing
    if not short_text.is_own_decoder(settings) or corpus_tokens >= short_text.SHORT_TOKENS:
        return needs
    if request.is_open("data.vocab_size"):
        return short_text.adapt_to_vocabulary(needs, most_vocabulary, tokens)
    return short_text.adapt_to_vocabulary(needs, settings.data.vocab_size, tokens)


def _is_large(settings: Settings, resources: Resources) -> bool:
    """Tell whether the model is too wide to gain by its recipe's short cuts."""
    if resources.accelerators:
        return settings.model.width >= LARGE_WIDTH
    return settings.model.width >= LARGE_WIDTH_ON_CPU


def _choose_short_cuts(request: Request, resources: Resources, tokens: float) -> Request:
    """Switch the tricks for small runs on or off, now that the model's size is known."""
    is_large = _is_large(request.settings, resources)
    is_small_on_cpu = not (is_large or resources.accelerators)
    is_short_text = resources.corpus_tokens < short_text.SHORT_TOKENS
    if is_large:
        request = request.drop_short_cuts()
    if short_text.is_own_decoder(request.settings) and (is_short_text or is_small_on_cpu):
        request = short_text.add_copying(request, tokens, resources.corpus_tokens)
    if is_small_on_cpu:
        return request
    # Sampling costs the host time, and changes shapes.
    return request.fill({"softmax.sampled_until": 0.0}, "sizing")


def _apply_training_rules(
    request: Request, resources: Resources, needs: Sizing, tokens: float, epochs: float
) -> Request:
    """Fill the batch, the schedule, the rates and the regularization, for a model and its data."""
    settings = request.settings
    follows_nanochat = _is_large(settings, resources) and hyperparameters.suits_nanochat(settings)
    # With teachers, each model trains for only a share of the run, and the rules are for that.
    model_share = teacher_share(settings.schedule.teachers)
    epochs *= model_share
    learning_share = short_text.estimate_learning_share(epochs, resources.corpus_tokens, settings)

    learning_tokens = learning_share * model_share * tokens
    batch = dimensions.choose_batch(request, resources, needs, learning_tokens, follows_nanochat)
    request = request.fill(batch.as_flat(), "sizing")

    steps = model_share * estimate_updates(request.settings, tokens)
    softmax = dimensions.choose_softmax(request.settings, resources, needs)
    schedule = hyperparameters.choose_schedule(request, steps, learning_share, follows_nanochat)
    request = request.fill(softmax.as_flat() | schedule.as_flat(), "sizing")

    constants = hyperparameters.choose_optimizer_constants(request.settings, follows_nanochat)
    rates = hyperparameters.choose_rates(request.settings, follows_nanochat)
    request = request.fill(constants | rates.as_flat(), "sizing")

    learning_epochs = learning_share * epochs
    learning_steps = learning_share * steps
    decays = hyperparameters.choose_decays(
        request, learning_steps, learning_epochs, follows_nanochat
    )
    regularizers = {
        "model.dropout": hyperparameters.choose_dropout(request.settings, learning_epochs),
        "schedule.average": short_text.choose_averaged_share(epochs, request.settings),
    }
    return request.fill(regularizers | decays.as_flat(), "sizing")
