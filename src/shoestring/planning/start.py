"""The settings that follow from the model that pretraining starts with: trained, or the user's."""

from shoestring.errors import InputError
from shoestring.objectives.base import objective_spec
from shoestring.planning.own_model import read_configuration
from shoestring.planning.published import (
    inherit_model_sizes,
    objective_for,
    require_length_within,
    require_no_short_cuts,
    suggest_for_trained_model,
)
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS, STOCK_DESIGNS
from shoestring.settings.keys import Flat
from shoestring.settings.presets import read_recipe
from shoestring.settings.request import Request
from shoestring.settings.schema import LARGEST_VOCABULARY, SMALLEST_VOCABULARY, TOKENIZER_KINDS
from shoestring.store.load_model import require_token_head
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import clamp

_NO_SHORT_CUTS: Flat = {
    "optimizer.tables": "dense",
    "batch.short_until": 0,
    "softmax.sampled_until": 0,
    "objective.restart_every": None,
}
# Steps in proportion to each weight suit a model of any origin. The short cuts would harm it.
_FOR_TRAINED_MODEL = _NO_SHORT_CUTS | {
    "optimizer.name": "adamwscale",
    "objective.table_only": False,
}
_FOR_OWN_MODEL = _NO_SHORT_CUTS | {"model.spelling": False}


def resolve_for_trained_model(
    request: Request, config: Architecture, tokenizer: Tokenizer
) -> Request:
    """Return the request with the recipe and the sizes that continue the model of --from."""
    name = str(request.settings.from_model)
    usual_recipe = "embedder" if config.is_embedder else config.family_spec.recipe
    suggested: Flat = {"recipe": _choose_recipe(request, config, usual_recipe, name)}
    required = inherit_model_sizes(config, request)
    suggested |= _FOR_TRAINED_MODEL
    suggested |= suggest_for_trained_model(config, request)
    suggested |= objective_for(config, tokenizer)
    if not DESIGNS[config.design].sentence_order:
        suggested["objective.sentence_order"] = False
    request = request.rebase(suggested, required, "model")
    if config.head.labels or objective_spec(request.settings).token_head:
        require_token_head(config, name)
    return request


def resolve_for_new_model(request: Request) -> Request:
    """Return the request for random weights, with what follows from a model of the user's own."""
    settings = request.settings
    model = settings.model
    if settings.lora.rank:
        raise InputError("Setting lora.rank is for a trained model. Name one with --from.")
    if model.module or model.config:
        require_no_short_cuts(request, "this model is your own")
    if model.module:
        return _resolve_for_module(request)
    if model.config:
        return _resolve_for_configuration(request, model.config)
    if model.design in STOCK_DESIGNS.values():
        raise InputError(
            f"Setting model.design={model.design} is for a trained model. Name one with --from."
        )
    return request


def _resolve_for_module(request: Request) -> Request:
    if request.settings.model.family != "decoder":
        raise InputError("Setting model.module names a decoder. Leave out --recipe.")
    # Its table is taken to start as torch's does, with a deviation of 1.
    suggested = _FOR_OWN_MODEL | {"model.design": STOCK_DESIGNS["decoder"], "model.init": "fan_in"}
    return request.rebase(suggested, {}, "model")


def _resolve_for_configuration(request: Request, folder: str) -> Request:
    config = read_configuration(request.settings)
    required = inherit_model_sizes(config, request)
    suggested = _FOR_OWN_MODEL | {
        "recipe": _choose_recipe(request, config, config.family_spec.recipe, folder),
        "model.init": "normal",
        "model.dropout": config.dropout,
    }
    if request.settings.data.tokenizer in TOKENIZER_KINDS:
        vocab_size = clamp(SMALLEST_VOCABULARY, config.vocab_size, LARGEST_VOCABULARY)
        suggested["data.vocab_size"] = vocab_size
    return request.rebase(suggested, required, "model")


def _choose_recipe(request: Request, config: Architecture, usual: str, model_name: str) -> str:
    """Return the user's recipe or the usual one. Refuse a recipe or a length that cannot fit."""
    recipe = request.settings.recipe if request.is_given("recipe") else usual
    if DESIGNS[read_recipe(recipe)["model.design"]].family != config.family:
        raise InputError(
            f"The recipe {recipe} is for another family than {model_name}. Leave it out."
        )
    require_length_within(config.length, request, model_name)
    return recipe
