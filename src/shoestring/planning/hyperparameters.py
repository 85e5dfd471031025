"""The rules for the schedule, the learning rates and the regularization of pretraining.

Each takes settings in which the groups before it are decided. `follows_nanochat` is true for a
large run of the kind that nanochat measured. docs/sizing.md gives the sweeps.
"""

import math
from dataclasses import replace

from shoestring.objectives.base import objective_spec
from shoestring.optim.base import ADAMW_LR
from shoestring.optim.build import optimizer_spec
from shoestring.planning.choices import DecayChoices, RateChoices, RoleRates, ScheduleChoices
from shoestring.planning.first_rules import select_rules
from shoestring.planning.short_text import WHOLE_WORDS
from shoestring.settings.designs import DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.settings.validators import FACTORS, LARGEST, SMALLEST
from shoestring.utils.units import clamp, rounded

BERT_WIDTH = 768  # for which the optimizers' usual rates hold
NANOCHAT_WIDTH = 768  # at which it was tuned
NANOCHAT_BATCH = 2**19  # tokens per update, at that width
_SWEPT_WIDTH = 128  # at which our own rates were tuned
_UNIT_TABLES = (
    "speedrun",
    "fan_in",
    "local",
    "t5",
)  # first weights whose table has a deviation of 1
_CONTINUED = 0.1  # of a new model's rate


def suits_nanochat(settings: Settings) -> bool:
    """Tell whether a run is of the kind that nanochat measured, whose rules a large one follows."""
    return _is_speedrun(settings) and objective_spec(settings).token_head


def _is_speedrun(settings: Settings) -> bool:
    """Tell whether a new model starts from `speedrun` weights, under an optimizer like Muon."""
    is_new = settings.model.init == "speedrun" and not settings.from_model
    return is_new and optimizer_spec(settings.optimizer).spectral


def choose_schedule(
    request: Request, steps: float, learning_share: float, follows_nanochat: bool
) -> ScheduleChoices:
    """Choose the warm-up and the cool-down of a run of that many updates."""
    settings = request.settings
    schedule = settings.schedule
    warmup = _choose_warmup(settings, steps, follows_nanochat)
    if schedule.name.split("*")[0] in (*FACTORS, "t5_legacy"):
        return _choose_step_counts(request, steps, warmup)
    chosen = ScheduleChoices(warmup)
    if "root" in schedule.name:
        return replace(chosen, cooldown=0.1)
    if schedule.name != "trapezoid" or request.may_spend_little:
        return chosen
    if learning_share < 1:  # a slower cool-down would only fit the text more closely
        return replace(chosen, cooldown=rounded(learning_share * schedule.cooldown))
    if follows_nanochat:
        return replace(chosen, cooldown=0.65)
    return chosen


def _choose_warmup(settings: Settings, steps: float, follows_nanochat: bool) -> float:
    if not _is_speedrun(settings) or settings.schedule.name == "inverse_root":
        return rounded(clamp(0.01, 200 / steps, 0.1))
    if follows_nanochat:
        return rounded(min(0.1, 40 / steps))
    return 0.0


