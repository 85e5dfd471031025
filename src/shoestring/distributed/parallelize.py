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
        """Return the context for a forward and backward pass, which averages gradients if `now`."""
        return nullcontext()

    def shards(self, optimizer: Optimizer) -> bool:
        """Tell whether each of the optimizer's weights should be stepped by one process for all."""
        return False

    def unsharded(self) -> AbstractContextManager[TrainModule]:
        """Provide a module that each process can use on its own. All processes must call."""
        return nullcontext(self.module)


class DDP(Parallel):
    """Every process holds the whole model, and the gradients are averaged."""

    def __init__(self, module: TrainModule, settings: ParallelSettings, skips_blocks: bool) -> None:
        super().__init__(module)
        # torch 2.13 has a new name for broadcast_buffers, which 2.11 does not know.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self._ddp = nn.parallel.DistributedDataParallel(
                module,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=skips_blocks,
            )
        self.wrapped = self._ddp
        if settings.compress != "none":
            self._ddp.register_comm_hook(DTYPES[settings.compress], _compressed_mean)

    def gradient_sync(self, now: bool) -> AbstractContextManager[object]:
        if now:
            return nullcontext()
        return self._ddp.no_sync()

    def shards(self, optimizer: Optimizer) -> bool:
        return getattr(optimizer, "has_costly_step", False)  # most cost less than a broadcast


class FSDP(Parallel):
    """Every process holds a shard of each weight.

    Weights are gathered once per update or, where memory counts for more, for each pass.
    """

    is_sharded = True

    def __init__(self, module: TrainModule, settings: ParallelSettings, hardware: Hardware) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__(module)
        self._unsharded = _copy_without_weights(module)
        self._group = hardware.group
        self._saves_memory = settings.recompute
        mesh = dist.init_device_mesh(hardware.device.type, (hardware.group.world_size,))
        gradient_dtype = DTYPES.get(settings.compress, torch.float32)
        weight_dtype = None  # the CPU's kernels read only float32
        if hardware.precision == "bf16" and hardware.is_accelerator:
            weight_dtype = torch.bfloat16  # autocast rounds the blocks' matrices anyway
        for block in module.blocks():
            policy = MixedPrecisionPolicy(weight_dtype, gradient_dtype, cast_forward_inputs=False)
            fully_shard(
                block, mesh=mesh, mp_policy=policy, reshard_after_forward=self._saves_memory
            )
        # The embedding starts the residual stream, which stays in float32.
        policy = MixedPrecisionPolicy(reduce_dtype=gradient_dtype)
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)

    def gradient_sync(self, now: bool) -> AbstractContextManager[object]:
        module = cast("FSDPModule", self.module)
        module.set_requires_gradient_sync(now)
        module.set_reshard_after_backward(now or self._saves_memory)
        return nullcontext()

    def shards(self, optimizer: Optimizer) -> bool:
        return not isinstance(optimizer, torch.optim.AdamW)  # which needs no more than a shard

    @contextmanager
    def unsharded(self) -> Iterator[TrainModule]:
        """Provide a whole copy, since each process may score or generate a different amount."""
        group = self._group
        sharded = list(self.module.parameters())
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


def _copy_without_weights(module: TrainModule) -> TrainModule:
    """Return a copy whose weights are empty, and which shares the module's public attributes."""
    shared = {id(value): value for name, value in vars(module).items() if not name.startswith("_")}
    empty = {id(weight): nn.Parameter(weight.new_empty(0)) for weight in module.parameters()}
    return copy.deepcopy(module, memo=shared | empty)


def parallelize(module: TrainModule, settings: Settings, hardware: Hardware) -> Parallel:
    """Spread a module over the processes, and apply activation checkpointing if it is set."""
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
    """Call `forward` without keeping its activations, which the backward pass works out again."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **more)
    return checkpoint(partial(forward, **more), *inputs, use_reentrant=False)


def _compressed_mean(dtype: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket of gradients in a narrow type. Torch's own hook needs NCCL for bf16."""
    gradients = bucket.buffer()
    small = (gradients / dist.get_world_size()).to(dtype)  # first, or the sum may overflow
    sent = dist.all_reduce(small, async_op=True)
    assert sent is not None
    return sent.get_future().then(lambda _: gradients.copy_(small))
