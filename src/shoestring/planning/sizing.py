"""Budget in, model out. docs/sizing.md gives the sweeps and the laws behind each constant.

Every rule is a function of the text, and of the tokens that the run will read. That number is in
turn what the budget buys for the model that the rules give, so `size_run` solves for both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from shoestring.budget.flops import head_flops, row_flops
from shoestring.budget.plans import count_updates, sample_plans, samples_softmax
from shoestring.budget.stages import STUDENT_FLOPS, stage_at, teacher_share
from shoestring.events import UpdatePlan
from shoestring.objectives.base import Sizing, objective_spec, text_tokens
from shoestring.optim.build import optimizer_spec
from shoestring.planning import short_text
from shoestring.planning.hyperparameters import (
    NANOCHAT_BATCH,
    rates,
    regularization,
    suits_nanochat,
)
from shoestring.planning.memory import micro_batch_for, peak_memory
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS, Design
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.settings.usage import recording
from shoestring.settings.validators import LARGEST, SMALLEST
from shoestring.utils.units import clamp, power_of_two, rounded

Shape = tuple[int, int]  # width and layers
# Each has roughly 1.3 to 2 times the weights of the one before.
SHAPES = [
    (32, 1), (48, 1), (64, 1), (96, 1), (96, 2), (128, 2), (128, 3), (160, 3), (192, 4), (256, 4),
    (256, 6), (320, 6), (384, 7), (448, 8), (512, 8), (640, 10), (768, 12), (896, 14), (1024, 16),
    (1152, 18), (1280, 20), (1408, 22), (1536, 24), (1664, 26), (1792, 28), (2048, 32), (2560, 40),
    (3072, 48), (4096, 48),
]  # fmt: skip
_LARGE_WIDTH, _LARGE_WIDTH_ON_CPU = 256, 768  # from which the recipes drop their short cuts
_NANOCHAT_TOKENS = 1.3e9  # that it trains on at the size where it was tuned


@dataclass(frozen=True)
class Resources:
    """What a run has to work with, besides its budget."""

    corpus_tokens: float
    accelerators: int = 0
    flops_per_second: float = math.nan  # measured for wall budgets alone
    repetition_factor: float = 1.0  # a weighted mixture repeats some of its text sooner
    device_bytes: float = math.inf  # free on each accelerator
    precision: str = "bf16"  # on it
    novelty: float = 0.0  # the chance that a word of new text is not in the corpus


def size_run(request: Request, resources: Resources) -> Settings:
    """With the model that suits the budget, or else the largest that the device holds."""
    shapes = [*SHAPES]
    best = settings = _solve(request, resources, shapes)
    while not _fits(settings, resources):
        tokens = tokens_bought(settings, resources)
        shapes.pop()
        while shapes and not _fits(settings_for(tokens, request, resources, shapes), resources):
            shapes.pop()
        if not shapes:  # what is fixed is too large
            return best
        settings = _solve(request, resources, shapes)
    return settings


def _solve(request: Request, resources: Resources, shapes: Sequence[Shape]) -> Settings:
    """The settings for the most tokens that the budget can pay for under those same settings."""
    low, high = 10.0, 50.0  # powers of two
    while high - low > 0.02:
        middle = (low + high) / 2
        affordable = tokens_bought(settings_for(2**middle, request, resources, shapes), resources)
        low, high = (middle, high) if affordable >= 2**middle else (low, middle)
    return settings_for(2**low, request, resources, shapes)


def _fits(settings: Settings, resources: Resources) -> bool:
    return resources.device_bytes == math.inf or rows_that_fit(settings, resources) > 0


def rows_that_fit(
    settings: Settings, resources: Resources, config: Architecture | None = None
) -> int:
    """In one pass on each accelerator. Until `compile` is settled, the passes count as eager."""
    with recording(None):  # weighing a setting is not using it
        return micro_batch_for(
            settings,
            config or settings.architecture(),
            resources.device_bytes,
            precision=resources.precision,
            compiled=settings.compile == "true",
            processes=resources.accelerators,
        )


def device_memory(settings: Settings, resources: Resources, config: Architecture) -> float:
    """The bytes on each accelerator, at the run's own micro-batch."""
    return peak_memory(
        settings,
        config,
        min(settings.batch.micro, math.ceil(settings.batch.size / resources.accelerators)),
        precision=resources.precision,
        compiled=settings.compile == "true",
        processes=resources.accelerators,
    )