def _choose_step_counts(request: Request, steps: float, warmup: float) -> ScheduleChoices:
    """Choose the lengths of the phases of a schedule that counts updates."""
    schedule = request.settings.schedule
    total = schedule.steps or max(1, round(steps))
    warmup_steps = schedule.warmup_steps
    if request.is_open("schedule.warmup_steps"):
        share = schedule.warmup or max(warmup, 0.01)
        warmup_steps = max(1, round(share * total))
    return ScheduleChoices(
        warmup=min(1.0, warmup_steps / total),
        steps=total,
        warmup_steps=warmup_steps,
        decay_steps=max(1, total - warmup_steps),
        decay_every=max(1, total // 5),
    )


def choose_optimizer_constants(settings: Settings, follows_nanochat: bool) -> Flat:
    """Return the optimizer's usual betas, epsilon and rate. `choose_rates` replaces the rate."""
    constants = optimizer_spec(settings.optimizer).defaults()
    if follows_nanochat:
        constants["optimizer.beta2"] = 0.95
    return constants


def choose_rates(settings: Settings, follows_nanochat: bool) -> RateChoices:
    """Choose the learning rate of each role of weight."""
    optimizer = settings.optimizer
    spec = optimizer_spec(optimizer)
    adam_lr = _choose_adam_rate(settings)
    roles = _choose_role_rates(settings, adam_lr, follows_nanochat)
    if spec.relative(optimizer):
        narrowness = max(1, BERT_WIDTH / settings.model.width)
        lr = (spec.relative_lr or spec.lr) * narrowness**spec.width_power
        if optimizer.lookahead:
            lr /= optimizer.lookahead_share
        vector_lr = adam_lr if spec.plain_vectors(optimizer) else lr
        roles = RoleRates(embedding=lr, head=lr, vector=vector_lr)
        if _starts_local(settings):
            lr, roles = _adapt_to_local(lr, settings)
        unit = lr
    elif spec.spectral:  # the rate holds for any width, but goes by the size of the weights
        lr = spec.lr if settings.model.init in _UNIT_TABLES else spec.lr / 4
        unit = lr
    else:
        lr = adam_lr * ((spec.pretraining_lr or spec.lr) / ADAMW_LR)
        unit = adam_lr
    return RateChoices.from_roles(_adapt_rate(lr, settings, follows_nanochat), roles, unit)


def _starts_local(settings: Settings) -> bool:
    return settings.model.init == "local" and not settings.from_model


def _adapt_to_local(lr: float, settings: Settings) -> tuple[float, RoleRates]:
    """Return lower relative rates. The usual ones erase the first weights before they are used."""
    if settings.model.family_spec.has_decoder:
        return lr / 4, RoleRates(embedding=0.75 * lr, head=lr, vector=lr / 8)
    lr /= 3
    vector = lr
    if settings.optimizer.lookahead:
        vector *= settings.optimizer.lookahead_share
    return lr, RoleRates(embedding=1.3 * lr, head=lr, vector=vector)


def _choose_adam_rate(settings: Settings) -> float:
    """Return the rate of the block matrices under AdamW. It falls as they get wider."""
    lr = 0.003 * min(2, (_SWEPT_WIDTH / settings.model.width) ** 0.75)
    if DESIGNS[settings.model.design].has("post_norm"):
        return lr / 3
    return lr


def _choose_role_rates(settings: Settings, adam_lr: float, follows_nanochat: bool) -> RoleRates:
    """Return the other roles' rates under AdamW. Published designs use one rate for all."""
    model = settings.model
    if settings.from_model or model.init not in _UNIT_TABLES:
        return RoleRates(adam_lr, adam_lr, adam_lr)
    narrowness = _SWEPT_WIDTH / model.width
    rates = RoleRates(embedding=0.4, head=0.009 * narrowness**0.5, vector=0.01)
    if follows_nanochat:
        by_width = math.sqrt(NANOCHAT_WIDTH / model.width)
        rates = rates._replace(embedding=0.2 * by_width, head=0.004 * by_width)
    if model.init == "local":
        rates = rates._replace(vector=0.002)
    if DESIGNS[model.design].has("tied"):
        return rates._replace(embedding=rates.head)
    if model.spelling:  # a token's vector then moves with several rows
        return rates._replace(embedding=0.16, head=0.005 * narrowness**0.5)
    return rates


def _adapt_rate(lr: float, settings: Settings, follows_nanochat: bool) -> float:
    """Scale the peak rate for the batch, for the schedule, and for a model that is trained."""
    if follows_nanochat:  # a narrower model takes the same rates at a smaller batch
        usual_batch = NANOCHAT_BATCH * min(1, settings.model.width / NANOCHAT_WIDTH) ** 2
        lr *= math.sqrt(settings.batch.size * settings.data.length / usual_batch)
    if "rsqrt_decay" in settings.schedule.name.split("*"):  # whose peak is 1/√W
        lr *= math.sqrt(settings.schedule.warmup_steps)
    if settings.from_model:
        lr *= _CONTINUED
    return lr


def choose_dropout(settings: Settings, epochs: float) -> float:
    """Choose the dropout for that many passes over the text."""
    if settings.objective.rename:  # which does much of its work
        return round(clamp(0, 0.07 * math.log2(epochs / 10), 0.35), 2)
    is_masked = objective_spec(settings).sizing.target_share < 1
    if is_masked and _is_speedrun(settings) and select_rules(settings).masks_replace_dropout:
        return 0.0
    if epochs <= 5:
        return 0.0
    return round(min(0.3, 0.05 * math.log2(epochs / 2)), 2)


def choose_decays(
    request: Request, steps: float, epochs: float, follows_nanochat: bool
) -> DecayChoices:
    """Choose weight decay. Weights that decay within an epoch cannot memorize the text."""
    settings = request.settings
    optimizer = settings.optimizer
    # Decay would erase what a trained model knows. A decay that is decided holds for all roles.
    if settings.from_model or not request.is_open("optimizer.weight_decay"):
        return DecayChoices()
    repeats_per_step = max(0, epochs - 1) / steps

    def add_decay_for_repeats(least: float, per_epoch: float, rate: float) -> float:
        decay = least
        if rate:
            shrink_per_step = min(per_epoch * repeats_per_step, steps / 4000, 0.15)
            decay += shrink_per_step / rate
        return _keep_in_range(rounded(decay))

    if follows_nanochat:  # it holds rate × decay × updates the same at any size
        matrix_least = 3.5 / max(35, optimizer.lr * steps)
        head_least = 0.01
        embedding_least = 0.001
    else:
        matrix_least = min(0.1, 0.05 * (1000 / steps) ** 0.5)
        head_least = matrix_least
        embedding_least = 0.0
    head_per_epoch, embedding_per_epoch = _choose_table_decays_per_epoch(settings)
    head_rate = optimizer.lr * optimizer.head_scale
    decays = DecayChoices(
        weight_decay=add_decay_for_repeats(matrix_least, 0.4, optimizer.lr),
        head_decay=add_decay_for_repeats(head_least, head_per_epoch, head_rate),
    )
    if settings.model.init != "speedrun":
        return decays
    embedding_rate = optimizer.lr * optimizer.embedding_scale
    for_embedding = add_decay_for_repeats(embedding_least, embedding_per_epoch, embedding_rate)
    return replace(decays, embedding_decay=for_embedding)


def _choose_table_decays_per_epoch(settings: Settings) -> tuple[float, float]:
    """Return by how many powers of e the head and the embedding are to shrink in each epoch."""
    usual = 3.0
    if not settings.objective.rename:
        return usual, usual
    # Renaming does much of the work of decay.
    lighter = clamp(1, usual * (settings.data.vocab_size / WHOLE_WORDS) ** 0.4, usual)
    if DESIGNS[settings.model.design].bigrams:  # a table of pairs can memorize any text
        return lighter, usual
    return lighter, lighter


def _keep_in_range(decay: float) -> float:
    """Return the nearest decay that the settings allow. An extreme rate gives an extreme one."""
    if decay < SMALLEST:
        return 0.0
    return min(decay, LARGEST)
