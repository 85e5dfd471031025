"""Keeping a slow or failing observer from holding up training."""

import logging
import queue
import threading
import time
from concurrent.futures import Future, wait

from shoestring.events import Event, Finished, Inspected
from shoestring.protocols import Observer

log = logging.getLogger(__name__)

_PATIENCE = 5.0  # seconds of waiting in all, besides a share of the training time
_PATIENCE_SHARE = 0.1
_AT_THE_END = 30.0  # seconds
_BACKLOG = 10_000  # events
_TENSOR_BACKLOG = 9  # the same, before an event with copies of the weights


class BackgroundObserver:
    """Calls an observer on a thread of its own, and waits for it only while that costs little."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._name = getattr(observer, "__name__", type(observer).__name__)
        self._pending = queue.SimpleQueue[tuple[Event, Future[None]] | None]()
        self._patience = _PATIENCE
        self._has_failed = False
        self._has_dropped = False
        threading.Thread(target=self._serve, name="observer", daemon=True).start()

    def __call__(self, event: Event) -> None:
        is_last = isinstance(event, Finished)
        is_behind = self._pending.qsize() > _allowed_backlog(event)
        if self._has_failed or (is_behind and not is_last):
            self._warn_of_a_gap()
            return
        done = Future[None]()
        start = time.monotonic()
        self._pending.put((event, done))
        wait([done], self._seconds_to_wait(event))
        self._patience -= time.monotonic() - start
        if done.done():
            done.result()
        elif is_last:
            self._warn_of_a_gap()

    def _seconds_to_wait(self, event: Event) -> float:
        if isinstance(event, Finished):
            return _AT_THE_END
        return max(0.0, self._patience + _PATIENCE_SHARE * event.usage.seconds)

    def close(self) -> None:
        """End the thread, and drop the events that it has not reached."""
        self._has_failed = True
        self._pending.put(None)

    def _serve(self) -> None:
        """Pass each pending event to the observer, until it fails or is closed."""
        for event, done in iter(self._pending.get, None):
            try:
                if not self._has_failed:
                    self._observer(event)
            except Exception as error:  # whatever it is, training matters more
                self._has_failed = True
                log.warning(f"Going on without the observer {self._name}, which failed: {error!r}")
            except BaseException as error:  # sys.exit and the like are meant
                done.set_exception(error)
                continue
            done.set_result(None)

    def _warn_of_a_gap(self) -> None:
        if not (self._has_dropped or self._has_failed):
            self._has_dropped = True
            log.warning(f"The observer {self._name} is too slow, and misses some events.")


def _allowed_backlog(event: Event) -> int:
    """Return how many events may be pending before this one is dropped."""
    if isinstance(event, Inspected) and (event.weights or event.gradients):
        return _TENSOR_BACKLOG
    return _BACKLOG
