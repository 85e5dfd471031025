"""How commands print. Results go to standard output, and all else to standard error."""

import logging
import sys

from shoestring.utils.console import printable, say
from shoestring.utils.files import to_json
from shoestring.utils.signals import Control

_LOGGED_SECONDS = 10  # between the lines of a progress meter, where there is no terminal
_TRY_AGAIN = 75  # the exit status EX_TEMPFAIL


class Notices(logging.Handler):
    """Prints the package's log. A record that is marked `passing` replaces the one before."""

    def __init__(self) -> None:
        super().__init__()
        self._last_said = 0.0
        self._warnings: set[str] = set()
        self._covered = 0  # columns of a terminal's line that a passing record stands on

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            line = f"Warning: {line}"
            if line in self._warnings:  # as each run of a comparison would repeat it
                return
            self._warnings.add(line)
        is_passing = hasattr(record, "passing")
        if is_passing and sys.stderr.isatty():
            say(line.ljust(self._covered), sys.stderr, end="\r")
            self._covered = len(line)
        elif not is_passing or record.created - self._last_said >= _LOGGED_SECONDS:
            say(line.ljust(self._covered), sys.stderr)
            self._last_said = record.created
            self._covered = 0


def show(result: object, text: str, as_json: bool) -> None:
    """Print a command's result as JSON, or else the text that describes it."""
    if as_json:
        say(to_json(result), sys.stdout)
    else:
        say(printable(text), sys.stdout)


def unfinished_status(control: Control) -> int:
    """Return the exit status of a command that was paused, or stopped by a signal."""
    if control.signal:
        return 128 + control.signal
    return _TRY_AGAIN