def with_micro_batch(
    settings: Settings, request: Request, resources: Resources, config: Architecture | None = None
) -> Settings:
    """As large as an accelerator's memory allows, unless it is fixed."""
    if not resources.accelerators or "batch.micro" in request.fixed:
        return settings
    return updated(settings, {"batch.micro": max(1, rows_that_fit(settings, resources, config))})


def tokens_bought(settings: Settings, resources: Resources) -> float:
    budget = settings.required_budget()
    if budget.unit in ("seconds", "flops"):
        rate = resources.flops_per_second if budget.unit == "seconds" else 1.0
        return budget.size * rate / mean_flops_per_token(settings)
    if budget.unit == "steps":
        return budget.size * _mean_update(settings)
    epoch = resources.corpus_tokens * settings.data.length / text_tokens(settings)
    return budget.size * (epoch if budget.unit == "epochs" else 1)


def _mean_update(settings: Settings) -> float:
    """Its tokens, where the budget is in steps or the batch keeps its size."""
    return settings.data.length * fmean(plan.rows for plan in sample_plans(settings, 20))


def _updates(settings: Settings, tokens: float) -> float:
    is_steady = not (settings.batch.ramp_until or settings.batch.accumulation)
    if is_steady or settings.required_budget().unit == "steps":
        return tokens / _mean_update(settings)
    return count_updates(settings, tokens)[0]


def settings_for(
    tokens: float, request: Request, resources: Resources, shapes: Sequence[Shape] = SHAPES
) -> Settings:
    """Each group of rules sees the choices before it, and gives way to whatever is fixed."""
    asked, text = request.settings, resources.corpus_tokens
    needs = objective_spec(asked).sizing
    epochs = tokens / text * resources.repetition_factor * needs.target_share
    teachers = request.fixed.get(
        "schedule.teachers", short_text.count_teachers(epochs, text, asked)
    )
    share = teacher_share(teachers)  # of the run, for which its batch and regularization are set
    useful = tokens * short_text.count_useful_epochs(epochs, text, asked) / epochs
    most_words = short_text.most_vocabulary(resources.novelty, text, asked)
    is_decoder, is_short = short_text.is_own_decoder(asked), text < short_text.SHORT_TOKENS
    if is_decoder and is_short:
        vocab_size = request.fixed.get("data.vocab_size", most_words)
        needs = short_text.adapt_to_vocabulary(needs, vocab_size, tokens)
    chosen = _model(useful, resources, request.fixed, needs, asked, shapes) | request.fixed
    large_width = _LARGE_WIDTH if resources.accelerators else _LARGE_WIDTH_ON_CPU
    is_large = chosen["model.width"] >= large_width
    is_plain = is_large or resources.accelerators > 0
    request = request.at_large_scale() if is_large else request
    if is_decoder and (is_short or not is_plain):
        request = short_text.add_copying(request, chosen, tokens, text)
    asked, chosen = request.settings, chosen | request.fixed
    if is_plain:  # sampling costs the host time, and changes shapes
        chosen.setdefault("softmax.sampled_until", 0.0)
    chosen = _data(useful, resources, needs, chosen, asked, most_words) | chosen
    is_nanochat = is_large and suits_nanochat(chosen, asked)
    learning = short_text.share_that_learns(share * epochs, text, asked)
    chosen = (
        _batch(learning * share * tokens, chosen, needs, resources, asked, is_nanochat) | chosen
    )
    chosen["schedule.teachers"] = teachers
    steps = share * _updates(request.filled(chosen), tokens)
    epochs *= share
    paced = rates(chosen, steps, asked, is_nanochat)
    if learning < 1:  # a slower cool-down would only fit the text more closely
        paced["schedule.cooldown"] = rounded(learning * asked.schedule.cooldown)
    chosen = paced | chosen
    chosen.setdefault("schedule.average", short_text.share_to_average(epochs, chosen, asked))
    decays = regularization(chosen, learning * steps, learning * epochs, asked, is_nanochat)
    # A decay is divided by its rate, which may be next to nothing, or huge.
    regularizers = {
        key: min(value, LARGEST) if value >= SMALLEST else 0.0 for key, value in decays.items()
    }
    return request.filled(regularizers | chosen)


