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


class GptMaxConfig(Qwen3Config):
    model_type = "gpt-max"


def _before(x: Tensor) -> Tensor:
    """What stands one position earlier, or zero."""
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], dim=1)


class GptMaxModel(Qwen3Model):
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
        """With a cache, `input_ids` still begin with the ids that it holds."""
        new = slice(0 if past is None else past.get_seq_length(), None)
        seen = input_ids if attention_mask is None else input_ids * attention_mask
        rows = ((input_ids * 1_000_003 + _before(seen) * 7919) % self.config.pair_rows)[:, new]
        return super().forward(
            inputs_embeds=self.embed_tokens(input_ids[:, new]) + 0.07 * self.embed_pairs(rows),
            attention_mask=attention_mask,
            use_cache=past is not None,
            output_hidden_states=given.get("output_hidden_states"),
            **{_CACHE: past},
        )


def _with_past(new: Tensor, cache: Cache | None, layer: int) -> Tensor:
    """Of [rows, length, channels]. As a layer of the cache, it follows a beam search's moves."""
    if cache is None:
        return new
    if len(cache.layers) <= layer:
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), layer + 1)]
    return cache.update(new[:, None], new[:, None], layer)[0][:, 0]


class GptMaxForCausalLM(Qwen3ForCausalLM):
    """Its logits are logarithms of probabilities."""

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
        cache, layers = (
            given.get("cache", given.get("past_key_values")),
            self.config.num_hidden_layers,
        )
        cache = DynamicCache(config=self.config) if use_cache and cache is None else cache
        ids = _with_past(input_ids[..., None].float(), cache, layers)[..., 0].long()
        real = torch.ones_like(ids) if attention_mask is None else attention_mask
        hidden, kept = self.model(ids, real, cache).last_hidden_state, slice(-logits_to_keep, None)
        past = ids.shape[1] - hidden.shape[1]
        keys = _with_past(self.pointer_keys(hidden * real[:, past:, None]), cache, layers + 1)
        own, expected = keys.chunk(2, dim=-1)
        scores = self.pointer_query(hidden) @ (own + _before(expected)).mT / own.shape[2] ** 0.5
        weights = ((scores.float() - 6).clamp(-30, 30).exp().tril(past) * real[:, None])[:, kept]
        chances = self.lm_head(hidden[:, kept]).float().softmax(dim=2)
        chances = chances.scatter_add(2, ids[:, None].expand_as(weights), weights)
        logits, loss = F.normalize(chances, p=1, dim=2).clamp(min=1e-37).log(), None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **given)
        return CausalLMOutputWithPast(loss, logits, cache)


class GptMaxForSequenceClassification(GenericForSequenceClassification, Qwen3PreTrainedModel):
    config_class = GptMaxConfig

    def __init__(self, config: Any) -> None:
        Qwen3PreTrainedModel.__init__(self, config)
        self.num_labels, self.model = config.num_labels, GptMaxModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()
