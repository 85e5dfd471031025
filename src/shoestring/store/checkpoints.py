"""Checkpoints on disk: one folder per step, written atomically, and checked before use."""

import json
import logging
import re
import shutil
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from shoestring.errors import ShoestringError
from shoestring.store.migrations import upgrade_checkpoint
from shoestring.store.state import Checkpoint
from shoestring.utils.files import PARTIAL, atomic_directory, read_json, remove
from shoestring.utils.hashing import file_sha256

log = logging.getLogger(__name__)

VERSION = 1
_STATE = "state.json"
_TENSORS = "tensors.safetensors"
_CHECKSUMS = "checksums.json"
_TENSOR = "$tensor"  # the key of a reference to a tensor


class DamagedError(Exception):
    """A checkpoint's files are missing, or do not match their checksums."""


class Checkpoints:
    """A folder with a checkpoint for each of some steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in rising order."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, state: Checkpoint) -> None:
        """Write a checkpoint. Its folder appears only once it is whole."""
        tensors: dict[str, Tensor] = {}
        outline = {"version": VERSION, **extract_tensors(state, tensors)}
        try:
            with atomic_directory(self.path(step)) as fresh:
                (fresh / _STATE).write_bytes(json.dumps(outline).encode())
                save_file(_make_writable(tensors), fresh / _TENSORS)
                shutil.copymode(fresh / _STATE, fresh / _TENSORS)  # safetensors ignores the umask
                sums = {name: file_sha256(fresh / name) for name in (_STATE, _TENSORS)}
                (fresh / _CHECKSUMS).write_bytes(json.dumps(sums).encode())
        except (OSError, SafetensorError) as error:
            raise ShoestringError(
                f"Cannot save a checkpoint in {self.folder}: {error}. The earlier ones are intact. "
                "Make room, then run the same command to go on."
            ) from error

    def load(self, step: int) -> Checkpoint:
        """Return a step's checkpoint in today's format, or raise `DamagedError`."""
        folder = self.path(step)
        try:
            sums = dict(json.loads((folder / _CHECKSUMS).read_bytes()))
            for name in (_STATE, _TENSORS):
                if file_sha256(folder / name) != sums.get(name):
                    raise ValueError(f"{name} does not match its checksum")
            # Copies, since the file is mapped into memory and will be pruned one day.
            tensors = {name: held.clone() for name, held in load_file(folder / _TENSORS).items()}
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError) as error:
            raise DamagedError(f"The checkpoint {folder} is damaged: {error}.") from error
        stored = insert_tensors(read_json(folder / _STATE, VERSION), tensors)
        return cast(Checkpoint, upgrade_checkpoint(stored))

    def load_first(self, steps: list[int], set_aside: bool = True) -> tuple[int, Checkpoint] | None:
        """Return the first of these steps whose checkpoint is intact, with that checkpoint.

        Only the process that holds the run's lock may set the damaged ones aside.
        """
        for step in steps:
            try:
                return step, self.load(step)
            except DamagedError as error:
                if set_aside:
                    log.warning(f"{error} It is set aside as {self._set_aside(step).name}.")
                else:
                    log.warning(str(error))
        return None

    def read_latest(self) -> tuple[int, Checkpoint] | None:
        """Return the latest intact checkpoint with its step, and change nothing on disk."""
        return self.load_first(self.steps()[::-1], set_aside=False)

    def prune(self, keep: int | None, spared: Collection[int]) -> None:
        """Delete half-written checkpoints, and all but the latest `keep` and the `spared` steps."""
        if keep:
            for step in self.steps()[:-keep]:
                if step not in spared:
                    remove(self.path(step))
        for leftover in self.folder.glob(f".*{PARTIAL}"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _set_aside(self, step: int) -> Path:
        """Rename a damaged checkpoint, and return its new path."""
        path = self.path(step)
        places = (path.with_name(f"damaged-{number}-{path.name}") for number in count(1))
        return path.rename(next(place for place in places if not place.exists()))


def extract_tensors(state: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Put the tensors of `state` into `tensors`, and return an outline with references to them."""
    if isinstance(state, Tensor):
        tensors[path] = state.detach()
        return {_TENSOR: path}
    if isinstance(state, Mapping):
        return {key: extract_tensors(part, tensors, f"{path}/{key}") for key, part in state.items()}
    if isinstance(state, list | tuple):
        return [extract_tensors(part, tensors, f"{path}/{n}") for n, part in enumerate(state)]
    return state


def insert_tensors(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Return the state that `extract_tensors` took apart."""
    if isinstance(outline, dict):
        if _TENSOR in outline:
            return tensors[outline[_TENSOR]]
        return {key: insert_tensors(part, tensors) for key, part in outline.items()}
    if isinstance(outline, list):
        return [insert_tensors(part, tensors) for part in outline]
    return outline


def copy_to_host(state: Checkpoint) -> Checkpoint:
    """Return a copy in the host's memory, which training cannot change."""
    tensors: dict[str, Tensor] = {}
    outline = extract_tensors(state, tensors)
    copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    return insert_tensors(outline, copies)


def _make_writable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors as safetensors needs them: on the host, and sharing no memory."""
    seen = set()
    separate = {}
    for name, given in tensors.items():
        tensor = given.cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        if memory in seen:  # as with tied weights
            tensor = tensor.clone()
        seen.add(memory)
        separate[name] = tensor
    return separate
