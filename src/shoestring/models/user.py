"""A user's own decoder: any module from [rows, length] ids to [rows, length, vocabulary] logits."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from shoestring.errors import InputError
from shoestring.models.base import LogitsModel, TokenStates, at_places, blocks_of
from shoestring.settings.architecture import Architecture
from shoestring.utils.plugins import load

_SIZES = ("vocab_size", "length", "width", "layers", "heads", "feed_forward", "dropout")


class UserModel(LogitsModel):
    """A user's module as a `Model`. It is made with whichever sizes its constructor names."""

    implementation = "module"

    def __init__(self, config: Architecture) -> None:
        super().__init__(config)
        make = load(str(config.origin.module), "model.module")
        wanted = inspect.signature(make).parameters.keys() - make.keywords.keys()
        sizes = {key: getattr(config, key) for key in _SIZES if key in wanted}
        try:
            self.network = make(**sizes)
        except Exception as error:  # it is the user's code
            problem = f"cannot be made: {error!r}. It may take {', '.join(_SIZES)}"
            raise fault(config, problem) from error
        if not isinstance(self.network, nn.Module) or not list(self.network.parameters()):
            raise fault(config, "must give an nn.Module with parameters")
        for layer in self.network.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == config.vocab_size:
                layer.role = "head"  # type: ignore[assignment]

    @property
    def table(self) -> Tensor:
        return next(self.network.parameters())

    def blocks(self) -> list[nn.Module]:
        return list(blocks_of(self.network))

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(ids)

    def hidden(self, *_: Tensor | None) -> Tensor:
        raise InputError("A model from model.module gives only logits, so it has no vectors.")

    def token_states(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
        places: Tensor | None = None,
    ) -> TokenStates:
        return TokenStates(at_places(self.network(ids), places))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        bounds: Sequence[int],
        steps: int,
        choose: Callable[[Tensor], Tensor],
    ) -> list[list[int]]:
        """Continue the prompts one by one. There is no cache, so each token takes a whole pass."""
        _, *ends = bounds
        written = []
        for prompt in prompts:
            row: list[int] = []
            for _ in range(steps):
                ids = torch.tensor([[*prompt, *row]], device=self.device)
                row.append(int(choose(self.network(ids)[:, -1])))
                if row[-1] in ends:
                    break
            written.append(row)
        return written


def fault(config: Architecture, problem: str) -> InputError:
    """Return the error for a problem with the user's module."""
    return InputError(f"Setting model.module: {config.origin.module} {problem}.")
