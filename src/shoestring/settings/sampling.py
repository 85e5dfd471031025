"""How a model samples by default, and the limits of the flags that change it."""

from typing import Any

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.settings.validators import LARGEST, LARGEST_COUNT, SMALLEST, Limits

USUAL_TOP_K = 50  # as in transformers
# A small model that always takes the likeliest token repeats itself without end.
CHAT_SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": USUAL_TOP_K, "top_p": 0.9}
SAMPLING_LIMITS = {
    "--max-tokens": Limits(0, LARGEST_COUNT),
    "--temperature": Limits(SMALLEST, LARGEST, or_zero=True),
    "--top-k": Limits(0, LARGEST_COUNT),
    "--top-p": Limits(SMALLEST, 1),
    "--seed": Limits(0, LARGEST_COUNT),
}


def require_sampling(*numbers: float | None) -> None:
    """Refuse any of the sampling flags, in the order of `SAMPLING_LIMITS`, that is out of range."""
    for (flag, limits), number in zip(SAMPLING_LIMITS.items(), numbers, strict=True):
        if number is not None and number not in limits:
            raise InputError(f"{flag} must be {limits}.")


def describe_sampling(config: Architecture) -> dict[str, Any]:
    """Return how `chat` or `generate` samples from a model, as generation_config.json says it."""
    own = {key: value for key, value in config.origin.generation.items() if value is not None}
    stated = {key: own[key] for key in CHAT_SAMPLING if key in own}
    if own.get("do_sample"):  # what it leaves out is as in transformers
        return {"do_sample": True, "temperature": 1.0, "top_k": USUAL_TOP_K, "top_p": 1.0} | stated
    if "do_sample" in own or not config.causal:
        return {"do_sample": False}
    usual = {"temperature": config.family_spec.temperature, "top_k": USUAL_TOP_K, "top_p": 1.0}
    if config.origin.chat_template:
        usual = CHAT_SAMPLING
    stated.pop("temperature", None)  # which transformers too ignores without do_sample
    return {"do_sample": True} | usual | stated
