"""How a task is spread over processes. Models know nothing of it."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from shoestring.distributed.device import DTYPES, Hardware
from shoestring.distributed.dtensor import whole
from shoestring.optim.muon import Muon
from shoestring.settings.schema import ParallelSettings, Settings


class Parallel:
    """In one process, not at all."""

    is_sharded = False

    def __init__(self, task: nn.Module) -> None:
        self.task = self.runner = task

    def gradient_sync(self, now: bool) -> AbstractContextManager[object]:
        """Around a forward and a backward pass: are gradients averaged after it?"""
        return nullcontext()

    def divides(self, optimizer: Optimizer) -> bool:
        """Should each of its weights be stepped by one process, for all?"""
        return False

    def unsharded(self) -> AbstractContextManager[nn.Module]:
        """One that each process can use on its own. All of them have to ask."""
        return nullcontext(self.task)


class DDP(Parallel):
    def __init__(self, task: nn.Module, settings: ParallelSettings, skips_blocks: bool) -> None:
        super().__init__(task)
        # torch 2.13 has a new name for broadcast_buffers, which 2.11 does not know.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self._wrapped = self.runner = nn.parallel.DistributedDataParallel(
                task,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=skips_blocks,
            )
        if settings.compress != "none":
            self._wrapped.register_comm_hook(DTYPES[settings.compress], _compressed_mean)

    def gradient_sync(self, now: bool) -> AbstractContextManager[object]:
        return nullcontext() if now else self._wrapped.no_sync()

    def divides(self, optimizer: Optimizer) -> bool:
        return isinstance(optimizer, Muon)  # the others cost less than sending their result


class FSDP(Parallel):
    is_sharded = True

    def __init__(
        self,
        task: nn.Module,
        blocks: Sequence[nn.Module],
        settings: ParallelSettings,
        hardware: Hardware,
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__(task)
        shared = {id(value): value for name, value in vars(task).items() if name[0] != "_"}
        hollow = {id(weight): nn.Parameter(weight.new_empty(0)) for weight in task.parameters()}
        self._twin = copy.deepcopy(task, shared | hollow)
        mesh = dist.init_device_mesh(hardware.device.type, (hardware.group.world_size,))
        policy = MixedPrecisionPolicy(reduce_dtype=DTYPES.get(settings.compress))
        for module in (*blocks, task):
            self._root: Any = fully_shard(module, mesh=mesh, mp_policy=policy)

    def gradient_sync(self, now: bool) -> AbstractContextManager[object]:
        self._root.set_requires_gradient_sync(now)
        return nullcontext()

    def divides(self, optimizer: Optimizer) -> bool:
        return not isinstance(optimizer, torch.optim.AdamW)  # which needs no more than a shard

    @contextmanager
    def unsharded(self) -> Iterator[nn.Module]:
        """Scoring and writing make different numbers of passes in each process."""
        for hollow, sharded in zip(self._twin.parameters(), self.task.parameters(), strict=True):
            hollow.data = whole(sharded)
        try:
            yield self._twin
        finally:
            for hollow in self._twin.parameters():
                hollow.data = hollow.new_empty(0)


def spread(
    task: nn.Module, blocks: Sequence[nn.Module], whole_run: Settings, hardware: Hardware
) -> Parallel:
    settings = whole_run.parallel
    if hardware.group.world_size == 1:
        result = Parallel(task)
    elif settings.strategy == "ddp":
        result = DDP(task, settings, whole_run.depth.policy != "fixed")
    else:
        result = FSDP(task, blocks, settings, hardware)
    for block in blocks if settings.recompute else ():
        block.forward = partial(_recomputed, block.forward)
    return result


def _recomputed(forward: Callable[..., Tensor], *inputs: object) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(*inputs)
    return checkpoint(forward, *inputs, use_reentrant=False)


def _compressed_mean(dtype: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Divided first, so that the sum stays in range. torch's own hook wants NCCL for bf16."""
    gradients = bucket.buffer()
    small = (gradients / dist.get_world_size()).to(dtype)
    sent: Any = dist.all_reduce(small, async_op=True)
    return sent.get_future().then(lambda _: gradients.copy_(small))
