"""Addresses such as s3://bucket/texts, through fsspec. They are copied into the cache."""

import glob
import logging
import re
from pathlib import Path, PurePosixPath

from filelock import FileLock

from shoestring.data.cache import make_folder
from shoestring.errors import InputError, ShoestringError
from shoestring.utils.files import fingerprint, read_json, write_json
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PACKAGES |= {"http": "aiohttp", "https": "aiohttp"}
_PATIENCE = 120  # seconds, for which a server may be silent


def is_address(name: str) -> bool:
    return bool(re.match(r"[a-z][\w+.:-]+://", name))


def mirrored(address: str, cache: Path) -> str:
    """The name of a local copy. Only files that have changed are fetched again."""
    shown = re.sub(r"//[^/]*@|\?\w+=.*", lambda part: "//" * (part[0][0] == "/"), address)
    try:
        return _mirror(address, shown, make_folder(cache / "downloads" / fingerprint(address)))
    except ImportError as error:
        package = _PACKAGES.get(address.partition(":")[0])
        remedy = f"pip install {package}" if package else error
        raise InputError(f"{shown} needs more packages: {remedy}.") from error
    except ShoestringError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise _explain(error, address, shown) from error


def _explain(error: BaseException, address: str, shown: str) -> ShoestringError:
    """Tell a wrong address from a server or a network that has failed."""
    if isinstance(error, FileNotFoundError) and _is_web(address):
        error = error.__cause__ or error  # fsspec calls every failed request a missing file
    status = getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return InputError(f"Cannot find {shown}. Check the address.")
    if status:
        reason = f"the server answered {status} {getattr(error, 'message', '')}".strip()
    else:
        reason = f"{type(error).__name__}: {error}".replace(address, shown)[:300]
    if isinstance(error, ValueError) and not isinstance(error, OSError):
        return InputError(f"Cannot find {shown}: {reason}. Check the address.")
    return ShoestringError(
        f"Cannot read {shown}: {reason}. Check the network and your credentials, or try again "
        "later. Finished files are kept."
    )


def _is_web(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def _options(address: str) -> dict[str, object]:
    """Return the file system's options. A download may take any time, as long as it goes on."""
    if not _is_web(address):
        return {}
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=_PATIENCE, sock_read=_PATIENCE)
    return {"client_kwargs": {"timeout": timeout}}


def _mirror(address: str, shown: str, folder: Path) -> str:
    import fsspec

    system, path = fsspec.core.url_to_fs(address, **_options(address))
    is_web = _is_web(address)
    is_glob = glob.has_magic(path) and not is_web
    if is_file := not is_glob and (is_web or system.isfile(path)):
        root, files = path.rpartition("/")[0], [path]
    else:
        root = re.split(r"/?[^/]*[*?[]", path)[0].rstrip("/")
        files = [f for top in (system.glob(path) if is_glob else [path]) for f in system.find(top)]
    if not files:
        raise FileNotFoundError
    inner = {file.removeprefix(root).lstrip("/"): file for file in files}
    inner = {name.partition("?")[0] if is_web else name: file for name, file in inner.items()}
    if any(".." in PurePosixPath(name).parts or "\\" in name for name in inner):
        raise InputError(f"{shown} holds a name that leads out of its folder. Rename it.")
    copy, record = folder / "files", folder / ".stamps.json"
    with FileLock(folder / ".lock"):
        stamps = read_json(record) if record.is_file() else {}
        for gone in stamps.keys() - inner.keys():
            (copy / gone).unlink(missing_ok=True)
        for name, file in inner.items():
            stamp = fingerprint(str(sorted(system.info(file).items())))
            if stamps.get(name) != stamp or not (copy / name).is_file():
                system.get_file(file, str(folder / ".partial"))
                (folder / ".partial").replace(make_folder((copy / name).parent) / Path(name).name)
                write_json(record, stamps := stamps | {name: stamp})
    log.info(f"{shown} is {counted(len(inner), 'file')}, copied to {copy}.")
    return str(copy / next(iter(inner)) if is_file else copy)
