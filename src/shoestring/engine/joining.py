"""Meeting the other processes that torchrun started."""

import atexit
import secrets
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from shoestring.engine.team import ALONE, Team
from shoestring.errors import ShoestringError
from shoestring.ranks import process_count
from shoestring.settings.schema import ParallelSettings

_LEAST_WAIT = 120.0  # seconds: processes start at their own pace


def join_team(settings: ParallelSettings) -> Team:
    if process_count() == 1:
        return ALONE
    timeout = settings.timeout
    if not dist.is_initialized():
        patience = max(timeout, _LEAST_WAIT)
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
            store=dist.PrefixStore(_name_of_attempt(store, rank, size, patience), store),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
        )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return Team(dist.get_rank(), dist.get_world_size())


def _name_of_attempt(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """After a restart the store still holds the addresses of the dead, so start a fresh part."""
    own, until = secrets.token_hex(8), time.monotonic() + patience
    if rank == 0:
        store.set("shoestring/attempt", own)
        for other in range(1, size):
            store.set(f"{own}/seen/{store.get(f'{own}/{other}').decode()}", "")
        return own
    while time.monotonic() < until:
        attempt = store.get("shoestring/attempt").decode()  # perhaps still the last one's
        store.set(f"{attempt}/{rank}", own)
        if store.check([f"{attempt}/seen/{own}"]):
            return attempt
        time.sleep(0.02)
    raise ShoestringError("The first process did not answer. Check its log, and start again.")
