"""Qwen3 with a table of token pairs and a head that can copy. Load with trust_remote_code=True."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3ForCausalLM, Qwen3Model, Qwen3PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import CausalLMOutputWithPast

# Later releases of transformers have renamed it.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_TOKEN_PRIME = 1_000_003  # with the next, it hashes a pair of tokens
_PREVIOUS_PRIME = 7919
_PAIR_SCALE = 0.07
_SCORE_OFFSET = 6
_SCORE_LIMIT = 30
_LEAST_CHANCE = 1e-37


class GptMaxConfig(Qwen3Config):
    model_type = "gpt-max"


def _shift_right(x: Tensor) -> Tensor:
    """Return what stands one position earlier in each row, with zero at the first."""
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], dim=1)


class GptMaxModel(Qwen3Model):
    """Qwen3, whose embedding adds a vector for each token together with the one before it."""

    config_class = GptMaxConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embed_pairs = nn.Embedding(config.pair_rows, config.hidden_size)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past: Cache | None = None,
        **given: Any,
    ) -> Any:
        """Run the new tokens. With a cache, `input_ids` still begin with the ids that it holds."""
        cached = 0 if past is None else past.get_seq_length()
        seen = input_ids
        if attention_mask is not None:
            seen = input_ids * attention_mask
        hashes = input_ids * _TOKEN_PRIME + _shift_right(seen) * _PREVIOUS_PRIME
        pairs = self.embed_pairs(hashes[:, cached:] % self.config.pair_rows)
        return super().forward(
            inputs_embeds=self.embed_tokens(input_ids[:, cached:]) + _PAIR_SCALE * pairs,
            attention_mask=attention_mask,
            use_cache=past is not None,
            output_hidden_states=given.get("output_hidden_states"),
            **{_CACHE: past},
        )


def _append_to_cache(new: Tensor, cache: Cache | None, layer: int) -> Tensor:
    """Return the cached [rows, length, channels] values of a layer, followed by the new ones.

    As a layer of the cache, they follow a beam search's moves.
    """
    if cache is None:
        return new
    if len(cache.layers) <= layer:
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), layer + 1)]
    return cache.update(new[:, None], new[:, None], layer)[0][:, 0]


class GptMaxForCausalLM(Qwen3ForCausalLM):
    """The language model, which can copy earlier tokens. Its logits are log-probabilities."""

    config_class = GptMaxConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = GptMaxModel(config)
        self.pointer_query = nn.Linear(config.hidden_size, config.pointer_width, bias=False)
        self.pointer_keys = nn.Linear(config.hidden_size, 2 * config.pointer_width, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        use_cache: bool = False,
        **given: Any,
    ) -> Any:
        cache = given.get("cache", given.get("past_key_values"))
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        # The ids and the pointer's keys are cached as two further layers.
        layers = self.config.num_hidden_layers
        ids = _append_to_cache(input_ids[..., None].float(), cache, layers)[..., 0].long()
        is_real = torch.ones_like(ids) if attention_mask is None else attention_mask
        hidden = self.model(ids, is_real, cache).last_hidden_state
        cached = ids.shape[1] - hidden.shape[1]

        new_keys = self.pointer_keys(hidden * is_real[:, cached:, None])
        own, expected = _append_to_cache(new_keys, cache, layers + 1).chunk(2, dim=-1)
        keys = own + _shift_right(expected)
        scores = self.pointer_query(hidden) @ keys.mT / keys.shape[2] ** 0.5
        scores = (scores.float() - _SCORE_OFFSET).clamp(-_SCORE_LIMIT, _SCORE_LIMIT)
        kept = slice(-logits_to_keep, None)
        weights = (scores.exp().tril(cached) * is_real[:, None])[:, kept]

        chances = self.lm_head(hidden[:, kept]).float().softmax(dim=2)
        chances = chances.scatter_add(2, ids[:, None].expand_as(weights), weights)
        logits = F.normalize(chances, p=1, dim=2).clamp(min=_LEAST_CHANCE).log()
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **given)
        return CausalLMOutputWithPast(loss, logits, cache)


class GptMaxForSequenceClassification(GenericForSequenceClassification, Qwen3PreTrainedModel):
    config_class = GptMaxConfig

    def __init__(self, config: Any) -> None:
        Qwen3PreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        self.model = GptMaxModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()
