"""Planning for a researcher's own model: a transformers configuration, or a plain module."""

import logging
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from shoestring.budget.flops import head_flops, length_terms
from shoestring.errors import InputError, is_out_of_memory
from shoestring.hub.folder import read_config
from shoestring.hub.stock import describe
from shoestring.models.base import Model
from shoestring.models.embedding import parameter_count
from shoestring.models.user import fault
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.store.load_model import new_model
from shoestring.tokenizer.special_tokens import Vocabulary

log = logging.getLogger(__name__)

_LONGEST_COUNTED = 256  # tokens in the rows on which a model is checked and its FLOPs counted
_DISTURBANCE = 0.05  # the deviation of the noise that is added to each weight


def read_configuration(settings: Settings, **changes: object) -> Architecture:
    """Describe the model in the config.json that `model.config` names, with these changes to it."""
    folder = Path(str(settings.model.config)).expanduser()
    if folder.name == "config.json":
        folder = folder.parent
    if not (folder / "config.json").is_file():
        raise InputError(f"Setting model.config: {folder} has no config.json. Save one there.")
    stored = read_config(folder, str(folder)) | changes | {"architectures": None}
    # A run could not rebuild a class from the folder's own code once that has moved.
    return describe(folder, str(folder), "model.config names one", False, stored)


def describe_own_model(settings: Settings, vocab: Vocabulary) -> Architecture:
    """Build the user's model once, check it, and return its architecture with counted FLOPs."""
    if settings.model.module:
        config = settings.architecture(vocab.size).replace_origin(module=settings.model.module)
    else:
        config = _configure_for_vocabulary(settings, vocab)
    length = min(settings.data.length, _LONGEST_COUNTED)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = new_model(config).eval()
        ids = torch.randint(config.vocab_size, (2, length))
        if config.origin.module:
            _require_causal_decoder(model, ids)
        factors = _fit_flop_factors(model, ids)
    return config.replace_origin(counted_flops=factors, module_parameters=parameter_count(model))


def _configure_for_vocabulary(settings: Settings, vocab: Vocabulary) -> Architecture:
    """Describe the model of `model.config`, with the tokenizer's size and special ids."""
    original = read_configuration(settings)
    ids = {"bos_token_id": vocab.end, "eos_token_id": vocab.end, "pad_token_id": vocab.pad}
    if original.decoder_layers:
        ids["decoder_start_token_id"] = vocab.pad
    config = read_configuration(settings, vocab_size=vocab.size, **ids)
    sizes = f"{vocab.size:,} entries, instead of {original.vocab_size:,}"
    log.info(f"The configuration gets the tokenizer's special ids and its {sizes}.")
    return replace(config, dropout=settings.model.dropout)


@torch.no_grad()
def _require_causal_decoder(model: Model, ids: Tensor) -> None:
    """Refuse a module that fails, returns the wrong logits, or can see later tokens."""
    config = model.config
    rows, length = ids.shape
    for weight in model.parameters():  # one that starts at zero could hide a leak
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=_DISTURBANCE)
    logits = _compute_checked_logits(model, ids)
    if not logits.isfinite().all():
        raise fault(config, "returns logits that are not finite")
    noise = (_compute_checked_logits(model, ids) - logits).abs().max() + 1e-4 * logits.std()
    for cut in {1, length // 3 + 1, length - 1} - {0, length}:
        other_ending = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % config.vocab_size], dim=1)
        change = _compute_checked_logits(model, other_ending) - logits
        if change[:, :cut].abs().max() > 3 * noise:
            raise fault(
                config,
                f"can see future tokens: its logits up to position {cut - 1} change with later "
                "ids. Make its attention and pooling causal",
            )
    # Scoring and generating pass fewer and shorter rows.
    _compute_checked_logits(model, ids[: rows - 1, : max(1, length // 2)])


def _compute_checked_logits(model: Model, ids: Tensor) -> Tensor:
    """Run the user's module. An exception or a wrong shape becomes an error that names it."""
    config = model.config
    try:
        logits = model(ids)
    except Exception as error:  # it is the user's code
        if is_out_of_memory(error):
            raise
        raise fault(config, f"fails on ids of the shape {list(ids.shape)}: {error!r}") from error
    shape = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    wanted = [*ids.shape, config.vocab_size]
    if shape != wanted:
        remedy = f"Return one tensor of [rows, length, vocab_size] logits, here {wanted}"
        raise fault(config, f"returns the wrong shape: {shape}. {remedy}")
    return logits


def _fit_flop_factors(model: Model, ids: Tensor) -> list[float]:
    """Return the factors of `length_terms` that fit the FLOPs of rows of a few lengths."""
    long = ids.shape[1]
    short = long // 2
    shapes = [(long, 0), (short, 0)]
    if model.config.decoder_layers:
        lengths = (long, short, short // 2)
        shapes = list(product(lengths, lengths))
    terms = np.array([length_terms(length, targets) for length, targets in shapes], dtype=float)
    flops = [_count_flops(model, ids, length, targets) for length, targets in shapes]
    factors, *_ = np.linalg.lstsq(terms, flops)
    return factors.round(3).tolist()


def _count_flops(model: Model, ids: Tensor, length: int, targets: int) -> float:
    """Count the FLOPs of one row's forward and backward pass, without those of the head."""
    decoder_ids = ids[:1, :targets] if targets else None
    # The counter does not know the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.token_states(ids[:1, :length], decoder_ids=decoder_ids).states.sum().backward()
    head = (targets or length) * head_flops(model.config, model.config.vocab_size)
    return counter.get_total_flops() - head
