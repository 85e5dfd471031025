"""Atomic writes of files and folders, JSON and CSV, and the hashes that name cache entries."""

import csv
import errno
import hashlib
import io
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from shoestring.errors import InputError, ShoestringError

PathLike = str | os.PathLike[str]
NEW_FOLDER = "Choose another folder with --out."
PARTIAL, LOCK = ".partial", ".lock"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class WriteError(ShoestringError, OSError):
    """A failed write, whose message names the place and the remedy."""


@contextmanager
def writing(path: Path, elsewhere: str = "write somewhere else") -> Iterator[None]:
    """The system's own errors name no file. Of nested uses, the outermost words the message."""
    try:
        yield
    except OSError as error:
        cause = cast(OSError, error.__cause__) if isinstance(error, WriteError) else error
        if cause.errno is None:  # as NumPy reports a short write
            problem = f"the disk is full, or the file is over a size limit ({cause}). Make room"
        elif cause.errno in NO_ROOM:
            problem = f"{cause.strerror}. Make room"
        else:
            problem = f"{cause}. Put that right"
        failure = WriteError(f"Cannot write {path}: {problem} and try again, or {elsewhere}.")
        failure.errno = cause.errno
        raise failure from cause


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity, which other parsers reject, become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    try:
        return json.dumps(value, indent=indent, default=str, allow_nan=False)
    except ValueError:
        return json.dumps(finite(value), indent=indent, default=str)


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """Read a JSON object, and refuse one whose format is newer than `version`."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object. Restore it from a copy.")
    if version is not None and content.get("version") not in range(1, version + 1):
        raise InputError(
            f"{path} has format version {content.get('version')!r}, and this release reads up to "
            f"{version}. Upgrade shoestring."
        )
    return content


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    partial = _partial(path)
    try:
        with writing(path):
            partial.write_text(text, encoding="utf-8", newline="\n")
            sync(partial)
            partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def require_new_file(path: Path) -> None:
    if os.path.lexists(path) or not path.parent.is_dir():
        raise InputError(
            f"--out {path} must be a new file in a folder that exists. Choose another."
        )


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that gets the name `path` once it is whole, unless that is taken by then."""
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")  # no other command shares it
    try:
        with writing(path):
            with partial.open("xb") as file:
                yield file
            sync(partial)
            try:
                path.touch(exist_ok=False)  # of several commands, only one succeeds in this
            except FileExistsError:
                raise InputError(
                    f"{path} appeared while this command ran, and is left as it is. Choose "
                    "another --out."
                ) from None
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_directory(folder: Path, resumable: bool = False) -> Iterator[Path]:
    """Yield a folder that takes the place of `folder` once it is whole and on disk.

    It starts empty or, if `resumable`, with whatever an interrupted attempt left in it.
    """
    folder = folder.resolve()
    # An empty folder stays: it may be a mount point or a shell's working directory.
    inside = folder.is_dir() and all(map(is_clutter, folder.iterdir()))
    partial = _partial(folder / "new" if inside else folder)
    if not resumable:
        shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(folder):
            partial.mkdir(parents=True, exist_ok=True)
            yield partial
            for path in [*partial.rglob("*"), partial]:
                sync(path)
            if inside:
                _move_up(partial)
            else:
                remove(folder)
                partial.replace(folder)
            sync(partial.parent)
        resumable = False
    except InputError:
        resumable = False
        raise
    finally:
        if not resumable:
            shutil.rmtree(partial, ignore_errors=True)


def _move_up(partial: Path) -> None:
    """All that it holds or, after an error, nothing."""
    paths = sorted(partial.iterdir())
    try:
        for path in paths:
            path.replace(partial.parent / path.name)
    except BaseException:
        for path in paths:
            if not path.exists():
                (partial.parent / path.name).replace(path)
        raise


def remove(folder: Path) -> None:
    """Rename first, so that a crash never leaves half a folder under its real name."""
    if folder.exists():
        doomed = folder.with_name(f".{folder.name}.old{PARTIAL}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def require_vacant(folder: Path, remedy: str) -> None:
    """Refuse an output folder that holds anything, or that cannot be made."""
    nearest = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. {remedy}")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not writable. {remedy}")
    if folder.exists():
        names = sorted(path.name for path in folder.iterdir() if not is_clutter(path))
        if names:
            raise InputError(f"{folder} is not empty: it holds {names[0]}. {remedy}")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_root(setting: str | None = None) -> Path:
    if setting:
        return Path(setting).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoestring"


def fingerprint(*values: Any) -> str:
    """A short name for JSON values, equal exactly when they are."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def is_clutter(path: Path) -> bool:
    unfinished = path.name.startswith(".") and path.name.endswith(PARTIAL)
    return unfinished or path.name in (LOCK, ".DS_Store", "lost+found")


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def to_csv(names: Sequence[str], rows: Iterable[Mapping[str, Any]], header: bool = True) -> str:
    lines = [_csv_line(row.get(name) for name in names) for row in rows]
    if header:
        lines.insert(0, _csv_line(names))
    return "".join(lines)


def column_names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """List the names that any of the rows has, in the order in which they first appear."""
    return [*dict.fromkeys(name for row in rows for name in row)]


def _csv_line(cells: Iterable[Any]) -> str:
    file = io.StringIO()
    # The writer quotes a cell for the characters of its own line end only, so it is given both.
    csv.writer(file, lineterminator="\r\n").writerow(map(_inert, cells))
    return file.getvalue().removesuffix("\r\n") + "\n"


def _inert(cell: Any) -> Any:
    """Text that would be run as a formula gets an apostrophe before it. A list is JSON."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
