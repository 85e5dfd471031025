"""What changes in a plan that starts from a trained model: room for it, LoRA, and stock classes."""

from dataclasses import replace

from shoestring.devices import host_memory
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.models.base import Model
from shoestring.optim.build import optimizer_spec
from shoestring.planning.choices import RateChoices
from shoestring.planning.hyperparameters import BERT_WIDTH
from shoestring.planning.memory import count_block_weights, count_bytes_per_weight
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import STOCK_DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.store.load_model import open_model, outline, parameters_of
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import format_count, rounded

_MOST_LOGITS = 2**27  # in a pass: a stock class holds them all at once
_BYTES_SAVED = 2  # by a weight that stays in 16 bits
_LORA_RATE = 8e-4  # at BERT's width
_ONLY_IN_OUR_LAYERS = {  # with the value that does without
    "softmax.sampled_until": 0,
    "objective.table_only": False,
    "objective.sentence_order": False,
    "depth.policy": "fixed",
    "task.overlap": 0,
}


def open_starting_model(request: Request, hardware: Hardware) -> tuple[Model, Tokenizer]:
    """Load the model of --from. What its configuration rules out is refused before any download."""
    settings = request.settings
    name = str(settings.from_model)
    config = outline(name, settings)
    _require_room(name, config, settings, hardware)
    if config.origin.stock:
        reason = config.origin.stock["reason"]
        require_no_short_cuts(request, f"{name} runs in the classes of transformers: {reason}")
    return open_model(name, asked=settings)


def require_no_short_cuts(request: Request, why: str) -> None:
    """Refuse any setting that needs our own layers. `why` says why the model is not in them."""
    if key := request.find_conflict(_ONLY_IN_OUR_LAYERS):
        raise InputError(f"Setting {key} needs shoestring's own layers, and {why}. Leave it out.")


def require_length_within(longest: int, request: Request, model_name: str) -> None:
    """Refuse a data.length from the user that is more than the model takes."""
    if request.is_given("data.length") and request.settings.data.length > longest:
        raise InputError(f"Setting data.length: {model_name} takes {longest} tokens at most.")


def _require_room(name: str, config: Architecture, settings: Settings, hardware: Hardware) -> None:
    """Refuse a model whose weights, gradients and optimizer state cannot fit, and say what can."""
    if hardware.backend.shares_host_memory:
        place = "this machine"
        room = host_memory()
    else:
        place = "the GPU"
        room = hardware.backend.total_memory(hardware.device)
    moments = optimizer_spec(settings.optimizer).moments
    parameters = parameters_of(config)

    def count_bytes(has_lora: bool, is_sharded: bool) -> float:
        shards = hardware.group.world_size if is_sharded else 1
        size = parameters * count_bytes_per_weight(moments, has_lora) / shards
        if config.origin.is_narrow:
            size -= _BYTES_SAVED * count_block_weights(config) / shards
        return size

    has_lora = bool(settings.lora.rank)
    is_sharded = settings.parallel.strategy == "fsdp"
    needed = count_bytes(has_lora, is_sharded)
    if needed <= room:
        return
    problem = (
        f"Training {name}, of {format_count(parameters)} parameters, needs at least "
        f"{needed / 1e9:,.1f} GB of memory, and {place} allows {room / 1e9:,.1f} GB."
    )
    least = count_bytes(has_lora=True, is_sharded=True)
    remedies = {
        "--set parallel.strategy=fsdp": count_bytes(has_lora, is_sharded=True),
        "--set lora.rank=8": count_bytes(has_lora=True, is_sharded=is_sharded),
        "--set lora.rank=8 --set parallel.strategy=fsdp": least,
    }
    for flags, size in remedies.items():
        if size <= room:
            raise InputError(f"{problem} With {flags} it needs {size / 1e9:,.1f} GB.")
    raise InputError(
        f"{problem} Even with lora.rank=8 it needs {least / 1e9:,.1f} GB: choose a smaller model."
    )


def inherit_model_sizes(config: Architecture, request: Request) -> Flat:
    """Return the settings that an existing model decides. Refuse other values from the user."""
    settings = request.settings
    if settings.from_model:
        tokenizer = settings.from_model
    elif settings.model.config:
        tokenizer = settings.data.tokenizer
    else:
        tokenizer = "bpe"
    has_even_heads = config.heads * config.head_width == config.width
    inherited = {
        "model.design": config.design,
        "model.width": config.width,
        "model.layers": config.layers,
        "model.heads": config.heads,
        "model.feed_forward": config.feed_forward,
        "model.embedding_width": config.embedding_width,
        "model.head_width": None if has_even_heads else config.head_width,
        "model.positions": config.length,
        "model.size": "scaled",
        "data.tokenizer": tokenizer,
    }
    if key := request.find_conflict(inherited):
        name = settings.from_model or settings.model.config
        raise InputError(f"Setting {key} is decided by the model {name}. Leave it out.")
    return inherited


def suggest_for_trained_model(config: Architecture, request: Request) -> Flat:
    """Return a published model's own dropout and, under LoRA, the optimizer and its rate."""
    suggested: Flat = {}
    if config.origin.is_published:
        suggested["model.dropout"] = config.dropout
    if request.settings.lora.rank and not request.is_given("optimizer.name"):
        # Adapters start at zero, so their rate cannot go by their size.
        lr = rounded(_LORA_RATE * min(4, BERT_WIDTH / config.width) ** 0.75)
        suggested |= {"optimizer.name": "adamw"} | RateChoices(lr).as_flat()
    return suggested


def adapt_for_training(config: Architecture, settings: Settings) -> Architecture:
    """Return a trained model's architecture with the dropout and the adapters of a new run."""
    config = config.with_characters(None)  # it will see more
    config = replace(config, dropout=settings.model.dropout, hashed_dropout=False)
    return config.replace_origin(lora=settings.lora.record())


def objective_for(config: Architecture, tokenizer: Tokenizer) -> Flat:
    """Return another objective than the family's usual one, if the tokenizer does not suit that."""
    if config.decoder_layers and len(Vocabulary.of(tokenizer).sentinels) == 0:
        return {"objective.name": "text_infilling"}
    return {}


def rows_per_pass(config: Architecture, settings: Settings, keys: list[str]) -> Flat:
    """Return lower values for `keys`, where a stock class's logits would not fit otherwise.

    The keys are among `eval.batch` and `batch.micro`.
    """
    if not (config.origin.holds_logits and config.head.predicts_tokens):
        return {}
    rows = max(1, _MOST_LOGITS // (settings.data.length * config.vocab_size))
    current = {"eval.batch": settings.eval.batch, "batch.micro": settings.batch.micro}
    return {key: rows for key in keys if rows < current[key]}


def describe_training(settings: Settings, memory_bytes: float | None) -> str:
    """Return the plan's line on which weights are trained, in whose layers, and in what memory."""
    weights = "every weight"
    if settings.lora.rank:
        weights = f"LoRA of rank {settings.lora.rank}"
    layers = "shoestring's own layers"
    if settings.model.design in STOCK_DESIGNS.values():
        layers = "the classes of transformers"
    line = f"Training  {weights}, through {layers}"
    if memory_bytes:
        line += f", in about {max(memory_bytes / 1e9, 0.1):,.1f} GB of memory"
    return line
