"""What changes in a plan that starts from a trained model: room for it, LoRA, and stock classes."""

from dataclasses import replace

from shoestring.devices import host_memory
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.models.base import Model
from shoestring.optim.build import optimizer_spec
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import STOCK_DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.settings.usage import recording
from shoestring.store.load_model import open_model, outline, parameters_of
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import format_count, rounded

_MOST_LOGITS = 2**27  # in a pass: a stock class holds them all at once
_ONLY_IN_OUR_LAYERS = {  # with the value that does without
    "softmax.sampled_until": 0,
    "objective.table_only": False,
    "objective.sentence_order": False,
    "depth.policy": "fixed",
    "task.probe": False,
    "task.overlap": 0,
}


def open_start(request: Request, hardware: Hardware) -> tuple[Model, Tokenizer]:
    """Whatever its configuration rules out is refused before its weights are fetched."""
    asked, name = request.settings, str(request.settings.from_model)
    config = outline(name, asked)
    with recording(None):
        _require_room(name, parameters_of(config), asked, hardware)
    if config.origin.stock:
        reason = config.origin.stock["reason"]
        require_plain(request, f"{name} runs in the classes of transformers: {reason}")
    return open_model(name, asked=asked)


def require_plain(request: Request, why: str) -> None:
    for key, neutral in _ONLY_IN_OUR_LAYERS.items():
        if request.given.get(key, neutral) != neutral:
            raise InputError(
                f"Setting {key} needs shoestring's own layers, and {why}. Leave it out."
            )


def _require_room(name: str, parameters: int, asked: Settings, hardware: Hardware) -> None:
    """For weights, gradients and optimizer state. Rows can always be passed one at a time."""
    processes, is_host = hardware.group.world_size, hardware.backend.shares_host_memory
    room = host_memory() if is_host else hardware.backend.total_memory(hardware.device)
    moments = optimizer_spec(asked.optimizer).moments

    def size(has_lora: bool, is_sharded: bool) -> float:
        return parameters * (4 if has_lora else 8 + 4 * moments) / (processes if is_sharded else 1)

    has_lora, is_sharded = bool(asked.lora.rank), asked.parallel.strategy == "fsdp"
    if size(has_lora, is_sharded) <= room:
        return
    remedies = {
        "--set parallel.strategy=fsdp": size(has_lora, True),
        "--set lora.rank=8": size(True, is_sharded),
        "--set lora.rank=8 --set parallel.strategy=fsdp": size(True, True),
    }
    remedy = next(
        (
            f"With {flags} it needs {need / 1e9:,.1f} GB."
            for flags, need in remedies.items()
            if need <= room
        ),
        f"Even with lora.rank=8 it needs {size(True, True) / 1e9:,.1f} GB: choose a smaller model.",
    )
    raise InputError(
        f"Training {name}, of {format_count(parameters)} parameters, needs at least "
        f"{size(has_lora, is_sharded) / 1e9:,.1f} GB of memory, and "
        f"{'this machine' if is_host else 'the GPU'} allows {room / 1e9:,.1f} GB. {remedy}"
    )


def kept_by(config: Architecture, request: Request) -> Flat:
    """A published model keeps its dropout. Adapters start at zero, so their rate is absolute."""
    chosen: Flat = {"model.dropout": config.dropout} if config.origin.is_published else {}
    if request.settings.lora.rank and "optimizer.name" not in request.given:
        lr = rounded(8e-4 * min(4, 768 / config.width) ** 0.75)
        scales = {f"optimizer.{role}_scale": 1.0 for role in ("embedding", "head", "vector")}
        chosen |= {"optimizer.name": "adamw", "optimizer.lr": lr, **scales}
    return {key: value for key, value in chosen.items() if key not in request.given}


def as_trained(config: Architecture, settings: Settings) -> Architecture:
    config = config.with_characters(None)  # it will see more
    dropout, lora = settings.model.dropout, settings.lora.record()
    return replace(config, dropout=dropout, hashed_dropout=False).replace_origin(lora=lora)


def objective_for(config: Architecture, tokenizer: Tokenizer) -> Flat:
    """Where the family's usual one does not suit the tokenizer."""
    lacks_sentinels = config.decoder_layers and not len(Vocabulary.of(tokenizer).sentinels)
    return {"objective.name": "text_infilling"} if lacks_sentinels else {}


def rows_per_pass(config: Architecture, settings: Settings, keys: list[str]) -> Flat:
    """Those of these settings that have to be lower, for a stock class's logits to fit."""
    if not (config.origin.holds_logits and config.head.predicts_tokens):
        return {}
    rows = max(1, _MOST_LOGITS // (settings.data.length * config.vocab_size))
    usual = {"eval.batch": settings.eval.batch, "batch.micro": settings.batch.micro}
    return {key: rows for key in keys if rows < usual[key]}


def describe_start(settings: Settings, memory_bytes: float | None) -> str:
    """A line of the plan."""
    is_stock, rank = settings.model.design in STOCK_DESIGNS.values(), settings.lora.rank
    whose = "the classes of transformers" if is_stock else "shoestring's own layers"
    memory = f", in about {max(memory_bytes / 1e9, 0.1):,.1f} GB of memory" if memory_bytes else ""
    return (
        f"Training  {f'LoRA of rank {rank}' if rank else 'every weight'}, through {whose}{memory}"
    )
