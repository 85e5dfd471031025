"""Writing files and folders so that they are whole or absent, and reading back their JSON."""

import errno
import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from shoestring.errors import InputError, ShoestringError

PathLike = str | os.PathLike[str]
NEW_FOLDER = "Choose another folder with --out."
PARTIAL = ".partial"  # ends the hidden name of what is being written
LOCK = ".lock"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(ShoestringError, OSError):
    """A failed write, whose message names the place and the remedy."""


@contextmanager
def writing(path: Path, elsewhere: str = "write somewhere else") -> Iterator[None]:
    """Turn a failed write inside into an error that names `path` and advises to go `elsewhere`.

    The system's own errors name no file. Of nested uses, the outermost words the message.
    """
    try:
        yield
    except OSError as error:
        cause = error
        if isinstance(error, WriteError):
            cause = cast(OSError, error.__cause__)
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
    """Return strict JSON, in which NaN and infinity, which other parsers reject, are null."""
    try:
        return json.dumps(value, indent=indent, default=str, allow_nan=False)
    except ValueError:
        return json.dumps(_replace_non_finite(value), indent=indent, default=str)


def _replace_non_finite(value: Any) -> Any:
    """Return a value with None for each NaN and infinity, at any depth."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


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
    """Write indented, strict JSON, in one step."""
    write_text(path, to_json(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 in one step, so that a crash leaves either the old file or the new one."""
    partial = _name_partial(path)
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
    """Refuse an output file that exists, or whose folder does not."""
    if os.path.lexists(path):
        raise InputError(f"--out {path} exists already. Name a new file, or delete that one.")
    if not path.parent.is_dir():
        raise InputError(f"--out {path} is in no folder that exists. Make that folder first.")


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
    fills_in_place = folder.is_dir() and all(map(is_clutter, folder.iterdir()))
    partial = _name_partial(folder)
    if fills_in_place:
        partial = _name_partial(folder / "new")
    if not resumable:
        shutil.rmtree(partial, ignore_errors=True)
    keeps_partial = resumable
    try:
        with writing(folder):
            partial.mkdir(parents=True, exist_ok=True)
            yield partial
            for path in [*partial.rglob("*"), partial]:
                sync(path)
            if fills_in_place:
                _move_up(partial)
            else:
                remove(folder)
                partial.replace(folder)
            sync(partial.parent)
        keeps_partial = False
    except InputError:  # another attempt would end in the same way
        keeps_partial = False
        raise
    finally:
        if not keeps_partial:
            shutil.rmtree(partial, ignore_errors=True)


def _move_up(partial: Path) -> None:
    """Move all that a folder holds into its parent or, after an error, nothing."""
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
    """Delete a folder, if it exists. It is renamed first, so a crash never leaves half of it."""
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


def _name_partial(path: Path) -> Path:
    """Return the hidden name under which a file or a folder is written."""
    return path.with_name(f".{path.name}{PARTIAL}")


def is_unfinished(path: Path) -> bool:
    """Tell whether a path is a file or a folder that is being written, or that a crash left."""
    return path.name.startswith(".") and path.name.endswith(PARTIAL)


def is_clutter(path: Path) -> bool:
    """Tell whether a folder may hold this path and still count as empty."""
    return is_unfinished(path) or path.name in (LOCK, ".DS_Store", "lost+found")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
