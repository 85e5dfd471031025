"""Addresses such as s3://bucket/texts, through fsspec. They are copied into the cache."""

import glob
import logging
import re
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from shoestring.errors import InputError, ShoestringError
from shoestring.utils.cache_folder import make_cache_folder
from shoestring.utils.files import LOCK, PARTIAL, read_json, write_json
from shoestring.utils.hashing import fingerprint
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_PACKAGES = {
    "s3": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "http": "aiohttp",
    "https": "aiohttp",
}
_PATIENCE = 120  # seconds, for which a server may be silent
_NOT_FOUND = (404, 410)  # HTTP statuses
_LONGEST_REASON = 300  # characters


def is_address(name: str) -> bool:
    """Tell whether a name is a URL, such as s3://bucket/texts."""
    return bool(re.match(r"[a-z][\w+.:-]+://", name))


def mirror_address(address: str, cache: Path) -> str:
    """Copy what an address names into the cache, and return the name of the copy.

    Only files that have changed are fetched again.
    """
    try:
        return _mirror(address, make_cache_folder(cache / "downloads" / fingerprint(address)))
    except ImportError as error:
        remedy = str(error)
        if package := _PACKAGES.get(address.partition(":")[0]):
            remedy = f"pip install {package}"
        raise InputError(f"{_hide_secrets(address)} needs more packages: {remedy}.") from error
    except ShoestringError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise _explain_failure(error, address) from error


def _hide_secrets(address: str) -> str:
    """Return an address without its user, password and query, for messages."""
    without_user = re.sub(r"//[^/]*@", "//", address)
    return re.sub(r"\?\w+=.*", "", without_user)


def _explain_failure(error: BaseException, address: str) -> ShoestringError:
    """Return an error that tells a wrong address from a server or a network that has failed."""
    shown = _hide_secrets(address)
    if isinstance(error, FileNotFoundError) and _is_web(address):
        error = error.__cause__ or error  # fsspec calls every failed request a missing file
    status = getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status in _NOT_FOUND:
        return InputError(f"Cannot find {shown}. Check the address.")
    if status:
        reason = f"the server answered {status} {getattr(error, 'message', '')}".strip()
    else:
        reason = f"{type(error).__name__}: {error}".replace(address, shown)[:_LONGEST_REASON]
    if isinstance(error, ValueError) and not isinstance(error, OSError):
        return InputError(f"Cannot find {shown}: {reason}. Check the address.")
    return ShoestringError(
        f"Cannot read {shown}: {reason}. Check the network and your credentials, or try again "
        "later. Finished files are kept."
    )


def _is_web(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def _choose_options(address: str) -> dict[str, object]:
    """Return the file system's options. A download may take any time, as long as it goes on."""
    if not _is_web(address):
        return {}
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=_PATIENCE, sock_read=_PATIENCE)
    return {"client_kwargs": {"timeout": timeout}}


def _mirror(address: str, folder: Path) -> str:
    """Bring the copy in `folder` up to date, and return the name of its one file or its folder."""
    import fsspec

    shown = _hide_secrets(address)
    system, path = fsspec.core.url_to_fs(address, **_choose_options(address))
    is_one_file = _is_web(address) or (not glob.has_magic(path) and system.isfile(path))
    if is_one_file:
        name = path.rpartition("/")[2]
        if _is_web(address):
            name = name.partition("?")[0]
        files = {name: path}
    else:
        files = _list_files(system, path)
    if any(".." in PurePosixPath(name).parts or "\\" in name for name in files):
        raise InputError(f"{shown} holds a name that leads out of its folder. Rename it.")
    copy = folder / "files"
    with FileLock(folder / LOCK):
        _fetch_changes(system, files, copy)
    log.info(f"{shown} is {counted(len(files), 'file')}, copied to {copy}.")
    if is_one_file:
        return str(copy / name)
    return str(copy)


def _list_files(system: Any, path: str) -> dict[str, str]:
    """Return the paths of the files in a remote folder or glob, by their names inside it."""
    root = re.split(r"/?[^/]*[*?[]", path)[0].rstrip("/")  # the part before any wildcard
    tops = system.glob(path) if glob.has_magic(path) else [path]
    files = [file for top in tops for file in system.find(top)]
    if not files:
        raise FileNotFoundError
    return {file.removeprefix(root).lstrip("/"): file for file in files}


def _fetch_changes(system: Any, files: dict[str, str], copy: Path) -> None:
    """Fetch the files that are new or have changed into `copy`, and delete those that are gone."""
    record = copy.parent / ".stamps.json"
    partial = copy.parent / PARTIAL
    stamps = read_json(record) if record.is_file() else {}
    for gone in stamps.keys() - files.keys():
        (copy / gone).unlink(missing_ok=True)
    for name, file in files.items():
        stamp = fingerprint(str(sorted(system.info(file).items())))
        if stamps.get(name) == stamp and (copy / name).is_file():
            continue
        system.get_file(file, str(partial))
        make_cache_folder((copy / name).parent)
        partial.replace(copy / name)
        stamps[name] = stamp
        write_json(record, stamps)
