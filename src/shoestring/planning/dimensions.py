"""The rules for the sizes of the model, the vocabulary, the rows and the batch.

docs/sizing.md gives the sweeps and the laws behind each constant.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shoestring.objectives.base import Sizing
from shoestring.optim.build import optimizer_spec
from shoestring.planning.choices import BatchChoices, DataChoices, ModelChoices, SoftmaxChoices
from shoestring.planning.cost import Resources
from shoestring.planning.hyperparameters import NANOCHAT_BATCH
from shoestring.planning.short_text import WHOLE_WORDS, count_pair_rows
from shoestring.settings.designs import DESIGNS, Design
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.utils.units import clamp, power_of_two


class Shape(NamedTuple):
    """A candidate size of model."""

    width: int
    layers: int


# Each has roughly 1.3 to 2 times the weights of the one before.
SHAPES = [Shape(width, layers) for width, layers in [
    (32, 1), (48, 1), (64, 1), (96, 1), (96, 2), (128, 2), (128, 3), (160, 3), (192, 4), (256, 4),
    (256, 6), (320, 6), (384, 7), (448, 8), (512, 8), (640, 10), (768, 12), (896, 14), (1024, 16),
    (1152, 18), (1280, 20), (1408, 22), (1536, 24), (1664, 26), (1792, 28), (2048, 32), (2560, 40),
    (3072, 48), (4096, 48),
]]  # fmt: skip
# The widths from which the recipes drop their short cuts.
LARGE_WIDTH = 256
LARGE_WIDTH_ON_CPU = 768
_USUAL_VOCABULARY = 32_768
_SMALL_VOCABULARY = 4096
_NANOCHAT_TOKENS = 1.3e9  # that it trains on at the size where it was tuned
_MOST_TOKENS_PER_UPDATE = 2**22
_LEAST_TOKENS_PER_GPU = 16_384  # in an update. Fewer take a GPU just as long
_MOST_PAIR_WEIGHTS = 2**26
_MOST_CPU_ACTIVATIONS = 2**26  # tokens × channels × layers. At about 64 bytes each, that is 4 GB


def choose_model(
    request: Request, resources: Resources, needs: Sizing, tokens: float, shapes: Sequence[Shape]
) -> ModelChoices:
    """Choose the model, from `shapes`, that learns the most from that many tokens."""
    settings = request.settings
    design = DESIGNS[settings.model.design]

    def misfit(shape: Shape) -> float:
        return abs(math.log(needs.tokens_per_parameter * count_ideal_tokens(shape) / tokens))

    width, layers = min((_adapt_shape(shape, request, needs) for shape in shapes), key=misfit)
    embedding_width = None
    if design.table_limit:
        embedding_width = int(clamp(min(width, 64), width // 2, design.table_limit))
    pair_rows = count_pair_rows(tokens, resources.corpus_tokens)
    # A step that is a share of the weight would take long to leave zero.
    has_relative_steps = optimizer_spec(settings.optimizer).relative(settings.optimizer)
    return ModelChoices(
        width=width,
        layers=layers,
        heads=_choose_heads(settings, width),
        feed_forward=_choose_feed_forward(width, design),
        embedding_width=embedding_width,
        pair_rows=power_of_two(clamp(1024, pair_rows, _MOST_PAIR_WEIGHTS / width)),
        init="fan_in" if has_relative_steps else "speedrun",
    )


def count_ideal_tokens(shape: Shape) -> float:
    """Return the number of tokens for which a decoder of this shape is the best size."""
    width, layers = shape
    weights = layers * width * (4 * width + 3 * _choose_feed_forward(width, DESIGNS["qwen3"]))
    by_our_sweeps = weights * clamp(20, 30 * (1e5 / weights) ** 0.15, 30)
    by_nanochat = 12 * (weights + _USUAL_VOCABULARY * width)  # its ratio counts the head
    return min(by_our_sweeps, by_nanochat)


def _adapt_shape(shape: Shape, request: Request, needs: Sizing) -> Shape:
    """Change a shape to suit the objective, and any width, heads or layers that are decided."""
    model = request.settings.model
    width = max(shape.width, needs.least_width)
    layers = shape.layers
    if not request.is_open("model.width"):
        width = model.width
        layers = min(layers, max(2, width // 32))
    elif not request.is_open("model.heads"):
        width += -width % (2 * model.heads)  # up to the next that splits into even heads
    if not request.is_open("model.layers"):
        return Shape(width, model.layers)
    if model.init == "local":  # one block finds the neighbours, and another uses them
        layers = max(layers, 2)
    return Shape(width, max(layers, needs.least_layers))


def _is_fast_recipe(settings: Settings) -> bool:
    """Tell whether the recipe is one of our own fast ones, and not a published design.

    They alone use subword embeddings, so a user who switches those off opts out of this rule too.
    """
    return settings.model.spelling


def _choose_heads(settings: Settings, width: int) -> int:
    """Return the number of heads that divides the width into parts nearest to the best size."""
    gains_by_narrow_heads = _is_fast_recipe(settings) or not settings.model.family_spec.causal
    if width >= 768:
        best_width = 128
    elif width >= LARGE_WIDTH or not gains_by_narrow_heads:
        best_width = 64
    elif settings.model.init == "local" and width < 128:  # which aims four heads
        best_width = 16
    elif width >= 64:
        best_width = 32
    else:
        best_width = 16
    unit = 16 if width % 16 == 0 else 2  # whole vectors for the attention kernel
    possible = [heads for heads in range(1, width // unit + 1) if width % (unit * heads) == 0]
    return min(possible, key=lambda heads: abs(math.log(width / heads / best_width)))


def _choose_feed_forward(width: int, design: Design) -> int:
    narrow_factor, wide_factor = design.feed_forward
    if width >= 512:
        return width * wide_factor
    return width * narrow_factor


def choose_data(
    request: Request, resources: Resources, needs: Sizing, tokens: float, most_vocabulary: float
) -> DataChoices:
    """Choose the size of the vocabulary and the length of a row."""
    vocab_size = min(_choose_vocabulary(request, resources, needs, tokens), most_vocabulary)
    return DataChoices(
        vocab_size=power_of_two(max(512, vocab_size)),
        length=_choose_length(request.settings, resources, needs, tokens),
    )


def _choose_vocabulary(
    request: Request, resources: Resources, needs: Sizing, tokens: float
) -> float:
    """Return the largest vocabulary that is worth its cost, and whose entries are used enough."""
    settings = request.settings
    targets = tokens * needs.target_share
    worthwhile: float = WHOLE_WORDS if targets < 4e6 else _USUAL_VOCABULARY
    least_uses = 32  # of an entry, on average
    if settings.optimizer.tables == "rows" and not resources.accelerators:
        worthwhile = 2 * _USUAL_VOCABULARY  # an idle row costs nothing
        least_uses = 16
    never_samples = not (request.is_open("softmax.sampled_until") or settings.softmax.sampled_until)
    if never_samples:  # every target then pays for the whole head
        growing = _SMALL_VOCABULARY * (tokens / 4e6) ** 0.4
        worthwhile = clamp(_SMALL_VOCABULARY, growing, _USUAL_VOCABULARY)
    return min(worthwhile, resources.corpus_tokens / 16, targets / least_uses)


def _choose_length(settings: Settings, resources: Resources, needs: Sizing, tokens: float) -> int:
    ideal = clamp(needs.length, needs.length * (tokens / 3e7) ** 0.4, needs.longest)
    if tokens >= 1e9:
        ideal = needs.longest
    if settings.objective.rename:  # an epoch needs many rows, and an update several
        ideal = min(ideal, max(128, resources.corpus_tokens / 128))
    length = power_of_two(max(16, min(ideal, resources.corpus_tokens / 16)))
    has_own_limit = settings.from_model or settings.model.config
    if has_own_limit and settings.model.positions:
        return min(length, settings.model.positions)
    return length


def choose_batch(
    request: Request, resources: Resources, needs: Sizing, tokens: float, follows_nanochat: bool
) -> BatchChoices:
    """Choose the rows of an update, and of a pass on a CPU, for a run of that many tokens."""
    settings = request.settings
    batch = settings.batch
    counts_micro_batches = (
        batch.accumulation and not request.is_open("batch.micro") and not settings.schedule.steps
    )
    if not request.is_open("batch.size"):
        size = batch.size
    elif counts_micro_batches:
        _, last_parts = batch.accumulation[-1]
        size = batch.micro * last_parts
    else:
        per_update = _choose_tokens_per_update(settings, resources, tokens, follows_nanochat)
        size = power_of_two(max(1, per_update / settings.data.length))
    passes = math.ceil(size / _count_rows_per_cpu_pass(settings))
    return BatchChoices(
        size=size,
        micro=math.ceil(size / passes),
        short_length=max(needs.shortest, settings.data.length // 4),
        ramp_step=max(1, size // 4),
    )


def _choose_tokens_per_update(
    settings: Settings, resources: Resources, tokens: float, follows_nanochat: bool
) -> float:
    unit = settings.required_budget().unit
    per_update = max(min(2048, tokens / 100), 0.58 * tokens**0.571)
    has_large_tables = _is_fast_recipe(settings) and settings.data.vocab_size > _SMALL_VOCABULARY
    is_long_decoder_run = settings.model.family_spec.causal and tokens > 1.5e6
    if unit == "seconds" and has_large_tables and is_long_decoder_run:
        per_update = max(per_update, min(8192, 1.5 * per_update))  # each also has a fixed cost
    # Under a budget of steps, a batch in proportion to the tokens would buy itself more of them.
    if follows_nanochat and unit != "steps":
        ratio = tokens / _NANOCHAT_TOKENS  # a shorter run keeps its 2,500 updates
        per_update = max(per_update, NANOCHAT_BATCH * min(ratio, ratio**0.383))
    if settings.batch.accumulation or settings.batch.ramp_until:
        per_update *= 2  # it is the size at the end
    if resources.accelerators and unit == "seconds":
        per_update = max(per_update, _LEAST_TOKENS_PER_GPU * resources.accelerators)
    least_updates_per_epoch = 32 if settings.objective.rename else 16
    by_corpus = resources.corpus_tokens / least_updates_per_epoch
    return min(per_update, _MOST_TOKENS_PER_UPDATE, by_corpus)


def _count_rows_per_cpu_pass(settings: Settings) -> int:
    by_memory = _MOST_CPU_ACTIVATIONS / (settings.model.width * settings.model.layers)
    # Sparse gradients are slow to accumulate, and dense ones gain from a pass that fits the cache.
    by_speed = 2**14 if settings.optimizer.tables == "rows" else 2**12
    return max(1, int(min(by_memory, by_speed)) // settings.data.length)


def choose_softmax(settings: Settings, resources: Resources, needs: Sizing) -> SoftmaxChoices:
    """Choose whether to sample the softmax. That pays while a group leaves most ids out."""
    targets = settings.batch.size * settings.data.length * needs.target_share
    in_group = targets
    if not resources.accelerators:
        in_group = min(targets, max(1024, targets / 8))
    is_sparse = in_group <= 2 * settings.data.vocab_size
    return SoftmaxChoices(
        sampled_until=1.0 if is_sparse else 0.0,
        group=power_of_two(in_group) if in_group < targets else None,
        negatives=power_of_two(max(64, in_group / 16)),
    )
