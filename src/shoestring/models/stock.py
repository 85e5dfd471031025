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
    """A head may scale or cap its logits in any way, so it is never fused with the loss."""

    implementation = "transformers"

    def __init__(
        self, network: Any, config: Architecture, fresh: Collection[str] | None = None
    ) -> None:
        """`fresh` names the weights that a pretrained `network` did not come with."""
        super().__init__(config)
        self.network, self.fresh = network, fresh
        self._arguments = {*inspect.signature(network.forward).parameters}
        head = classifier_of(network) if config.head.labels else network.get_output_embeddings()
        if head is not None:
            head.role = "head"  # for the optimizer, which cannot know every class's names
        self._leave_out_of_checkpoints()

    def _leave_out_of_checkpoints(self) -> None:
        """The second names of tied weights and, under LoRA, the frozen base."""
        weights = self.named_parameters()
        kept = {
            name for name, weight in weights if weight.requires_grad or not self.config.origin.lora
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
        return classifier_of(self.network).bias if self.fresh else None

    def blocks(self) -> list[nn.Module]:
        return [*blocks_of(self.network)]

    def hidden(
        self, ids: Tensor, attention_mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        network = self.network
        stack = network.get_encoder() if self.config.decoder_layers else network.base_model
        inputs = self._inputs(ids, attention_mask, segments)
        if self.config.decoder_layers:
            inputs.pop("use_cache", None)
        return stack(**inputs)[0]

    def token_states(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
        places: Tensor | None = None,
    ) -> TokenStates:
        with self._head_only_at(places) as chosen:
            output = self.network(**self._inputs(ids, attention_mask, segments, decoder_ids))
        logits = at_places(output.logits, None if chosen else places)
        balance = output.get("aux_loss")  # of a mixture of experts that is configured to have one
        weight = getattr(self.network.config, "router_aux_loss_coef", 0.0)
        return TokenStates(logits, penalty=None if balance is None else weight * balance)

    @contextmanager
    def _head_only_at(self, places: Tensor | None) -> Iterator[list[bool]]:
        """The list stays empty for a class that multiplies by its head without calling it."""
        chosen, head = list[bool](), self.network.get_output_embeddings()

        def choose(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            chosen.append(True)
            return at_places(inputs[0], places)[None]

        if places is None or head is None:
            yield chosen
        else:
            with head.register_forward_pre_hook(choose):
                yield chosen

    def classify(
        self,
        ids: Tensor,
        attention_mask: Tensor,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        """An encoder-decoder's class makes its own `decoder_ids`."""
        return self.network(**self._inputs(ids, attention_mask, segments)).logits.float()

    def tag(self, ids: Tensor, attention_mask: Tensor, places: Tensor) -> Tensor:
        return at_places(self.network(**self._inputs(ids, attention_mask)).logits, places).float()

    def forward(self, *inputs: Tensor | None) -> Tensor:
        """Logits at every position, for the arguments of `Transformer.forward`."""
        return self.network(**self._inputs(*inputs)).logits

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        bounds: Sequence[int],
        steps: int,
        choose: Callable[[Tensor], Tensor],
    ) -> list[list[int]]:
        """The class knows its own cache and settings."""
        (start, *ends), side = bounds, "left" if self.config.causal else "right"
        rows = [*map(torch.tensor, prompts)]
        ids = pad_sequence(rows, True, padding_value=-1, padding_side=side).to(self.device)

        def forced(_: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -torch.inf).scatter(1, choose(logits)[:, None], 0.0)

        with quietly():
            written = self.network.generate(
                input_ids=ids.where(ids >= 0, ends[0]),
                attention_mask=(ids >= 0).long(),
                logits_processor=[forced],
                max_new_tokens=steps,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                eos_token_id=ends,
                pad_token_id=ends[0],
                **({} if self.config.causal else {"decoder_start_token_id": start}),
            )[:, ids.shape[1] if self.config.causal else 1 :].tolist()
        sizes = (next((n for n, t in enumerate(row, 1) if t in ends), steps) for row in written)
        return [row[:size] for row, size in zip(written, sizes, strict=True)]

    def _inputs(
        self,
        ids: Tensor | None,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
    ) -> dict[str, Any]:
        inputs = {
            "input_ids": ids,
            "attention_mask": None if attention_mask is None else attention_mask.long(),
            "token_type_ids": segments,
            "decoder_input_ids": decoder_ids,
            "use_cache": False,
        }
        return {k: v for k, v in inputs.items() if v is not None and k in self._arguments}


def classifier_of(network: nn.Module) -> Any:
    """The last map of a class with labels."""
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]


@contextmanager
def quietly() -> Iterator[None]:
    """Without the advice and progress bars of transformers. We say what matters ourselves."""
    from transformers.utils import logging

    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _drop_unsaved(model: StockModel, state: dict[str, Tensor], prefix: str, _: object) -> None:
    for name in model._unsaved:
        state.pop(prefix + name, None)


def _forgive_unsaved(model: StockModel, keys: Any) -> None:
    keys.missing_keys[:] = (
        key for key in keys.missing_keys if key.removeprefix("model.") not in model._unsaved
    )
