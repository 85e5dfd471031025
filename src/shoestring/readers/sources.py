"""From what the user typed to the files that it names."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from shoestring.errors import InputError
from shoestring.readers.first_rules import ReadingRules, choose_rules
from shoestring.readers.kinds import READABLE_KINDS, kind_by_name
from shoestring.readers.own_output import is_model, is_own_output
from shoestring.readers.selection import SNIFFED_BYTES, VENDORED, is_hidden, is_worth_opening
from shoestring.readers.splits import Split, is_named_after, split_of
from shoestring.utils.files import read_json
from shoestring.utils.units import format_count, listed

log = logging.getLogger(__name__)

SAMPLE = "sample"  # the name of the bundled text
HUB = "hf:"  # opens the name of a dataset on the Hugging Face Hub
_SAMPLE_FOLDER = Path(__file__).parent.parent / "data" / "sample"
_NOT_TEXT = ("run.json", "train-offsets.bin", "model.safetensors")  # anyone's runs and models
_IGNORE_FILES = (".git/info/exclude", ".gitignore", ".ignore")  # the last has the last word


class _IgnoreFile(NamedTuple):
    """The patterns of a file such as .gitignore, and the folder that they are for."""

    folder: Path
    patterns: GitIgnoreSpec


def absolute(name: str) -> str:
    """Return a corpus's name in a form that means the same from any working directory."""
    if name == SAMPLE:
        return name
    if not name.startswith(HUB):
        return str(Path(name).expanduser().absolute())
    path, colon, rest = name.removeprefix(HUB).partition(":")
    if path and Path(path).is_dir():
        return f"{HUB}{Path(path).absolute()}{colon}{rest}"
    return name


def find_files(names: Iterable[str], discovery: str = "full") -> dict[Path, str]:
    """Return each file once, in the order named, and sorted within a folder or a glob.

    With each comes the part of its path that the user did not type, which may name a split.
    """
    rules = choose_rules(discovery=discovery)
    by_real_path = {}
    for name in names:
        for file, inner in _Search(name, rules).find_text_files().items():
            by_real_path[file.resolve()] = (file, inner)
    return dict(by_real_path.values())


def find_split(folder: Path, split: Split, ending: str = "") -> list[Path]:
    """Return a published task's files of one split: dev.csv, DEV-00.parquet or dev/part.jsonl.

    A file with an unknown suffix counts only where there is no other, as it may be a backup.
    """
    named = [path for path in sorted(folder.iterdir()) if is_named_after(path.name, split, ending)]
    files = list(find_files(str(path) for path in named))
    return [file for file in files if kind_by_name(file.name)] or files


