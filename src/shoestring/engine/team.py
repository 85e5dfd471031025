"""The processes of one run, and the few ways in which they agree. The first one leads."""

import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shoestring.errors import ShoestringError

Result = TypeVar("Result")
_BEAT = 0.5  # seconds
_LOST = re.compile(r"connection (closed|reset)|timed out|timeout|broken pipe", re.IGNORECASE)
_CONTACT = re.compile(r"gloo|nccl|connection (closed|reset)|timed out", re.IGNORECASE)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def turns(self, count: int) -> range:
        """This process's share of that many jobs. All get as many, so some run past the end."""
        return range(self.rank, count + -count % self.size, self.size)

    def gather(self, value: Result) -> list[Result]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def add_up(self, values: torch.Tensor) -> list[float]:
        if self.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def highest(self, *values: float) -> list[float]:
        if self.size == 1:
            return [*values]
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def leaders(self, value: float) -> float:
        """The leader's, for a number that is never negative."""
        return self.highest(value if self.leads else 0.0)[0]

    def by_leader(self, work: Callable[[], Result]) -> Result:
        nothing: Any = None
        return self.by_each(work if self.leads else lambda: nothing)[0]

    def by_each(self, work: Callable[[], Result]) -> list[Result]:
        """It may take any time, but must not talk to the others. Its failure is everyone's."""
        if self.size == 1:
            return [work()]
        own, all_done = Future[tuple[Any, Exception | None]](), Future[list[Any]]()
        threading.Thread(target=self._beat, args=(own, all_done), daemon=True).start()
        try:
            own.set_result((work(), None))
        except (ShoestringError, OSError) as error:
            own.set_result((None, error))
        for _, failure in all_done.result():
            if failure:
                raise failure
        return [result for result, _ in all_done.result()]

    def _beat(self, own: Future[Any], all_done: Future[list[Any]]) -> None:
        """Signs of life, so that the timeout tells a lost process from a busy one."""
        try:
            while not all(
                outcomes := self.gather(own.result() if wait([own], _BEAT).done else None)
            ):
                pass
            all_done.set_result(outcomes)
        except Exception as error:  # for the main thread to raise
            all_done.set_exception(error)


ALONE = Team()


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
