"""DDP, FSDP and activation checkpointing, applied from outside the model."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from shoestring.distributed.device import DTYPES, Hardware
from shoestring.distributed.dtensor import local, row_shards
from shoestring.distributed.out_of_memory import sharing_shortage
from shoestring.models.train_module import TrainModule
from shoestring.settings.designs import STOCK_DESIGNS
from shoestring.settings.schema import ParallelSettings, Settings

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule


class Parallel:
    """How a module is spread over the processes. This base class is for a single one."""

    is_sharded = False

    def __init__(self, module: TrainModule) -> None:
        self.module = module
        self.wrapped: nn.Module = module  # the one to call

    def gradient_sync(self, now: bool) -> AbstractContextManager[object]:
        """Around a forward and a backward pass: are gradients averaged after it?"""
        return nullcontext()

    def shards(self, optimizer: Optimizer) -> bool:
        """Should each of its weights be stepped by one process, for all?"""
        return False

    def unsharded(self) -> AbstractContextManager[TrainModule]:
        """A module that each process can use on its own. A collective."""
        return nullcontext(self.module)


class DDP(Parallel):
    def __init__(self, module: TrainModule, settings: ParallelSettings, skips_blocks: bool) -> None:
        super().__init__(module)
        # torch 2.13 has a new name for broadcast_buffers, which 2.11 does not know.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self._ddp = self.wrapped = nn.parallel.DistributedDataParallel(
                module,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=skips_blocks,
            )
        if settings.compress != "none":
            self._ddp.register_comm_hook(DTYPES[settings.compress], _compressed_mean)

    def gradient_sync(self, now: bool) -> AbstractContextManager[object]:
        return nullcontext() if now else self._ddp.no_sync()

    def shards(self, optimizer: Optimizer) -> bool:
        return getattr(optimizer, "has_costly_step", False)  # most cost less than a broadcast


class FSDP(Parallel):
    """Weights are gathered once per update or, where memory counts for more, for each pass."""

    is_sharded = True

    def __init__(self, module: TrainModule, settings: ParallelSettings, hardware: Hardware) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__(module)
        shared = {id(value): value for name, value in vars(module).items() if name[0] != "_"}
        empty = {id(weight): nn.Parameter(weight.new_empty(0)) for weight in module.parameters()}
        self._unsharded = copy.deepcopy(module, shared | empty)
        mesh = dist.init_device_mesh(hardware.device.type, (hardware.group.world_size,))
        self._group, self._saves_memory = hardware.group, settings.recompute
        shard = partial(fully_shard, mesh=mesh, reshard_after_forward=self._saves_memory)
        exchanged = DTYPES.get(settings.compress, torch.float32)
        # Autocast rounds the blocks' matrices anyway. The CPU's kernels read only float32.
        narrow = (
            torch.bfloat16 if hardware.precision == "bf16" and hardware.is_accelerator else None
        )
        for block in module.blocks():
            policy = MixedPrecisionPolicy(narrow, exchanged, cast_forward_inputs=False)
            shard(block, mp_policy=policy)
        # The embedding starts the residual stream, which stays in float32.
        policy = MixedPrecisionPolicy(reduce_dtype=exchanged)
        shard(module, mp_policy=policy, reshard_after_forward=False)

    def gradient_sync(self, now: bool) -> AbstractContextManager[object]:
        module = cast("FSDPModule", self.module)
        module.set_requires_gradient_sync(now)
        module.set_reshard_after_backward(now or self._saves_memory)
        return nullcontext()

    def shards(self, optimizer: Optimizer) -> bool:
        return not isinstance(optimizer, torch.optim.AdamW)  # which needs no more than a shard

    @contextmanager
    def unsharded(self) -> Iterator[TrainModule]:
        """Evaluation and generation make different numbers of passes in each process."""
        group, sharded = self._group, [*self.module.parameters()]
        with sharing_shortage(group):
            wholes = [local(weight).new_empty(weight.shape) for weight in sharded]
        for empty, whole, weight in zip(self._unsharded.parameters(), wholes, sharded, strict=True):
            shards = row_shards(whole, group.world_size)
            shards[group.rank].copy_(local(weight))
            for rank, shard in enumerate(shards):
                if shard.numel():
                    dist.broadcast(shard, rank)
            empty.data = whole
        try:
            yield self._unsharded
        finally:
            for empty in self._unsharded.parameters():
                empty.data = empty.new_empty(0)


def parallelize(module: TrainModule, settings: Settings, hardware: Hardware) -> Parallel:
    if hardware.group.world_size == 1:
        parallel = Parallel(module)
    elif settings.parallel.strategy == "ddp":
        # A stock class may drop layers, or leave experts idle.
        skips = settings.depth.policy != "fixed" or settings.model.design in STOCK_DESIGNS.values()
        parallel = DDP(module, settings.parallel, skips_blocks=skips)
    else:
        parallel = FSDP(module, settings.parallel, hardware)
    if settings.parallel.recompute:
        for block in module.blocks():
            block.forward = partial(_recomputed, block.forward)
    return parallel


def _recomputed(forward: Callable[..., Tensor], *inputs: object, **more: object) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(*inputs, **more)
    return checkpoint(partial(forward, **more), *inputs, use_reentrant=False)


def _compressed_mean(dtype: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Divided first, so that the sum stays in range. torch's own hook wants NCCL for bf16."""
    gradients = bucket.buffer()
    small = (gradients / dist.get_world_size()).to(dtype)
    sent = dist.all_reduce(small, async_op=True)
    assert sent is not None
    return sent.get_future().then(lambda _: gradients.copy_(small))
