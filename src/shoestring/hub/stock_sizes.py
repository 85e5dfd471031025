"""The sizes of a plain transformer that costs as much as a given transformers class does."""

from typing import Any

from torch import nn

from shoestring.models.base import blocks_of
from shoestring.settings.architecture import Family

_USUAL_LENGTH = 2048  # of a model whose positions have no limit
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


def estimate_sizes(network: Any, family: Family) -> dict[str, Any]:
    """Return the fields of an `Architecture` that takes as many FLOPs as the network."""
    text_config = network.config.get_text_config()
    table = network.get_input_embeddings().weight
    width = getattr(text_config, "hidden_size", None) or table.shape[1]
    heads = getattr(text_config, "num_attention_heads", 1)
    if not isinstance(heads, int) or width % (2 * heads):
        heads = 1
    layers = getattr(text_config, "num_hidden_layers", None) or 1
    decoder_layers = 0
    if family == "seq2seq":
        decoder_layers = len(list(blocks_of(network.get_decoder())))

    # Whatever a token visits in the blocks, besides four square maps for each attention, is
    # counted as the two maps of a feed-forward layer.
    visited = sum(weight.numel() for weight in _list_block_weights(network))
    visited -= count_idle_weights(network)
    in_attention = 4 * width**2 * (layers + 2 * decoder_layers)
    feed_forward = round((visited - in_attention) / (2 * width * (layers + decoder_layers)))
    return {
        "vocab_size": len(table),
        "length": _find_context_length(network),
        "width": width,
        "layers": layers,
        "decoder_layers": decoder_layers,
        "heads": heads,
        "head_width": width // heads,
        "feed_forward": max(1, feed_forward),
        "gated": False,
        "tied": getattr(network.get_output_embeddings(), "weight", table) is table,
        "segments": getattr(text_config, "type_vocab_size", 0),
    }


def count_idle_weights(network: Any) -> int:
    """Count the weights of the experts that one token does not visit."""
    text_config = network.config.get_text_config()
    stated = [getattr(text_config, key, None) for key in _EXPERT_KEYS]
    experts = next((count for count in stated if count), 1)
    visited = getattr(text_config, "num_experts_per_tok", None) or experts
    in_experts = sum(
        weight.numel()
        for weight in _list_block_weights(network)
        if weight.ndim == 3 and len(weight) == experts
    )
    return round((1 - visited / experts) * in_experts)


def _list_block_weights(network: Any) -> list[nn.Parameter]:
    """Return the weights of all blocks, with any that they share listed once."""
    by_id = {id(weight): weight for block in blocks_of(network) for weight in block.parameters()}
    return list(by_id.values())


def _find_context_length(network: Any) -> int:
    text_config = network.config.get_text_config()
    stated = getattr(text_config, "max_position_embeddings", None)
    stated = stated or getattr(text_config, "max_seq_len", -1)
    for name, table in network.named_modules():  # RoBERTa's positions start after the pad id
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return min(stated, table.num_embeddings - table.padding_idx - 1)
    if stated > 0:
        return stated
    return _USUAL_LENGTH
