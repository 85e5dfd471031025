"""The rules for learning rates, warm-up and regularization."""

import math

from shoestring.objectives.base import objective_spec
from shoestring.optim.base import ADAMW_LR
from shoestring.optim.build import optimizer_spec
from shoestring.settings.designs import DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.schema import Settings
from shoestring.settings.validators import FACTORS
from shoestring.utils.units import clamp, rounded

_UNIT_TABLES = ("speedrun", "fan_in", "t5")  # first weights whose table has a deviation of 1
_CONTINUED = 0.1  # of a fresh model's rate
NANOCHAT_WIDTH, NANOCHAT_BATCH = 768, 2**19  # at which it was tuned, in tokens per update


def suits_nanochat(chosen: Flat, asked: Settings) -> bool:
    """Tell whether a run is of the kind that nanochat measured, whose rules a large one follows."""
    return _is_speedrun(chosen, asked) and objective_spec(asked).token_head


def _is_speedrun(chosen: Flat, asked: Settings) -> bool:
    is_fresh = chosen["model.init"] == "speedrun" and not asked.from_model
    return is_fresh and optimizer_spec(asked.optimizer).spectral


def rates(chosen: Flat, steps: float, asked: Settings, is_large: bool) -> Flat:
    optimizer, design, width = asked.optimizer, DESIGNS[asked.model.design], chosen["model.width"]
    spec = optimizer_spec(optimizer)
    narrowness = 128 / width
    adam = 0.003 * min(2, narrowness**0.75)  # a matrix's rate falls as it gets wider
    adam /= 3 if design.has("post_norm") else 1
    # The rates of the other roles under AdamW. Published designs use one rate for all.
    roles = {"embedding": adam, "head": adam, "vector": adam}
    if chosen["model.init"] in _UNIT_TABLES and not asked.from_model:
        roles = {"embedding": 0.4, "head": 0.009 * narrowness**0.5, "vector": 0.01}
        if is_large:
            by_width = math.sqrt(NANOCHAT_WIDTH / width)
            roles |= {"embedding": 0.2 * by_width, "head": 0.004 * by_width}
        if design.has("tied"):
            roles["embedding"] = roles["head"]
        elif asked.model.spelling:  # a token's vector then moves with several rows
            roles |= {"embedding": 0.16, "head": 0.005 * narrowness**0.5}
    if spec.relative(optimizer):
        lr = (spec.relative_lr or spec.lr) * max(1, 768 / width) ** spec.width_power
        lr /= optimizer.lookahead_share if optimizer.lookahead else 1
        scales = {
            "embedding": 1,
            "head": 1,
            "vector": adam / lr if spec.plain_vectors(optimizer) else 1,
        }
    elif spec.spectral:  # the rate holds for any width, but goes by the size of the weights
        lr = spec.lr if chosen["model.init"] in _UNIT_TABLES else spec.lr / 4
        scales = {role: rate / lr for role, rate in roles.items()}
    else:
        lr = adam * ((spec.pretraining_lr or spec.lr) / ADAMW_LR)
        scales = {role: rate / adam for role, rate in roles.items()}
    if is_large:  # a narrower model takes the same rates at a smaller batch, as in our sweeps
        usual_batch = NANOCHAT_BATCH * min(1, width / NANOCHAT_WIDTH) ** 2
        lr *= math.sqrt(chosen["batch.size"] * chosen["data.length"] / usual_batch)
    schedule = _schedule(chosen, steps, asked, is_large)
    if "rsqrt_decay" in asked.schedule.name.split("*"):  # whose peak is 1/√W
        lr *= math.sqrt((schedule | chosen)["schedule.warmup_steps"])
    return {
        **spec.defaults(),
        **({"optimizer.beta2": 0.95} if is_large else {}),
        "optimizer.lr": rounded(lr * (_CONTINUED if asked.from_model else 1)),
        **{f"optimizer.{role}_scale": rounded(scale) for role, scale in scales.items()},
        **schedule,
    }


def regularization(
    chosen: Flat, steps: float, epochs: float, asked: Settings, is_large: bool
) -> Flat:
    """Dropout and weight decay. Weights that decay within an epoch cannot memorize the text."""
    repeats_per_step = max(0, epochs - 1) / steps
    matrix_rate = chosen["optimizer.lr"]
    for_matrices = for_head = min(0.1, 0.05 * (1000 / steps) ** 0.5)
    for_embedding = 0.0
    if is_large:  # it holds rate × decay × updates the same at any size
        for_matrices, for_head, for_embedding = 3.5 / max(35, matrix_rate * steps), 0.01, 0.001
    head_rate, table_rate = (
        matrix_rate * chosen[f"optimizer.{role}_scale"] for role in ("head", "embedding")
    )

    def decay(decay_per_epoch: float, rate: float, least: float) -> float:
        shrink_per_step = min(decay_per_epoch * repeats_per_step, steps / 4000, 0.15)
        return rounded(least + (shrink_per_step / rate if rate else 0))

    dropout = round(min(0.3, 0.05 * math.log2(epochs / 2)), 2) if epochs > 5 else 0.0
    is_masked = objective_spec(asked).sizing.target_share < 1
    if is_masked and _is_speedrun(chosen, asked) and asked.data.rules > 1:
        dropout = 0.0  # fresh masks do its work
    head_decay = embedding_decay = 3.0
    if chosen.get("objective.rename"):  # which does much of their work
        dropout = round(clamp(0, 0.07 * math.log2(epochs / 10), 0.35), 2)
        head_decay = clamp(1, 3 * (chosen["data.vocab_size"] / 16_384) ** 0.4, 3)
        if not DESIGNS[asked.model.design].bigrams:  # a table of pairs can memorize any text
            embedding_decay = head_decay
    if chosen.get("from_model"):  # weight decay would erase what it knows
        return {"model.dropout": dropout}
    decays = {
        "optimizer.weight_decay": decay(0.4, matrix_rate, for_matrices),
        "optimizer.head_decay": decay(head_decay, head_rate, for_head),
    }
    if chosen["model.init"] == "speedrun":
        decays["optimizer.embedding_decay"] = decay(embedding_decay, table_rate, for_embedding)
    return {"model.dropout": dropout} | ({} if "optimizer.weight_decay" in chosen else decays)


def _schedule(chosen: Flat, steps: float, asked: Settings, is_large: bool) -> Flat:
    name = asked.schedule.name
    if _is_speedrun(chosen, asked) and name != "inverse_root":
        warmup = rounded(min(0.1, 40 / steps)) if is_large else 0.0
    else:
        warmup = rounded(clamp(0.01, 200 / steps, 0.1))
    if is_large and name == "trapezoid":
        return {"schedule.warmup": warmup, "schedule.cooldown": 0.65}
    if name.split("*")[0] not in (*FACTORS, "t5_legacy"):
        return {"schedule.warmup": warmup} | ({"schedule.cooldown": 0.1} if "root" in name else {})
    total = chosen.get("schedule.steps") or max(1, round(steps))
    warmup = chosen.get("schedule.warmup") or max(warmup, 0.01)
    warmup_steps = chosen.get("schedule.warmup_steps", max(1, round(warmup * total)))
    return {
        "schedule.warmup": min(1.0, warmup_steps / total),
        "schedule.steps": total,
        "schedule.warmup_steps": warmup_steps,
        "schedule.decay_steps": max(1, total - warmup_steps),
        "schedule.decay_every": max(1, total // 5),
    }