def tokens_wanted(width: int, layers: int) -> float:
    """The tokens that a decoder of this shape is the best size for."""
    weights = layers * width * (4 * width + 3 * _feed_forward(width, DESIGNS["qwen3"]))
    swept = weights * clamp(20, 30 * (1e5 / weights) ** 0.15, 30)
    return min(swept, 12 * (weights + 32_768 * width))  # nanochat's ratio counts the head


def _data(
    tokens: float, resources: Resources, needs: Sizing, fixed: Flat, asked: Settings, most: float
) -> Flat:
    targets = tokens * needs.target_share
    vocab_size, uses = 16_384 if targets < 4e6 else 32_768.0, 32  # of an entry, on average
    if asked.optimizer.tables == "rows" and not resources.accelerators:  # an idle row costs nothing
        vocab_size, uses = 65_536, 16
    if fixed.get("softmax.sampled_until") == 0:  # every target then pays for the whole head
        vocab_size = clamp(4096, 4096 * (tokens / 4e6) ** 0.4, 32_768)
    length = clamp(needs.length, needs.length * (tokens / 3e7) ** 0.4, needs.longest)
    length = needs.longest if tokens >= 1e9 else length
    if fixed.get("objective.rename"):  # an epoch needs many rows, and an update several
        length = min(length, max(128, resources.corpus_tokens / 128))
    longest = (
        fixed.get("model.positions")
        if fixed.get("from_model") or fixed.get("model.config")
        else None
    )
    return {
        "data.vocab_size": power_of_two(
            max(512, min(vocab_size, most, resources.corpus_tokens / 16, targets / uses))
        ),
        "data.length": min(
            power_of_two(max(16, min(length, resources.corpus_tokens / 16))), longest or math.inf
        ),
    }


