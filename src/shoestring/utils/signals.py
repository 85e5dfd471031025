"""Asking a running loop for a save or a stop, and the signals that do so."""

import _thread
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_LONGEST_ALARM = 1e8  # seconds: three years, and the most that macOS takes
_IMPORT_PATIENCE = 10.0  # seconds for which a signal waits for an import to end
_RETRY = 0.05  # seconds until a signal that had to wait is sent again
_UNWINDING = 1.0  # seconds after raising `Signalled` in which further signals are ignored
_PATIENT_INTERRUPTS = 2  # presses of Ctrl-C that wait for a save


class Control:
    """Asks a running loop to save or to stop, which it does after the current update.

    It is safe to use from any thread or signal handler.
    """

    def __init__(self) -> None:
        self.save_requested = False
        self.stop_requested = False
        self.signal: int | None = None  # the one that asked for the stop, if any did

    def request_save(self) -> None:
        """Save a checkpoint, and go on."""
        self.save_requested = True

    def request_stop(self) -> None:
        """Save, and end with status `interrupted`."""
        self.stop_requested = True


class Signalled(BaseException):
    """A signal came while there was nothing to save."""


class ExitOnSignal:
    """The command line's handler, outside the loop: it raises `Signalled` where that is safe."""

    def __init__(self) -> None:
        self.control = Control()
        self._due = math.inf  # the time from which a signal raises
        self._has_raised = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self.control.signal is None:
            # A library can swallow the exception, so leave a request too, and heed a later signal.
            self.control.signal = number
            self._due = now
            self.control.request_stop()
        if now < self._due:
            return
        # An extension module that is cut off as it loads may abort, or raise something else.
        callers = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        if "<frozen importlib._bootstrap>" in callers and now < self._due + _IMPORT_PATIENCE:
            _signal_again(number)
            return
        self._due = now + _UNWINDING
        self._has_raised = True
        raise Signalled(number)

    @contextmanager
    def unwrapping(self) -> Iterator[None]:
        """Raise `Signalled` again if a library in the block has turned it into another error."""
        try:
            yield
        except Exception as error:
            if self._has_raised:
                raise Signalled(self.control.signal) from error
            raise

    def note_unraisable(self, lost: Any) -> None:
        """Signal again if `Signalled` was raised in a finaliser, where Python drops exceptions."""
        if isinstance(lost.exc_value, Signalled):
            self._due = time.monotonic()
            _signal_again(lost.exc_value.args[0])
        else:
            sys.__unraisablehook__(lost)


def _signal_again(number: int) -> None:
    """Have the main thread get the signal again in a moment."""

    def wait_and_signal() -> None:
        time.sleep(_RETRY)
        _thread.interrupt_main(signal.Signals(number))

    # `threading` takes locks, which a handler may not.
    _thread.start_new_thread(wait_and_signal, ())


def stop_signals() -> list[signal.Signals]:
    """List the signals of this platform that stop a run. Under nohup, a hang-up stays ignored."""
    names = ["SIGINT", "SIGTERM", "SIGUSR1"]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        names.append("SIGHUP")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def stopping_on_signals(control: Control) -> Iterator[None]:
    """Turn a signal inside the block into a request to stop, and pass it on after the block."""
    interrupts = 0

    def ask_for_a_stop(number: int, _frame: FrameType | None) -> None:
        nonlocal interrupts
        if number == signal.SIGINT:
            interrupts += 1
        if interrupts > _PATIENT_INTERRUPTS:
            raise KeyboardInterrupt  # a way out of an update that hangs
        control.signal = control.signal or number
        control.request_stop()

    if not control.stop_requested:
        control.signal = None  # left over from an earlier run
    with _handling(stop_signals(), ask_for_a_stop):
        yield
    if control.signal:
        signal.raise_signal(control.signal)


@contextmanager
def failing_after(seconds: float, error: Exception) -> Iterator[None]:
    """Raise `error` in the block if it outlasts `seconds`, on platforms with an alarm signal."""
    if seconds <= 0:
        raise error
    if not hasattr(signal, "setitimer") or not _in_main_thread():
        yield
        return

    def fail(_number: int, _frame: FrameType | None) -> None:
        raise error

    with _handling([signal.SIGALRM], fail):
        signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_ALARM))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle those signals with `handler` inside the block. Only the main thread can do that."""
    before = {number: signal.signal(number, handler) for number in numbers if _in_main_thread()}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
