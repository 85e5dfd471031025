"""Crammed BERT (Geiping and Goldstein, 2022) for transformers. Load with trust_remote_code=True."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput, SequenceClassifierOutput


class CrammedBertConfig(PretrainedConfig):
    model_type = "crammed-bert"


class Layer(nn.Module):
    """A pre-norm block: attention, then a gated feed-forward layer, both without biases."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        hidden = config.intermediate_size
        self.heads = config.num_attention_heads
        self.dropout = nn.Dropout(config.dropout)
        self.attention_norm = nn.LayerNorm(width, config.norm_eps)
        self.attention_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.feed_forward_norm = nn.LayerNorm(width, config.norm_eps)
        self.feed_forward_up = nn.Linear(width, 2 * hidden, bias=False)
        self.feed_forward_out = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        parts = self.attention_qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible)
        x = x + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        gate, up = self.feed_forward_up(self.feed_forward_norm(x)).chunk(2, dim=-1)
        return x + self.dropout(self.feed_forward_out(F.gelu(gate) * up))


class CrammedBertPreTrainedModel(PreTrainedModel):
    config_class = CrammedBertConfig
    base_model_prefix = "model"
    _input_embed_layer = "tokens"


class CrammedBertModel(CrammedBertPreTrainedModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_scale = nn.Parameter(torch.full([1], config.hidden_size**-0.5))
        self.embedding_norm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.final_norm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        x = self.tokens(input_ids)
        exponents = torch.arange(0, x.shape[2], 2, device=x.device) / x.shape[2]
        angles = torch.arange(x.shape[1], device=x.device)[:, None] / 10_000**exponents
        waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(x.dtype)
        x = self.dropout(self.embedding_norm(x + self.position_scale * waves))
        visible = None
        if attention_mask is not None:
            visible = attention_mask.bool()[:, None, None]
        for layer in self.layers:
            x = layer(x, visible)
        return BaseModelOutput(last_hidden_state=self.final_norm(x))


class CrammedBertForMaskedLM(CrammedBertPreTrainedModel):
    _tied_weights_keys: ClassVar = {"head.weight": "model.tokens.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = CrammedBertModel(config)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        logits = self.head(self.model(input_ids, attention_mask).last_hidden_state)
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return MaskedLMOutput(loss=loss, logits=logits)


class CrammedBertForSequenceClassification(CrammedBertPreTrainedModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = CrammedBertModel(config)
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        first = self.model(input_ids, attention_mask).last_hidden_state[:, 0]
        logits = self.classifier(self.dropout(self.pooler(first).tanh()))
        loss = None
        if labels is not None and logits.shape[1] == 1:
            loss = F.mse_loss(logits[:, 0], labels)
        elif labels is not None:
            loss = F.cross_entropy(logits, labels)
        return SequenceClassifierOutput(loss=loss, logits=logits)
