"""Worker processes, for the Python that threads cannot spread over the cores.

They are fresh interpreters on pipes. Those of `multiprocessing` would run the user's script again,
or fork a process that holds threads and a GPU, and they outlive a parent that is killed.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, TypeVar

from shoestring.errors import ShoestringError
from shoestring.utils.cores import usable_cores

Task = TypeVar("Task")
Result = TypeVar("Result")

_BYTES_PER_WORKER = 2**22  # of text: less is done before a process has started
_AHEAD = 8  # tasks for each worker, so that one long task does not idle the others
_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Workers:
    """A pool of processes. Until `start` finds enough work for two, the caller does it all."""

    def __init__(self) -> None:
        self._all: list[_Worker] = []
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        self._threads: ThreadPoolExecutor | None = None  # each waits for a worker
        weakref.finalize(self, _end_workers, self._all)

    def __len__(self) -> int:
        return len(self._all)

    def start(self, text_bytes: float) -> None:
        """Start as many workers as that much text repays, if they are not running already."""
        cores = usable_cores()
        count = int(min(cores, text_bytes / _BYTES_PER_WORKER))
        if count > 1:
            self._threads = self._threads or ThreadPoolExecutor(cores, "worker")
            while len(self._all) < count:
                self._all.append(_Worker())
                self._idle.put(self._all[-1])

    def close(self) -> None:
        """End the workers at once, whatever they are doing."""
        for worker in self._all:
            worker.process.kill()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        _end_workers(self._all)
        self._idle = SimpleQueue()
        self._threads = None

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """End the workers if the block fails or is interrupted."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def submit(self, function: Callable[[Task], Result], task: Task) -> Future[Result]:
        """Have a worker begin on one task or, without workers, do it now."""
        return self._submit(function, pickle.dumps(function), task)

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Yield the results in order. Each worker keeps one copy of `function`, and its cache."""
        if not self._all:
            yield from map(function, tasks)
            return
        pickled = pickle.dumps(function)
        futures = (self._submit(function, pickled, task) for task in tasks)
        pending = deque(islice(futures, _AHEAD * len(self)))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()

    def _submit(
        self, function: Callable[[Task], Result], pickled: bytes, task: Task
    ) -> Future[Result]:
        if self._threads:
            return self._threads.submit(self._run, pickled, task)
        done: Future[Result] = Future()
        done.set_result(function(task))
        return done

    def _run(self, function: bytes, task: object) -> Any:
        """Wait for an idle worker, and return its result for the task."""
        worker = self._idle.get()
        try:
            return worker.run(function, task)
        finally:
            self._idle.put(worker)


class _Worker:
    """One process, which runs `serve`."""

    def __init__(self) -> None:
        self._function = b""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            # Ctrl-C is for the parent, which then ends them.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def run(self, function: bytes, task: object) -> Any:
        """Return what a pickled function gives for a task. It is sent only if it is a new one."""
        assert self.process.stdin and self.process.stdout
        fresh = None
        if function is not self._function:
            fresh = function
            self._function = function
        try:
            _send(self.process.stdin, (fresh, pickle.dumps(task)))
            result, error = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.process.kill()
            raise ShoestringError(
                f"A process that prepares text ended with status {self.process.wait()}, most "
                "likely for want of memory. Free some or allow fewer cores, and repeat the command."
            ) from None
        if error:
            raise error
        return result


def _end_workers(workers: list[_Worker]) -> None:
    """Kill the workers, wait for them and empty the list."""
    while workers:
        with suppress(OSError), workers.pop().process as process:
            process.kill()


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve() -> None:
    """Run as a worker: answer each task on standard input, until the parent closes the pipe."""
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("r+b") as nowhere:  # so that no library touches the pipes
        os.dup2(nowhere.fileno(), 0)
        os.dup2(nowhere.fileno(), 1)
    inbox: SimpleQueue[tuple[bytes | None, bytes]] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(pickle.load(requests))
        finally:  # the pipe closes however the parent ends
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        fresh, task = inbox.get()
        result = None
        failure = None
        try:
            if fresh:
                function = pickle.loads(fresh)
            result = function(pickle.loads(task))
        except Exception as error:
            error.add_note(traceback.format_exc())
            failure = error
        with suppress(OSError):
            _send(replies, (result, failure))
