"""The adapter over the stock classes of transformers, for models that our layers cannot hold."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from shoestring.models.base import LogitsModel, TokenStates, at_places, blocks_of
from shoestring.settings.architecture import Architecture


class StockModel(LogitsModel):
    """A transformers network as a `Model`.

    Its head may scale or cap the logits in any way, so it is never fused with the loss.
    """

    implementation = "transformers"

    def __init__(
        self, network: Any, config: Architecture, fresh: Collection[str] | None = None
    ) -> None:
        """`fresh` names the weights that a pretrained `network` did not come with."""
        super().__init__(config)
        self.network = network
        self.fresh = fresh
        self._arguments = set(inspect.signature(network.forward).parameters)
        head = find_classifier(network) if config.head.labels else network.get_output_embeddings()
        if head is not None:
            head.role = "head"  # for the optimizer, which cannot know every class's names
        self._leave_out_of_checkpoints()

    def _leave_out_of_checkpoints(self) -> None:
        """Keep the second names of tied weights, and LoRA's frozen base, out of `state_dict`."""
        kept = {
            name
            for name, weight in self.named_parameters()
            if weight.requires_grad or not self.config.origin.lora
        }
        self._unsaved = {name for name, _ in self.named_parameters(remove_duplicate=False)} - kept
        self.register_state_dict_post_hook(_drop_unsaved)
        self.register_load_state_dict_post_hook(_forgive_unsaved)

    @property
    def table(self) -> Tensor:
        return self.network.get_input_embeddings().weight

    @property
    def device(self) -> torch.device:
        return self.network.device  # peft builds a table with learning rows anew at each look

    @property
    def classifier_bias(self) -> Tensor | None:
        if not self.fresh:
            return None
        return find_classifier(self.network).bias

    @property
    def output_layer(self) -> nn.Linear:
        return find_classifier(self.network)

    def blocks(self) -> list[nn.Module]:
        return list(blocks_of(self.network))

    def hidden(
        self, ids: Tensor, attention_mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        inputs = self._inputs(ids, attention_mask, segments)
        if not self.config.decoder_layers:
            return self.network.base_model(**inputs)[0]
        inputs.pop("use_cache", None)
        return self.network.get_encoder()(**inputs)[0]

    def token_states(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
        places: Tensor | None = None,
    ) -> TokenStates:
        output, is_selected = self._run_with_head_at(
            places, self._inputs(ids, attention_mask, segments, decoder_ids)
        )
        logits = at_places(output.logits, None if is_selected else places)
        balance = output.get("aux_loss")  # of a mixture of experts that is configured to have one
        if balance is None:
            return TokenStates(logits)
        weight = getattr(self.network.config, "router_aux_loss_coef", 0.0)
        return TokenStates(logits, penalty=weight * balance)

    def _run_with_head_at(self, places: Tensor | None, inputs: dict[str, Any]) -> tuple[Any, bool]:
        """Run the network, with its head on only these places if it can.

        Return its output, and whether it could. Some classes use their head's weight directly.
        """
        head = self.network.get_output_embeddings()
        if places is None or head is None:
            return self.network(**inputs), False
        is_selected = False

        def select(_: nn.Module, head_inputs: tuple[Tensor]) -> Tensor:
            nonlocal is_selected
            is_selected = True
            return at_places(head_inputs[0], places)[None]

        with head.register_forward_pre_hook(select):
            output = self.network(**inputs)
        return output, is_selected

    def classify(
        self,
        ids: Tensor,
        attention_mask: Tensor,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        """Return [rows, labels] logits. An encoder-decoder's class makes its own `decoder_ids`."""
        return self.network(**self._inputs(ids, attention_mask, segments)).logits.float()

    def tag(self, ids: Tensor, attention_mask: Tensor, places: Tensor | None) -> Tensor:
        return at_places(self.network(**self._inputs(ids, attention_mask)).logits, places).float()

    def forward(self, *inputs: Tensor | None) -> Tensor:
        """Return the logits at every position, for the arguments of `Transformer.forward`."""
        return self.network(**self._inputs(*inputs)).logits

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        bounds: Sequence[int],
        steps: int,
        choose: Callable[[Tensor], Tensor],
    ) -> list[list[int]]:
        """Continue the prompts by the class's own `generate`, with its cache and settings."""
        start, *ends = bounds
        rows = [torch.tensor(prompt) for prompt in prompts]
        if self.config.causal:
            ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
            first_new = ids.shape[1]
            options = {}
        else:
            ids = pad_sequence(rows, batch_first=True, padding_value=-1)
            first_new = 1
            options = {"decoder_start_token_id": start}
        ids = ids.to(self.device)

        def force_choice(_: Tensor, logits: Tensor) -> Tensor:
            """Return logits that leave a greedy search only the token that `choose` picks."""
            return torch.full_like(logits, -torch.inf).scatter(1, choose(logits)[:, None], 0.0)

        with silence_transformers():
            output = self.network.generate(
                input_ids=ids.where(ids >= 0, ends[0]),
                attention_mask=(ids >= 0).long(),
                logits_processor=[force_choice],
                max_new_tokens=steps,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                eos_token_id=ends,
                pad_token_id=ends[0],
                **options,
            )
        return [_cut_after_end(row, ends) for row in output[:, first_new:].tolist()]

    def _inputs(
        self,
        ids: Tensor | None,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
    ) -> dict[str, Any]:
        """Return the arguments for the network's `forward`: those that are given and it takes."""
        if attention_mask is not None:
            attention_mask = attention_mask.long()
        inputs = {
            "input_ids": ids,
            "attention_mask": attention_mask,
            "token_type_ids": segments,
            "decoder_input_ids": decoder_ids,
            "use_cache": False,
        }
        given = {name: value for name, value in inputs.items() if value is not None}
        return {name: value for name, value in given.items() if name in self._arguments}


def _cut_after_end(row: list[int], ends: Collection[int]) -> list[int]:
    """Return a row up to and including its first end id, after which there is only padding."""
    for place, token in enumerate(row):
        if token in ends:
            return row[: place + 1]
    return row


def find_classifier(network: nn.Module) -> Any:
    """Return the layer that gives a classifier's logits, which is its last linear one."""
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Turn off the advice and progress bars of transformers. We say what matters ourselves."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _drop_unsaved(model: StockModel, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Remove from a new `state_dict` the weights that checkpoints leave out."""
    for name in model._unsaved:
        state.pop(prefix + name, None)


def _forgive_unsaved(model: StockModel, keys: Any) -> None:
    """Keep `load_state_dict` from missing the weights that checkpoints leave out."""
    keys.missing_keys[:] = (
        key for key in keys.missing_keys if key.removeprefix("model.") not in model._unsaved
    )