def matches(pattern: str) -> list[Path]:
    """Return the files and folders that a glob matches."""
    return [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207


class _Search:
    """The search for the text files under one name, which says what it leaves out."""

    def __init__(self, name: str, rules: ReadingRules) -> None:
        self._name = name
        self._rules = rules
        self._path = Path(name).expanduser()
        self._typed_depth = _count_typed_parts(self._path)
        self._own: set[Path] = set()
        self._ignored: set[Path] = set()
        self._is_output: dict[Path, bool] = {}  # a glob's matches share their folders

    def find_text_files(self) -> dict[Path, str]:
        """Return the files, each with the part of its path that the user did not type."""
        path = self._path
        if self._name == SAMPLE:
            return {file: file.name for file in sorted(_SAMPLE_FOLDER.glob("*.txt"))}
        if path.is_file():
            return {path: path.name}
        tops = [path] if path.is_dir() else matches(str(path))
        if not tops:
            raise InputError(
                f"Cannot find {self._name}. Name a file, a folder or a glob, or `{SAMPLE}` for the "
                "bundled text."
            )
        found = {file for top in tops for file in self._enter(top)}
        # Letter case must not change the order, or a corpus would differ from system to system.
        ordered = sorted(found, key=lambda file: ([part.casefold() for part in file.parts], file))
        readable = [file for file in ordered if self._may_hold_text(file)]
        skipped = sorted(found.difference(readable))
        if not readable:
            raise self._explain_lack_of_text(skipped)
        self._warn_of_left_out(readable, skipped)
        return {file: "/".join(file.parts[self._typed_depth :]) for file in readable}

    def _may_hold_text(self, file: Path) -> bool:
        head = b"\0"  # as good as binary, for a file of unknown kind that cannot be opened
        if not kind_by_name(file.name) and os.access(file, os.R_OK):
            with file.open("rb") as opened:
                head = opened.read(SNIFFED_BYTES)
        return is_worth_opening(file.name, head, not self._rules.opens_unknown_suffixes)

    def _explain_lack_of_text(self, skipped: list[Path]) -> InputError:
        name = self._name
        if self._own:
            return InputError(
                f"{name} has no text files but shoestring's own output: "
                f"{listed(sorted(self._own))}. Name other text, or name a file outright to have "
                "it read."
            )
        if self._ignored:
            ignored = listed(sorted(self._ignored))
            return InputError(f"{name} has only ignored or vendored text: {ignored}. Name that.")
        problem = f"{name} has no text files"
        if skipped:
            problem += f", only {listed(file.name for file in skipped)}"
        return InputError(f"{problem}. These kinds are read: {READABLE_KINDS}.")

    def _warn_of_left_out(self, readable: list[Path], skipped: list[Path]) -> None:
        name = self._name
        if self._own:
            own = listed(sorted(self._own))
            log.warning(f"Left out runs, models and other output in {name}: {own}.")
        if self._ignored:
            ignored = listed(sorted(self._ignored))
            log.warning(f"Skipped what is vendored, generated or ignored in {name}: {ignored}.")
        if not skipped:
            return
        notice = f"Skipped files of other kinds in {name}: {listed(file.name for file in skipped)}."
        kept_bytes = sum(file.stat().st_size for file in readable)
        lost_bytes = sum(file.stat().st_size for file in skipped)
        if lost_bytes > kept_bytes:
            total = format_count(kept_bytes + lost_bytes)
            notice += f" That is most of it: {format_count(lost_bytes)} of {total} bytes."
        log.warning(notice)

    def _enter(self, top: Path) -> Iterator[Path]:
        """Yield the files at or under a glob's match, unless the way leads through what is skipped.

        A glob can reach into a run or a dependency, so every folder on its way is looked at.
        """
        ignore_files: list[_IgnoreFile] = []
        for depth in range(self._typed_depth, len(top.parts) + 1):
            place = Path(*top.parts[:depth])
            if self._is_run_or_model(place):
                self._own.add(place)
                return
            if place == top:  # what the last part of a glob matches is meant, even if it is ignored
                break
            if depth > self._typed_depth and self._is_ignored(place, ignore_files):
                return
            ignore_files += self._read_ignore_files(place)
        yield from self._walk(top, ignore_files, frozenset())

    def _walk(
        self, path: Path, ignore_files: list[_IgnoreFile], above: frozenset[Path]
    ) -> Iterator[Path]:
        """Yield the files at or under a path. `above` are the real folders on the way to it."""
        if path.is_file():
            yield path
        elif not path.is_dir() or path.resolve() in above:  # a link to nowhere, or in a circle
            return
        elif (path / "dataset_dict.json").is_file() and (path / "train").is_dir():
            for split in self._list_saved_splits(path):
                yield from self._walk(split, ignore_files, above)
        elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
            for shard in read_json(path / "state.json").get("_data_files", []):
                yield path / Path(shard["filename"]).name
        elif not os.access(path, os.R_OK | os.X_OK):
            raise InputError(f"Cannot look inside {path}. Change its permissions, or leave it out.")
        else:
            ignore_files = ignore_files + self._read_ignore_files(path)
            for child in path.iterdir():
                if is_hidden(child.name):
                    continue
                is_output = any(os.access(child / mark, os.F_OK) for mark in _NOT_TEXT)
                if is_output or self._is_run_or_model(child):
                    self._own.add(child)
                elif not self._is_ignored(child, ignore_files):
                    yield from self._walk(child, ignore_files, above | {path.resolve()})

    def _list_saved_splits(self, folder: Path) -> list[Path]:
        """Return the splits to read in a folder that `datasets` saved, and name the others."""
        wanted = []
        for split in sorted(filter(Path.is_dir, folder.iterdir())):
            is_known = self._rules.keeps_splits_apart and split_of(f"{split.name}/")
            if split.name == "train" or is_known:
                wanted.append(split)
            else:
                log.warning(f"Not reading the split {split.name} of {folder}.")
        return wanted

    def _is_run_or_model(self, place: Path) -> bool:
        """Tell whether a path is shoestring's output, or a model that the user did not name."""
        if place not in self._is_output:
            was_found = len(place.parts) > self._typed_depth
            self._is_output[place] = is_own_output(place) or (was_found and is_model(place))
        return self._is_output[place]

    def _read_ignore_files(self, folder: Path) -> list[_IgnoreFile]:
        if not self._rules.skips_ignored_files:
            return []
        found = []
        for name in _IGNORE_FILES:
            if os.access(folder / name, os.R_OK):
                lines = (folder / name).read_text("utf-8-sig", "replace").splitlines()
                found.append(_IgnoreFile(folder, GitIgnoreSpec.from_lines(lines)))
        return found

    def _is_ignored(self, path: Path, ignore_files: list[_IgnoreFile]) -> bool:
        """Tell whether a path is vendored or ignored, and remember it for the notice if so."""
        is_ignored = self._rules.skips_ignored_files and bool(VENDORED.fullmatch(path.name))
        for folder, patterns in ignore_files:
            relative = path.relative_to(folder).as_posix()
            if path.is_dir():
                relative += "/"
            verdict = patterns.check_file(relative).include
            if verdict is not None:
                is_ignored = verdict
        if is_ignored:
            self._ignored.add(path)
        return is_ignored


def _count_typed_parts(path: Path) -> int:
    """Return how many parts of a path come before the first with a wildcard."""
    if path.is_dir():
        return len(path.parts)
    return len(list(takewhile(lambda part: not glob.has_magic(part), path.parts)))
