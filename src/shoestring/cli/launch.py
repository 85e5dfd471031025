"""--devices N: this same command, under torchrun."""

import logging
import os
import re
import signal
from collections.abc import Sequence

from shoestring.distributed.env import world_size
from shoestring.errors import InputError, ShoestringError

_SAVE_SECONDS = 600  # that torchrun waits, after it has passed on a signal


def wants_launch(devices: int | None) -> bool:
    if devices is not None and not 1 <= devices <= 1024:
        raise InputError("--devices must be from 1 to 1,024.")
    if devices and world_size() > 1:
        raise InputError("torchrun has started the processes already. Leave out --devices.")
    return (devices or 1) > 1


def launch(words: Sequence[str], devices: int) -> int:
    """Returns the main process's exit status, which torchrun itself would hide."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    rest = re.sub(r"\0--devices[=\0][^\0]*", "", "\0".join(words)).split("\0")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (cores or 1) // devices)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SAVE_SECONDS))
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    names = [name for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
    options = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={devices}",
        f"--signals-to-handle={','.join(names)}",
    ]
    try:
        torchrun([*options, "-m", "shoestring", *rest])
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        main = error.failures.get(0)
        if main is None or main.exitcode < 0:
            rank, first = error.get_first_failure()
            cause = first.signal_name() if first.exitcode < 0 else f"exit status {first.exitcode}"
            raise ShoestringError(
                f"A process was lost: number {rank} ended with {cause}. Run the same command to "
                "go on."
            ) from error
        return main.exitcode
    return 0
