"""Keeping a slow or failing observer from holding up training."""

import logging
import queue
import threading
import time
from concurrent.futures import Future, wait

from shoestring.events import Event, Finished, Inspected
from shoestring.protocols import Observer

log = logging.getLogger(__name__)

_PATIENCE, _PATIENCE_SHARE, _AT_THE_END = 5.0, 0.1, 30.0  # seconds; of the training time; seconds
_BACKLOG, _TENSOR_BACKLOG = 10_000, 9  # events


class BackgroundObserver:
    """Calls it on a thread of its own, and waits for it only as long as that costs little."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._name = getattr(observer, "__name__", type(observer).__name__)
        self._pending = queue.SimpleQueue[tuple[Event, Future[None]] | None]()
        self._patience = _PATIENCE
        self._has_failed = self._has_dropped = False
        threading.Thread(target=self._serve, name="observer", daemon=True).start()

    def __call__(self, event: Event) -> None:
        is_last = isinstance(event, Finished)
        backlog = (
            _TENSOR_BACKLOG
            if isinstance(event, Inspected) and (event.weights or event.gradients)
            else _BACKLOG
        )
        if self._has_failed or (not is_last and self._pending.qsize() > backlog):
            self._warn_of_a_gap()
            return
        done, start = Future[None](), time.monotonic()
        self._pending.put((event, done))
        allowed = self._patience + _PATIENCE_SHARE * event.usage.seconds
        wait([done], _AT_THE_END if is_last else max(0.0, allowed))
        self._patience -= time.monotonic() - start
        if done.done():
            done.result()
        elif is_last:
            self._warn_of_a_gap()

    def close(self) -> None:
        self._has_failed = True
        self._pending.put(None)

    def _serve(self) -> None:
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
