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
from shoestring.settings.designs import STOCK_DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.schema import SMALLEST_VOCABULARY, Settings
from shoestring.store.load_model import new_model
from shoestring.tokenizer.special_tokens import Vocabulary

log = logging.getLogger(__name__)

# Without the short cuts of our own layers, and at the rates for weights of the usual size.
PLAIN: Flat = {
    "model.spelling": False,
    "optimizer.tables": "dense",
    "batch.short_until": 0,
    "objective.restart_every": None,
    "softmax.sampled_until": 0,
}
_LONGEST_COUNTED = 256


def read_configuration(settings: Settings, **changes: object) -> Architecture:
    path = Path(str(settings.model.config)).expanduser()
    folder = path.parent if path.name == "config.json" else path
    if not (folder / "config.json").is_file():
        raise InputError(f"Setting model.config: {folder} has no config.json. Save one there.")
    stored = read_config(folder, str(folder)) | changes | {"architectures": None}
    # A run could not rebuild a class from the folder's own code once that has moved.
    return describe(folder, str(folder), "model.config names one", False, stored)


def configured_by(config: Architecture) -> Flat:
    """The settings that a configuration suggests, and the user may change."""
    vocab_size = min(max(config.vocab_size, SMALLEST_VOCABULARY), 2**20)
    suggested = {"data.vocab_size": vocab_size, "model.dropout": config.dropout}
    return PLAIN | suggested | {"recipe": config.family_spec.recipe, "model.init": "normal"}


def for_a_module(settings: Settings) -> Flat:
    """Its table is taken to start as torch's does, with a deviation of 1."""
    if settings.model.family != "decoder":
        raise InputError("Setting model.module names a decoder. Leave out --recipe.")
    return PLAIN | {"model.design": STOCK_DESIGNS["decoder"], "model.init": "fan_in"}


def own_architecture(settings: Settings, vocab: Vocabulary) -> Architecture:
    """Checked, and with its FLOPs counted."""
    if settings.model.module:
        config = settings.architecture(vocab.size).replace_origin(module=settings.model.module)
    else:
        ids = {"bos_token_id": vocab.end, "eos_token_id": vocab.end, "pad_token_id": vocab.pad}
        given = read_configuration(settings)
        ids |= {"decoder_start_token_id": vocab.pad} if given.decoder_layers else {}
        config = read_configuration(settings, vocab_size=vocab.size, **ids)
        config = replace(config, dropout=settings.model.dropout)
        sizes = f"{vocab.size:,} entries, instead of {given.vocab_size:,}"
        log.info(f"The configuration gets the tokenizer's special ids and its {sizes}.")
    length = min(settings.data.length, _LONGEST_COUNTED)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = new_model(config).eval()
        rows = torch.randint(config.vocab_size, (2, length))
        if config.origin.module:
            _require_sound(model, rows)
        counted = _flops(model, rows)
    return config.replace_origin(counted_flops=counted, module_parameters=parameter_count(model))


def _require_sound(model: Model, ids: Tensor) -> None:
    """With every weight disturbed, since one that starts at zero could hide a leak."""
    config, (rows, length) = model.config, ids.shape

    def logits(of: Tensor) -> Tensor:
        try:
            found = model(of)
        except Exception as error:  # it is the user's code
            if is_out_of_memory(error):
                raise
            raise fault(config, f"fails on ids of the shape {[*of.shape]}: {error!r}") from error
        shape = [*found.shape] if isinstance(found, Tensor) else type(found).__name__
        if shape != (wanted := [*of.shape, config.vocab_size]):
            remedy = f"Return one tensor of [rows, length, vocab_size] logits, here {wanted}"
            raise fault(config, f"returns the wrong shape: {shape}. {remedy}")
        return found

    with torch.no_grad():
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.add_(torch.randn_like(weight), alpha=0.05)
        whole = logits(ids)
        if not whole.isfinite().all():
            raise fault(config, "returns logits that are not finite")
        noise = (logits(ids) - whole).abs().max() + 1e-4 * whole.std()
        for cut in {1, length // 3 + 1, length - 1} - {0, length}:
            changed = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % config.vocab_size], dim=1)
            if (logits(changed) - whole)[:, :cut].abs().max() > 3 * noise:
                changes = f"its logits up to position {cut - 1} change with later ids"
                problem = f"can see future tokens: {changes}"
                raise fault(config, f"{problem}. Make its attention and pooling causal")
        logits(ids[: rows - 1, : max(1, length // 2)])  # as scoring and generating will ask


def _flops(model: Model, ids: Tensor) -> list[float]:
    """The factors of `length_terms`, from rows of a few lengths. The head is left out."""
    config, long = model.config, ids.shape[1]
    short = long // 2

    def counted(length: int, targets: int) -> float:
        decoder_ids = ids[:1, :targets] if targets else None
        # The counter does not know the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model.token_states(ids[:1, :length], decoder_ids=decoder_ids).states.sum().backward()
        head = (targets or length) * head_flops(config, config.vocab_size)
        return counter.get_total_flops() - head

    shapes = [(long, 0), (short, 0)]
    if config.decoder_layers:
        shapes = [*product((long, short, short // 2), (long, short, short // 2))]
    terms = np.array([length_terms(*shape) for shape in shapes], dtype=float)
    return np.linalg.lstsq(terms, [counted(*shape) for shape in shapes])[0].round(3).tolist()
