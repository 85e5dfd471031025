"""Carrying out --devices N, by running the same command under torchrun."""

import logging
import os
import signal
from collections.abc import Sequence

from shoestring.distributed.env import world_size
from shoestring.errors import InputError, ShoestringError
from shoestring.utils.cores import usable_cores

_SAVE_SECONDS = 600  # that torchrun waits, after it has passed on a signal
_MOST_DEVICES = 1024
_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")


def wants_launch(devices: int | None) -> bool:
    """Tell whether --devices asks for several processes, and refuse a value that cannot work."""
    if devices is None:
        return False
    if not 1 <= devices <= _MOST_DEVICES:
        raise InputError(f"--devices must be from 1 to {_MOST_DEVICES:,}.")
    if world_size() > 1:
        raise InputError("torchrun has started the processes already. Leave out --devices.")
    return devices > 1


def launch(words: Sequence[str], devices: int) -> int:
    """Run a command line in several processes, and return the main one's exit status."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // devices)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SAVE_SECONDS))
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    signals = [name for name in _SIGNALS if hasattr(signal, name)]
    options = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={devices}",
        f"--signals-to-handle={','.join(signals)}",
    ]
    try:
        torchrun([*options, "-m", "shoestring", *_without_devices(words)])
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        main = error.failures.get(0)
        if main is not None and main.exitcode >= 0:
            return main.exitcode
        rank, first = error.get_first_failure()
        cause = first.signal_name() if first.exitcode < 0 else f"exit status {first.exitcode}"
        raise ShoestringError(
            f"A process was lost: number {rank} ended with {cause}. Run the same command to go on."
        ) from error
    return 0


def _without_devices(words: Sequence[str]) -> list[str]:
    """Return a command line without `--devices N` or `--devices=N`."""
    kept = []
    remaining = iter(words)
    for word in remaining:
        if word == "--devices":
            next(remaining)
        elif not word.startswith("--devices="):
            kept.append(word)
    return kept
