"""What the user sees on standard error: progress, and anything out of the ordinary."""

import logging
import sys
import time

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from shoestring.events import (
    Evaluated,
    Event,
    Finished,
    RolledBack,
    Sampled,
    Started,
    Updated,
    Usage,
)
from shoestring.utils.console import muting_if_gone
from shoestring.utils.units import format_count, format_duration

log = logging.getLogger(__name__)

_REDRAW_SECONDS = 0.25  # of the bar in a terminal
_LINES_PER_RUN = 10  # anywhere else
_LINE_SECONDS = 60.0  # between those lines, at most
_TEXT_COLUMNS = 62  # beside the bar

_PROBLEMS = {
    "loss": "the loss is not finite",
    "gradients": "the gradients are not finite",
    "weights": "the weights are not finite",
    "spike": "the loss spiked",
}


class ProgressDisplay:
    """Shows progress as a bar in a terminal, and as occasional lines in a log."""

    def __init__(self, peak_flops: float) -> None:
        self._peak_flops = peak_flops
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._live: Live | None = None
        self._start = Event(0.0, Usage())
        self._shown = self._start
        self._shown_at = 0.0
        self._losses: list[float] = []

    def __call__(self, event: Event) -> None:
        with muting_if_gone(sys.stderr):
            self._follow(event)

    def _follow(self, event: Event) -> None:
        if isinstance(event, Started):
            self._start = event
            self._note_shown(event)
            if sys.stderr.isatty() and not self._console.is_dumb_terminal:
                self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False)
                self._live.start()
        elif isinstance(event, Updated) and not event.skipped:
            self._losses.append(event.metrics["loss"])
            if self._is_due(event):
                self._show(event)
        elif isinstance(event, Evaluated) and not event.final:
            scores = "  ".join(f"{k} {v:.3f}" for k, v in event.scores.metrics.items())
            print(f"{event.progress:4.0%}  held out: {scores}", file=sys.stderr)
        elif isinstance(event, Finished):
            if self._losses:
                self._show(event)
            self.close()

    def close(self) -> None:
        with muting_if_gone(sys.stderr):
            if self._live:
                self._live.stop()

    def _is_due(self, event: Event) -> bool:
        waited = time.monotonic() - self._shown_at
        if self._live:
            return waited >= _REDRAW_SECONDS
        lines_before = int(self._shown.progress * _LINES_PER_RUN)
        lines_now = int(event.progress * _LINES_PER_RUN)
        return lines_now > lines_before or waited >= _LINE_SECONDS

    def _note_shown(self, event: Event) -> None:
        self._shown = event
        self._shown_at = time.monotonic()
        self._losses = []

    def _show(self, event: Event) -> None:
        """Describe the updates since the last showing."""
        before = self._shown.usage
        now = event.usage
        seconds = now.seconds - before.seconds
        gained = max(1e-12, event.progress - self._start.progress)
        left = (now.seconds - self._start.usage.seconds) * (1 - event.progress) / gained
        line = (
            f"{event.progress:4.0%}  {format_duration(left)} left  "
            f"loss {sum(self._losses) / len(self._losses):.3f}  "
            f"{format_count((now.tokens - before.tokens) / seconds)} tokens/s  "
            f"{(now.flops - before.flops) / seconds / self._peak_flops:.0%} of peak"
        )
        self._note_shown(event)
        if self._live:
            row = Table.grid(padding=(0, 1))
            width = max(4, min(40, self._console.width - _TEXT_COLUMNS))
            row.add_row(ProgressBar(1.0, event.progress, width), Text(line, no_wrap=True))
            self._live.update(row, refresh=True)
        else:
            print(f"{line}  step {event.step}", file=sys.stderr, flush=True)


def report_trouble(event: Event) -> None:
    """Log a resume, a skipped update, a sample or a roll-back, even where no progress is shown."""
    if isinstance(event, Started) and event.step:
        log.info(
            f"Resuming from step {event.step:,}, with {event.progress:.0%} of the budget spent."
        )
    elif isinstance(event, Updated) and event.skipped in _PROBLEMS:
        log.warning(f"Skipped update {event.step:,}: {_PROBLEMS[event.skipped]}.")
    elif isinstance(event, Sampled):
        log.info(f"Sample at step {event.step:,}: {' '.join(event.text.split())}")
    elif isinstance(event, RolledBack):
        log.warning(f"Went back to the weights of step {event.to_step:,}.")
