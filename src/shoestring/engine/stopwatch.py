"""A clock that stands still while the process does: asleep, stopped or frozen."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_INTERVAL = 0.1  # seconds between the thread's looks at the time
_LONGEST_GAP = 0.5  # seconds between two looks that can be no suspension


class Stopwatch:
    """Measures time without suspensions: long gaps between readings in which nothing computed.

    A slow update or a wait for data counts, since a thread goes on reading meanwhile.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._suspended = 0.0
        self._wall = time.perf_counter()
        self._processor = time.process_time()

    def read(self) -> float:
        """Return the time in seconds, less all suspensions so far."""
        with self._lock:
            wall = time.perf_counter()
            processor = time.process_time()
            gap = wall - self._wall
            computed = processor - self._processor
            if gap > _LONGEST_GAP and computed < gap / 2:
                self._suspended += gap - min(computed, _INTERVAL)
            self._wall = wall
            self._processor = processor
            return wall - self._suspended

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep a thread reading the time, so that only a suspension leaves a long gap."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_INTERVAL):
                self.read()

        threading.Thread(target=beat, name="stopwatch", daemon=True).start()
        try:
            yield
        finally:
            done.set()
