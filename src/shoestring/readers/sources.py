"""From what the user typed to the files that it names."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path

from pathspec import GitIgnoreSpec

from shoestring.errors import InputError
from shoestring.readers.context import READ
from shoestring.readers.kinds import kind_by_name
from shoestring.readers.own_output import is_model, is_own_output
from shoestring.readers.selection import (
    VENDORED,
    Split,
    is_hidden,
    is_named_after,
    is_worth_opening,
    listed,
    split_of,
)
from shoestring.utils.files import read_json
from shoestring.utils.units import format_count

log = logging.getLogger(__name__)

SAMPLE, HUB = "sample", "hf:"
_SAMPLE_FOLDER = Path(__file__).parent.parent / "sample"
_NOT_TEXT = ("run.json", "train-offsets.bin", "model.safetensors")  # anyone's runs and models
_IGNORE_FILES = (".git/info/exclude", ".gitignore", ".ignore")  # the last has the last word

Rules = tuple[tuple[Path, GitIgnoreSpec], ...]  # each with the folder that it is for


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


def find_files(names: Iterable[str], discovery: str = "full") -> dict[Path, str]:
    """Each file once, in the order named, and sorted within a folder or a glob.

    With each comes the part of its path that the user did not type, which may name a split.
    """
    found = (pair for name in names for pair in _Search(name, discovery == "basic").files().items())
    return dict({file.resolve(): (file, inner) for file, inner in found}.values())


def find_split(folder: Path, split: Split, ending: str = "") -> list[Path]:
    """Return a published task's files of one split: dev.csv, DEV-00.parquet or dev/part.jsonl.

    A file with an unknown suffix counts only where there is no other, as it may be a backup.
    """
    named = [path for path in sorted(folder.iterdir()) if is_named_after(path.name, split, ending)]
    files = [*find_files(map(str, named))]
    return [file for file in files if kind_by_name(file.name)] or files


def matches(pattern: str) -> list[Path]:
    return [*map(Path, glob.glob(pattern, recursive=True))]  # noqa: PTH207


class _Search:
    def __init__(self, name: str, is_basic: bool) -> None:
        self._name, self._path, self._is_basic = name, Path(name).expanduser(), is_basic
        parts = self._path.parts
        literal = takewhile(lambda part: not glob.has_magic(part), parts)
        self._typed = len(parts if self._path.is_dir() else [*literal])
        self._own: set[Path] = set()
        self._ignored: set[Path] = set()
        self._is_ours = cache(self._is_ours)  # type: ignore[method-assign]

    def files(self) -> dict[Path, str]:
        name, path = self._name, self._path
        if name == SAMPLE:
            return {file: file.name for file in sorted(_SAMPLE_FOLDER.glob("*.txt"))}
        if path.is_file():
            return {path: path.name}
        tops = [path] if path.is_dir() else matches(str(path))
        if not tops:
            raise InputError(
                f"Cannot find {name}. Name a file, a folder or a glob, or `{SAMPLE}` for the "
                "bundled text."
            )
        found = {file for top in tops for file in self._under(top)}
        # Letter case must not change the order, or a corpus would differ from system to system.
        ordered = sorted(found, key=lambda file: ([*map(str.casefold, file.parts)], file))
        readable = [file for file in ordered if self._is_text(file)]
        self._report(readable, sorted(found - {*readable}))
        return {file: "/".join(file.parts[self._typed :]) for file in readable}

    def _is_text(self, file: Path) -> bool:
        if kind_by_name(file.name) or not os.access(file, os.R_OK):
            return is_worth_opening(file.name, b"\0", self._is_basic)
        with file.open("rb") as opened:
            return is_worth_opening(file.name, opened.read(4096), self._is_basic)

    def _report(self, readable: list[Path], skipped: list[Path]) -> None:
        name, own, ignored = self._name, listed(sorted(self._own)), listed(sorted(self._ignored))
        others, outright = listed(file.name for file in skipped), "name a file outright"
        if own and not readable:
            raise InputError(
                f"{name} has no text files but shoestring's own output: {own}. Name other text, or "
                f"{outright} to have it read."
            )
        if ignored and not readable:
            raise InputError(f"{name} has only ignored or vendored text: {ignored}. Name that.")
        if not readable:
            only = f", only {others}" if others else ""
            raise InputError(f"{name} has no text files{only}. These kinds are read: {READ}.")
        if own:
            log.warning(f"Left out runs, models and other output in {name}: {own}.")
        if ignored:
            log.warning(f"Skipped what is vendored, generated or ignored in {name}: {ignored}.")
        if skipped:
            kept, lost = (sum(file.stat().st_size for file in some) for some in (readable, skipped))
            most = (
                f" That is most of it: {format_count(lost)} of {format_count(kept + lost)} bytes."
            )
            log.warning(f"Skipped files of other kinds in {name}: {others}.{most * (lost > kept)}")

    def _is_ours(self, place: Path) -> bool:
        return is_own_output(place) or (len(place.parts) > self._typed and is_model(place))

    def _under(self, top: Path) -> Iterator[Path]:
        """A glob can reach into a run or a dependency, so look at every folder on its way."""
        rules: Rules = ()
        for depth in range(self._typed, len(top.parts) + 1):
            place = Path(*top.parts[:depth])
            if self._is_ours(place):
                self._own.add(place)
                return
            # What the last part of a glob matches in the folder that was typed is meant.
            if self._typed < depth < len(top.parts) and self._is_ignored(place, rules):
                return
            rules += self._rules_in(place) if place != top else ()
        yield from self._walk(top, rules, frozenset())

    def _walk(self, path: Path, rules: Rules, above: frozenset[Path]) -> Iterator[Path]:
        if path.is_file():
            yield path
        elif not path.is_dir() or path.resolve() in above:  # a link to nowhere, or in a circle
            return
        elif (path / "dataset_dict.json").is_file() and (path / "train").is_dir():
            for split in sorted(filter(Path.is_dir, path.iterdir())):
                if split.name == "train" or (split_of(f"{split.name}/") and not self._is_basic):
                    yield from self._walk(split, rules, above)
                else:
                    log.warning(f"Not reading the split {split.name} of {path}.")
        elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
            shards = read_json(path / "state.json").get("_data_files", [])
            yield from (path / Path(shard["filename"]).name for shard in shards)
        elif not os.access(path, os.R_OK | os.X_OK):
            raise InputError(f"Cannot look inside {path}. Change its permissions, or leave it out.")
        else:
            rules += self._rules_in(path)
            for child in (each for each in path.iterdir() if not is_hidden(each.name)):
                is_output = any(os.access(child / mark, os.F_OK) for mark in _NOT_TEXT)
                if is_output or self._is_ours(child):
                    self._own.add(child)
                elif not self._is_ignored(child, rules):
                    yield from self._walk(child, rules, above | {path.resolve()})

    def _rules_in(self, folder: Path) -> Rules:
        files = (folder / name for name in _IGNORE_FILES if os.access(folder / name, os.R_OK))
        texts = (file.read_text("utf-8-sig", "replace") for file in files if not self._is_basic)
        return tuple((folder, GitIgnoreSpec.from_lines(text.splitlines())) for text in texts)

    def _is_ignored(self, path: Path, rules: Rules) -> bool:
        is_ignored = not self._is_basic and bool(VENDORED.fullmatch(path.name))
        for folder, spec in rules:
            verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * path.is_dir())
            is_ignored = is_ignored if verdict.include is None else verdict.include
        if is_ignored:
            self._ignored.add(path)
        return is_ignored
