"""The process group: joining it, and the collectives that a run needs."""

import atexit
import math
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
_RENDEZVOUS_POLL = 0.02  # seconds
_LONGEST_CAUSE = 600  # characters of torch's message


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train together. Every one of them must call each collective."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def turns(self, count: int) -> range:
        """Return this process's share of `count` jobs, padded past the end to an equal number."""
        padded = math.ceil(count / self.world_size) * self.world_size
        return range(self.rank, padded, self.world_size)

    def all_gather(self, value: Result) -> list[Result]:
        """Return every process's value, in the order of their ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce_sum(self, values: torch.Tensor) -> list[float]:
        """Return the sum of each value over the processes."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over the processes."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast(self, value: float) -> float:
        """Return the main process's value of a number that is never negative."""
        return self.all_reduce_max(value if self.is_main else 0.0)[0]

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Do the work in the main process alone, and return its result in every process."""
        with self.barrier():
            result = work() if self.is_main else None
        return cast(Result, self.all_gather(result)[0])

    @contextmanager
    def barrier(self) -> Iterator[None]:
        """Wait until every process has run the block, and raise any one's error in all.

        The block may take any time, but must use no collective.
        """
        if self.world_size == 1:
            yield
            return
        # An outcome is wrapped in a tuple, since a bare None means that the block still runs.
        own = Future[tuple[Exception | None]]()
        all_done = Future[list[Any]]()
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
        """Exchange outcomes until all have one, so that only a lost process causes a timeout."""
        try:
            outcomes = [None]
            while not all(outcomes):
                outcome = None
                if wait([own], _HEARTBEAT).done:
                    outcome = own.result()
                outcomes = self.all_gather(outcome)
            all_done.set_result(outcomes)
        except Exception as error:  # for the main thread to raise
            all_done.set_exception(error)


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def reporting_lost_contact() -> Iterator[None]:
    """Turn a failed exchange between the processes into a message that says how to go on."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not _CONTACT.search(str(error)):
            raise
        without_stack = str(error).partition("Exception raised from")[0]
        cause = " ".join(without_stack.split())[:_LONGEST_CAUSE]
        what = "An exchange between the processes failed."
        if _LOST.search(cause):
            what = (
                "Lost contact with another process: it ended, or was silent for longer than "
                "parallel.timeout."
            )
        raise ShoestringError(
            f"{what} Run the same command to go on from the last checkpoint. The cause: {cause}"
        ) from error


def init_process_group(settings: ParallelSettings) -> ProcessGroup:
    """Join the processes that torchrun started, if it started several, and return their group."""
    if world_size() == 1:
        return SINGLE_PROCESS
    timeout = settings.timeout
    if not dist.is_initialized():
        patience = max(timeout, _MIN_RENDEZVOUS_WAIT)
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
        dist.init_process_group(
            distributed_backend(),
            store=dist.PrefixStore(_agree_on_prefix(store, rank, size, patience), store),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
        )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return ProcessGroup(dist.get_rank(), dist.get_world_size())


def _agree_on_prefix(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """Return a new prefix for the store's keys, which is the same in every process.

    After a restart, the store still holds the dead processes' addresses under the old one.
    """
    own = secrets.token_hex(8)
    if rank == 0:
        store.set("shoestring/attempt", own)
        for other in range(1, size):
            theirs = store.get(f"{own}/{other}").decode()
            store.set(f"{own}/seen/{theirs}", "")
        return own
    until = time.monotonic() + patience
    while time.monotonic() < until:
        attempt = store.get("shoestring/attempt").decode()  # perhaps still the last one's
        store.set(f"{attempt}/{rank}", own)
        if store.check([f"{attempt}/seen/{own}"]):
            return attempt
        time.sleep(_RENDEZVOUS_POLL)
    raise ShoestringError("The first process did not answer. Check its log, and start again.")
