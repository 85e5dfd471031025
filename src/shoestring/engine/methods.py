"""An updater that consults a depth policy and a selector, and keeps a bill of what ran."""

import copy
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from shoestring.budget.plans import plan_update, split_evenly
from shoestring.budget.prices import Bill
from shoestring.distributed.device import Hardware
from shoestring.engine.evaluate import eval_mode
from shoestring.engine.step import Outcome, Updater
from shoestring.errors import InputError
from shoestring.events import UpdatePlan
from shoestring.protocols import DepthPolicy, Examples, MicroBatches, Scored, Selector
from shoestring.settings.schema import Settings


@dataclass(frozen=True)
class Unread:
    """Examples for a selector, which decides for itself how many to read."""

    source: Examples

    def per_epoch(self) -> int | None:
        return self.source.per_epoch()

    def read(self, start: int, count: int) -> tuple[Examples, int]:
        return self.source, start


class MethodUpdater(Updater):
    settings: Settings
    policy: DepthPolicy | None = None
    selector: Selector | None = None
    is_scoring_free = False
    proxy: Any = None  # a frozen task
    bill: Bill  # of the latest update
    grown = 0  # the depth that stacking has reached
    proxy_seconds = 0.0

    @property
    def active_layers(self) -> int:
        return self.bill.layers

    def find_gradients(
        self, examples: Any, plan: UpdatePlan
    ) -> tuple[UpdatePlan, MicroBatches, Outcome]:
        """The plan comes back with the rows that were read, which may be more than were used."""
        model: Any = self.task.model
        if self.policy:
            self._set_depth(model, plan)
        layers, scoring = (
            len(model.depth.active(model.config.layers, mode)) for mode in (True, False)
        )
        self.bill = Bill(plan, layers, scoring, plan.progress < self.settings.softmax.sampled_until)
        if self.selector is None:
            result = super().find_gradients(examples, plan)
        else:
            result = self._on_selected(examples[0], examples[1], plan)
        self.bill.has_extra_pass = self.had_extra_pass
        return result

    def proxy_losses(self, rows: np.ndarray) -> np.ndarray:
        start = time.perf_counter()
        losses, _ = row_losses(self.proxy, rows, self.bill.plan, self.hardware)
        self.bill.free_seconds += (seconds := time.perf_counter() - start)
        self.proxy_seconds += seconds
        return losses

    def _on_selected(
        self, source: Examples, start: int, plan: UpdatePlan
    ) -> tuple[UpdatePlan, MicroBatches, Outcome]:
        assert self.selector is not None
        drawn, scored, is_free = list[int](), list[MicroBatches](), self.is_scoring_free

        def draw(count: int) -> Scored:
            rows, began = source.read(start + sum(drawn), count), time.perf_counter()
            losses, work = row_losses(self.task, rows, plan, self.hardware)
            drawn.append(count)
            scored.append(work)
            self.bill.free_seconds += is_free * (time.perf_counter() - began)
            return Scored(rows, losses)

        # A replayed plan has the rows that were read, and a trimmed one too few.
        plan = replace(plan, rows=plan_update(self.settings, plan.step, plan.progress).rows)
        chosen = self.selector(draw, plan.rows)
        if not (isinstance(chosen, np.ndarray) and chosen.ndim == 2 and len(chosen)):
            raise InputError("Setting selection.policy gave no rows. Return some of draw(n).rows.")
        self.bill.plan = plan = replace(plan, rows=len(chosen))
        plan, work, outcome = super().find_gradients(chosen, plan)
        if not is_free:
            self.bill.scored = drawn
            tokens, flops = sum(w.tokens for w in scored), sum(w.flops for w in scored) / 3
            work = replace(work, tokens=work.tokens + tokens, flops=work.flops + flops)
        return replace(plan, rows=sum(drawn)), work, outcome

    def _set_depth(self, model: Any, plan: UpdatePlan) -> None:
        assert self.policy is not None
        layers = model.config.layers
        model.depth.in_training = active = self.policy(layers, plan)
        if not isinstance(active, Collection) or any(
            index not in range(layers) for index in active
        ):
            raise InputError(
                f"Setting depth.policy gave {active!r}. Return a list from range({layers})."
            )
        if originals := getattr(self.policy, "originals", None):  # it grows, and never shrinks
            if 0 < self.grown < len(active):
                self._copy_blocks(originals(self.grown, len(active)))
            self._note_growth(max(self.grown, len(active)))

    def _note_growth(self, depth: int) -> None:
        model: Any = self.task.model
        self.grown = depth
        model.depth.in_training = model.depth.in_scoring = range(depth) if depth else None

    def _copy_blocks(self, originals: dict[int, int]) -> None:
        """By way of the whole state, which looks the same however it is sharded."""
        state, mode = self.state_dict(), getattr(self.policy, "optimizer_state", "keep")
        for part in ("weights", "optimizer", "lookahead") if mode == "copy" else ("weights",):
            for name in state["weights"]:
                block = re.search(r"(?<=blocks\.)\d+", name)
                original = (
                    name.replace(f"blocks.{block[0]}.", f"blocks.{originals.get(int(block[0]))}.")
                    if block
                    else ""
                )
                if original in state[part]:
                    state[part][name] = copy.deepcopy(state[part][original])
        self.load_state_dict(
            state | ({"optimizer": {}, "lookahead": {}} if mode == "clear" else {})
        )

    def state_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"policy": self.policy, "selector": self.selector}
        own = {
            name: part.state_dict() for name, part in parts.items() if hasattr(part, "state_dict")
        }
        return super().state_dict() | {
            "methods": own | {"grown": self.grown, "proxy_seconds": self.proxy_seconds}
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        own = dict(state["methods"])
        self._note_growth(own.pop("grown"))
        self.proxy_seconds = own.pop("proxy_seconds")
        for name, held in own.items():
            getattr(self, name).load_state_dict(held)


@torch.no_grad()
def row_losses(
    task: Any, rows: np.ndarray, plan: UpdatePlan, hardware: Hardware
) -> tuple[np.ndarray, MicroBatches]:
    """With the full softmax and the masks that training would use. Every process gets them all."""
    group, own = hardware.group, {}
    with eval_mode(task), hardware.autocast():
        work = task.collate(
            rows, split_evenly(replace(plan, rows=len(rows), progress=1.0), group.world_size)
        )
        for place in group.turns(len(work.batches)):
            batch = work.batches[place % len(work.batches)]
            losses = task(hardware.move(batch))["loss"].per_example.float().cpu()
            both = torch.stack([losses, torch.ones_like(losses)], dim=1)
            own[place] = torch.zeros(len(batch.inputs), 2).index_add(0, task.owners(batch), both)
    found = {place: sums for share in group.all_gather(own) for place, sums in share.items()}
    pieces = torch.cat([found[place] for place in range(len(work.batches))])
    totals, counts = pieces.view(len(rows), -1, 2).sum(dim=1).T
    return np.nan_to_num((totals / counts.clamp(min=1)).double().numpy()), work
