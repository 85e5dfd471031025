"""The program: its commands, and the way that every failure ends."""

import gc
import logging
import signal
import sys
import time

import typer

import shoestring
from shoestring.cli import chat, embed, inference, study, train
from shoestring.cli.output import Notices
from shoestring.distributed.env import is_worker
from shoestring.errors import ShoestringError, is_out_of_memory
from shoestring.utils.console import configure_streams, printable, say
from shoestring.utils.files import to_json
from shoestring.utils.signals import ExitOnSignal, Signalled, stop_signals

_WAIT_FOR_MAIN = 5  # seconds

app = typer.Typer(
    help="Pretrain the best language model that a fixed compute budget can buy.\n\n"
    "Try: shoestring train sample --budget 30s",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    train.train,
    train.plan,
    train.prepare,
    inference.evaluate,
    inference.generate,
    chat.chat,
    train.finetune,
    inference.predict,
    embed.embed,
    study.compare,
    study.calibrate,
    study.report,
    inference.export,
    train.recipes,
):
    app.command()(command)


def run(words: list[str], leaving: ExitOnSignal | None = None) -> int:
    """Carry out one command line, and return its exit status."""
    if words == ["--version"]:
        print(f"shoestring {shoestring.__version__}")
        return 0
    if is_worker() and words[:1] not in (["train"], ["finetune"]):
        return 0  # the other commands are the main process's alone
    log = logging.getLogger("shoestring")
    notices = Notices()
    log.setLevel(logging.ERROR if is_worker() else logging.INFO)
    log.addHandler(notices)
    words = words or ["--help"]
    leaving = leaving or ExitOnSignal()
    shared = (leaving.control, words)  # which a command finds in `context.obj`
    try:
        with leaving.unwrapping():
            return app(words, prog_name="shoestring", standalone_mode=False, obj=shared) or 0
    except typer.TyperException as error:
        return _fail(f"{error.format_message().rstrip('.')}. See --help.", 2, words)
    except ShoestringError as error:
        return _fail(str(error), error.exit_status, words)
    except OSError as error:
        return _fail(str(error), 1, words)
    except Exception as error:
        if is_out_of_memory(error):
            return _fail("Out of memory. Choose a smaller model, or lower eval.batch.", 1, words)
        _fail(f"This is a bug in shoestring: {error!r}", 1, words)
        raise
    finally:
        log.removeHandler(notices)


def run_as_process(early_signals: list[int]) -> int:
    """Carry out this process's command line, and act on its signals, even those that came first."""
    configure_streams()
    gc.set_threshold(100_000)  # by default, collecting takes a third of the time to import torch
    words = sys.argv[1:]
    numbers = stop_signals()
    leaving = ExitOnSignal()
    sys.unraisablehook = leaving.note_unraisable
    try:
        try:
            for number in numbers:
                signal.signal(number, leaving)
            for early in early_signals:
                signal.raise_signal(early)
            return run(words, leaving)
        finally:
            for number in numbers:
                signal.signal(number, signal.SIG_IGN)  # nothing may change the exit status now
            gc.freeze()  # or Python would search every object once more on its way out
    except Signalled as error:
        message = "Interrupted. Run the same command to go on."
        return _fail(message, 128 + error.args[0], words, status="interrupted")


def _fail(message: str, exit_status: int, words: list[str], **more: str) -> int:
    """Print an error, as JSON too if the command line asks for that, and return `exit_status`."""
    if is_worker():
        # The main process has most likely failed alike. If so, torchrun ends us meanwhile.
        for number in stop_signals():
            signal.signal(number, signal.SIG_DFL)
        time.sleep(_WAIT_FOR_MAIN)
    say(f"Error: {printable(message)}", sys.stderr)
    if "--json" in words and not is_worker():
        say(to_json({"error": message, **more}), sys.stdout)
    return exit_status
