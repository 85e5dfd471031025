"""Requests to stop, to save or to cut the budget, agreed on by all processes."""

from shoestring.budget.clock import Clock
from shoestring.distributed.group import ProcessGroup
from shoestring.utils.signals import Control

_UNCUT = -1.0  # below any total, so that the maximum over the processes finds a cut


class SyncedControl:
    """Requests reach one process at any moment. After `sync`, all of them act on the same ones."""

    def __init__(self, control: Control, clock: Clock, group: ProcessGroup) -> None:
        self.stop = False
        self._save = False
        self._total = _UNCUT
        self._control = control
        self._clock = clock
        self._group = group

    def cut_budget(self, total: float) -> None:
        """Make the clock aim at this total from the next `sync` on."""
        self._total = total

    def take_save_request(self) -> bool:
        """Tell whether a save has been asked for, and clear the request."""
        was_asked = self._save
        self._save = False
        return was_asked

    def clear_stop(self) -> None:
        """Forget a stop that has been heeded, so that the loop can be iterated again."""
        self.stop = False
        self._control.stop_requested = False

    def sync(self) -> None:
        """Take over the requests of every process. All processes must call."""
        control = self._control
        save_requested = control.save_requested
        if save_requested:  # else a request that arrives just now would be lost
            control.save_requested = False
        stop, save, signal, total = self._group.all_reduce_max(
            control.stop_requested, save_requested, control.signal or 0, self._total
        )
        self.stop = bool(stop)
        if save:
            self._save = True
        if signal and not control.signal:
            control.signal = int(signal)
        if total >= 0:
            self._clock.aim_at(total)
