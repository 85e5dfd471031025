"""The process group: joining it, and the collectives that a run needs."""

import atexit
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from shoestring.devices import distributed_backend
from shoestring.distributed.env import world_size
from shoestring.errors import ShoestringError
from shoestring.settings.schema import ParallelSettings

Result = TypeVar("Result")
_HEARTBEAT = 0.5  # seconds
_LOST = re.compile(r"connection (closed|reset)|timed out|timeout|broken pipe", re.IGNORECASE)
_CONTACT = re.compile(r"gloo|nccl|connection (closed|reset)|timed out", re.IGNORECASE)
_MIN_RENDEZVOUS_WAIT = 120.0  # seconds: processes start at their own pace


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def turns(self, count: int) -> range:
        """This process's share of that many jobs. All get as many, so some run past the end."""
        return range(self.rank, count + -count % self.world_size, self.world_size)

    def all_gather(self, value: Result) -> list[Result]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce_sum(self, values: torch.Tensor) -> list[float]:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def all_reduce_max(self, *values: float) -> list[float]:
        if self.world_size == 1:
            return [*values]
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast(self, value: float) -> float:
        """The main process's, for a number that is never negative."""
        return self.all_reduce_max(value if self.is_main else 0.0)[0]

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Every process gets the result."""
        with self.barrier():
            result = work() if self.is_main else None
        return cast(Result, self.all_gather(result)[0])

    @contextmanager
    def barrier(self) -> Iterator[None]:
        """The block may take any time, but must use no collective. An error is raised in all."""
        if self.world_size == 1:
            yield
            return
        own, all_done = Future[tuple[Exception | None]](), Future[list[Any]]()
        threading.Thread(target=self._heartbeat, args=(own, all_done), daemon=True).start()
        try:
            yield
            own.set_result((None,))
        except (ShoestringError, OSError) as error:
            own.set_result((error,))
        for (failure,) in all_done.result():
            if failure:
                raise failure

    def _heartbeat(self, own: Future[Any], all_done: Future[list[Any]]) -> None:
        """So that the timeout tells a lost process from a busy one."""
        try:
            outcomes = [None]
            while not all(outcomes):
                outcomes = self.all_gather(own.result() if wait([own], _HEARTBEAT).done else None)
            all_done.set_result(outcomes)
        except Exception as error:  # for the main thread to raise
            all_done.set_exception(error)


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def reporting_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not _CONTACT.search(str(error)):
            raise
        cause = " ".join(str(error).partition("Exception raised from")[0].split())[:600]
        what = (
            "Lost contact with another process: it ended, or was silent for longer than "
            "parallel.timeout."
            if _LOST.search(cause)
            else "An exchange between the processes failed."
        )
        raise ShoestringError(
            f"{what} Run the same command to go on from the last checkpoint. The cause: {cause}"
        ) from error


def init_process_group(settings: ParallelSettings) -> ProcessGroup:
    if world_size() == 1:
        return SINGLE_PROCESS
    timeout = settings.timeout
    if not dist.is_initialized():
        patience = max(timeout, _MIN_RENDEZVOUS_WAIT)
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
        dist.init_process_group(
            distributed_backend(),
            store=dist.PrefixStore(_name_of_attempt(store, rank, size, patience), store),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
        )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return ProcessGroup(dist.get_rank(), dist.get_world_size())


def _name_of_attempt(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """After a restart the store still holds the dead processes' addresses, so use a new prefix."""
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
