"""Checkpoints on disk: one folder per step, written atomically, and checked before use."""

import json
import logging
import re
import shutil
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from shoestring.errors import ShoestringError
from shoestring.store.state import Checkpoint
from shoestring.utils.files import PARTIAL, atomic_directory, file_sha256, read_json, remove

log = logging.getLogger(__name__)

VERSION = 1
_STATE, _TENSORS, _CHECKSUMS = "state.json", "tensors.safetensors", "checksums.json"
_TENSOR = "$tensor"


class DamagedError(Exception):
    pass


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """Oldest first, by step: names and file times both mislead."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, state: Checkpoint) -> None:
        tensors: dict[str, Tensor] = {}
        outline = {"version": VERSION, **split(state, tensors)}
        try:
            with atomic_directory(self.path(step)) as fresh:
                (fresh / _STATE).write_bytes(json.dumps(outline).encode())
                save_file(_writable(tensors), fresh / _TENSORS)
                shutil.copymode(fresh / _STATE, fresh / _TENSORS)  # safetensors ignores the umask
                sums = {name: file_sha256(fresh / name) for name in (_STATE, _TENSORS)}
                (fresh / _CHECKSUMS).write_bytes(json.dumps(sums).encode())
        except (OSError, SafetensorError) as error:
            raise ShoestringError(
                f"Cannot save a checkpoint in {self.folder}: {error}. The earlier ones are intact. "
                "Make room, then run the same command to go on."
            ) from error

    def load(self, step: int) -> Checkpoint:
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
        return join(read_json(folder / _STATE, VERSION), tensors)

    def load_first(self, steps: list[int], set_aside: bool = True) -> tuple[int, Checkpoint] | None:
        """The first of these that is intact. Only a run's owner may set the others aside."""
        for step in steps:
            try:
                return step, self.load(step)
            except DamagedError as error:
                moved = f" It is set aside as {self._set_aside(step).name}." if set_aside else ""
                log.warning(f"{error}{moved}")
        return None

    def prune(self, keep: int | None, spared: Collection[int]) -> None:
        for step in self.steps()[:-keep] if keep else []:
            if step not in spared:
                remove(self.path(step))
        for leftover in self.folder.glob(f".*{PARTIAL}"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _set_aside(self, step: int) -> Path:
        path = self.path(step)
        places = (path.with_name(f"damaged-{number}-{path.name}") for number in count(1))
        return path.rename(next(place for place in places if not place.exists()))


def split(state: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Move the tensors of `state` into `tensors`, and return the rest with references to them."""
    if isinstance(state, Tensor):
        tensors[path] = state.detach()
        return {_TENSOR: path}
    if isinstance(state, Mapping):
        return {key: split(value, tensors, f"{path}/{key}") for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [split(value, tensors, f"{path}/{index}") for index, value in enumerate(state)]
    return state


def join(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(outline, dict):
        if _TENSOR in outline:
            return tensors[outline[_TENSOR]]
        return {key: join(value, tensors) for key, value in outline.items()}
    if isinstance(outline, list):
        return [join(value, tensors) for value in outline]
    return outline


def snapshot(state: Checkpoint) -> Checkpoint:
    """A copy on the host, which training cannot change."""
    tensors: dict[str, Tensor] = {}
    outline = split(state, tensors)
    return join(outline, {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()})


def _writable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do."""
    seen, separate = set(), {}
    for name, given in tensors.items():
        tensor = given.cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    return separate
