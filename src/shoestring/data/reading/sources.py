"""From what the user typed to the files that it names."""

import glob
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path

from shoestring.data.reading.kinds import READ, is_hidden, is_worth_opening
from shoestring.data.reading.own_output import is_model, is_own_output
from shoestring.errors import InputError
from shoestring.utils.files import read_json

log = logging.getLogger(__name__)

SAMPLE, HUB = "sample", "hf:"
_SAMPLE_FOLDER = Path(__file__).parent.parent / "sample"
_NOT_TEXT = ("run.json", "train-offsets.bin", "model.safetensors")  # anyone's runs and models


def absolute(name: str) -> str:
    """A name that means the same from any working directory."""
    if name.startswith(HUB):
        path, colon, rest = name.removeprefix(HUB).partition(":")
        return (
            f"{HUB}{Path(path).absolute()}{colon}{rest}" if path and Path(path).is_dir() else name
        )
    if name == SAMPLE:
        return name
    return str(Path(name).expanduser().absolute())


def find_files(names: Iterable[str]) -> list[Path]:
    """Each file once, in the order named, and sorted within a folder or a glob."""
    files = (file for name in names for file in _expand(name))
    return list({file.resolve(): file for file in files}.values())


def matches(pattern: str) -> list[Path]:
    return [*map(Path, glob.glob(pattern, recursive=True))]  # noqa: PTH207


def _expand(name: str) -> list[Path]:
    if name == SAMPLE:
        return sorted(_SAMPLE_FOLDER.glob("*.txt"))
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    tops = [path] if path.is_dir() else matches(str(path))
    if not tops:
        raise InputError(
            f"Cannot find {name}. Name a file, a folder or a glob, or `{SAMPLE}` for the bundled "
            "text."
        )
    left_out: set[Path] = set()
    # A glob can reach into a run, so look at every folder from where the glob starts.
    fixed = path.parts if path.is_dir() else [*takewhile(_is_literal, path.parts)]
    files: set[Path] = set()

    @cache
    def is_ours(place: Path) -> bool:
        return is_own_output(place) or (len(place.parts) > len(fixed) and is_model(place))

    for top in tops:
        way = (Path(*top.parts[:depth]) for depth in range(len(fixed), len(top.parts) + 1))
        if owner := next(filter(is_ours, way), None):
            left_out.add(owner)
        else:
            files.update(_walk(top, is_ours, left_out))
    # Letter case must not change the order, or a corpus would differ from system to system.
    found = sorted(files, key=_in_any_case)
    readable = [file for file in found if is_worth_opening(file.name)]
    skipped = _listed([file.name for file in found if not is_worth_opening(file.name)])
    ours = _listed([*map(str, sorted(left_out))])
    if ours and not readable:
        raise InputError(
            f"{name} has no text files but shoestring's own output: {ours}. Name other text, or "
            "name a file outright to have it read."
        )
    if not readable:
        only = f", only {skipped}" if skipped else ""
        raise InputError(f"{name} has no text files{only}. These kinds are read: {READ}.")
    if ours:
        log.warning(f"Left out runs, models and other output in {name}: {ours}.")
    if skipped:
        log.warning(f"Skipped files of other kinds in {name}: {skipped}.")
    return readable


def _is_literal(part: str) -> bool:
    return not glob.has_magic(part)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if names[8:] else "")


def _in_any_case(path: Path) -> tuple[list[str], Path]:
    return [part.casefold() for part in path.parts], path


def _walk(
    path: Path,
    is_ours: Callable[[Path], bool],
    left_out: set[Path],
    above: frozenset[Path] = frozenset(),
) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir() or path.resolve() in above:  # a link that leads nowhere, or in a circle
        return
    elif (path / "dataset_dict.json").is_file() and (path / "train").is_dir():
        log.warning(f"Reading only the train split of {path}.")
        yield from _walk(path / "train", is_ours, left_out, above)
    elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        shards = read_json(path / "state.json").get("_data_files", [])
        yield from (path / Path(shard["filename"]).name for shard in shards)
    elif not os.access(path, os.R_OK | os.X_OK):
        raise InputError(f"Cannot look inside {path}. Change its permissions, or leave it out.")
    else:
        inside = above | {path.resolve()}
        for child in path.iterdir():
            if is_hidden(child.name):
                continue
            if any(os.access(child / mark, os.F_OK) for mark in _NOT_TEXT) or is_ours(child):
                left_out.add(child)
            else:
                yield from _walk(child, is_ours, left_out, inside)