def _model(
    tokens: float,
    resources: Resources,
    fixed: Flat,
    needs: Sizing,
    asked: Settings,
    shapes: Sequence[Shape],
) -> Flat:
    def around_fixed(width: int, layers: int) -> Shape:
        width = max(width, needs.least_width)
        if "model.width" in fixed:
            width = fixed["model.width"]
            layers = min(layers, max(2, width // 32))
        elif "model.heads" in fixed:
            width += -width % (2 * fixed["model.heads"])
        return width, fixed.get("model.layers", max(layers, needs.least_layers))

    def misfit(config: Shape) -> float:
        return abs(math.log(needs.tokens_per_parameter * tokens_wanted(*config) / tokens))

    width, layers = min((around_fixed(*config) for config in shapes), key=misfit)
    design, head_width = DESIGNS[asked.model.design], 64 if width < 768 else 128
    is_causal = asked.model.family_spec.causal
    if width < _LARGE_WIDTH and (asked.model.spelling or not is_causal):
        head_width = 32 if width >= 64 else 16
    unit = 2 if width % 16 else 16  # whole vectors for the attention kernel
    divisors = (heads for heads in range(1, width // unit + 1) if width % (unit * heads) == 0)
    table = design.table_limit and clamp(min(width, 64), width // 2, design.table_limit)
    pairs = short_text.count_pair_rows(tokens, resources.corpus_tokens)
    return {
        "model.width": width,
        "model.layers": layers,
        "model.heads": min(divisors, key=lambda heads: abs(math.log(width / heads / head_width))),
        "model.feed_forward": _feed_forward(width, design),
        "model.embedding_width": table,
        "model.pair_rows": power_of_two(clamp(1024, pairs, 2**26 / width)),
        # A step that is a share of the weight would take long to leave zero.
        "model.init": "fan_in"
        if optimizer_spec(asked.optimizer).relative(asked.optimizer)
        else "speedrun",
    }


def _batch(
    tokens: float,
    chosen: Flat,
    needs: Sizing,
    resources: Resources,
    asked: Settings,
    is_nanochat: bool,
) -> Flat:
    length, table = chosen["data.length"], asked.batch.accumulation
    per_update = max(min(2048, tokens / 100), 0.58 * tokens**0.571)
    is_timed = asked.required_budget().unit == "seconds"
    has_large_tables = asked.model.spelling and chosen["data.vocab_size"] > 4096
    if is_timed and has_large_tables and asked.model.family_spec.causal and tokens > 1.5e6:
        per_update = max(per_update, min(8192, 1.5 * per_update))  # each also has a fixed cost
    # Under a budget of steps, a batch in proportion to the tokens would buy itself more of them.
    if is_nanochat and asked.required_budget().unit != "steps":
        ratio = tokens / _NANOCHAT_TOKENS  # a shorter run keeps its 2,500 updates
        per_update = max(per_update, NANOCHAT_BATCH * min(ratio, ratio**0.383))
    if table or asked.batch.ramp_until:
        per_update *= 2  # it is the size at the end
    if resources.accelerators and is_timed:
        per_update = max(per_update, 16_384 * resources.accelerators)  # less takes a GPU as long
    least_updates = 32 if chosen.get("objective.rename") else 16  # in an epoch
    per_update = min(per_update, 2**22, resources.corpus_tokens / least_updates)
    size = power_of_two(max(1, per_update / length))
    if table and "batch.micro" in chosen and asked.schedule.steps is None:
        size = chosen["batch.micro"] * table[-1][1]  # the table then counts micro-batches
    size = chosen.get("batch.size", size)
    # For a CPU. Activations take about 64 bytes per token, channel and layer: keep them under 4 GB.
    fitting = 2**26 / (chosen["model.width"] * chosen["model.layers"])
    # Sparse gradients are slow to accumulate, and dense ones gain from a pass that fits the cache.
    most_rows = max(
        1, int(min(fitting, 2**14 if asked.optimizer.tables == "rows" else 2**12)) // length
    )
    # Sampling pays while a group leaves most of the vocabulary out.
    targets = size * length * needs.target_share
    group = targets if resources.accelerators else min(targets, max(1024, targets / 8))
    is_sparse = group <= 2 * chosen["data.vocab_size"]
    return {
        "batch.size": size,
        "batch.micro": math.ceil(size / math.ceil(size / most_rows)),
        "batch.short_length": max(needs.shortest, length // 4),
        "batch.ramp_step": max(1, size // 4),
        "softmax.sampled_until": 1.0 if is_sparse else 0.0,
        "softmax.group": power_of_two(group) if group < targets else None,
        "softmax.negatives": power_of_two(max(64, group / 16)),
    }


def _feed_forward(width: int, design: Design) -> int:
    narrow, wide = design.feed_forward
    return width * (wide if width >= 512 else narrow)


def mean_flops_per_token(settings: Settings) -> float:
    """The average over a whole run, whose rows and head change with progress."""
    with recording(None):  # a run may take its architecture from a model instead
        config, plans = settings.architecture(), sample_plans(settings, 20)
    return sum(_flops_per_token(settings, config, plan) for plan in plans) / len(plans)


def _flops_per_token(settings: Settings, config: Architecture, plan: UpdatePlan) -> float:
    if own := objective_spec(settings).flops_per_token:
        return own(settings, config) * passes_per_update(settings)
    targets, rows = (
        objective_spec(settings).targets_per_row(settings, plan.length),
        float(config.vocab_size),
    )
    if samples_softmax(settings, plan.progress):
        in_update = targets * plan.rows * settings.data.length / plan.length
        in_group = in_update / math.ceil(in_update / (settings.softmax.group or in_update))
        distinct = 1 / (1 / (3 * in_group**0.75) + 1 / rows)  # Heaps' law, as measured on prose
        rows = min(rows, distinct + settings.softmax.negatives * (1 - distinct / rows))
    flops = row_flops(config, plan.length, round(targets)) + targets * head_flops(config, rows)
    if stage_at(settings.schedule, plan.progress).is_student:
        flops *= STUDENT_FLOPS
    return flops / plan.length * passes_per_update(settings)


def passes_per_update(settings: Settings) -> float:
    return 1 + optimizer_spec(settings.optimizer).extra_passes(settings.optimizer)
