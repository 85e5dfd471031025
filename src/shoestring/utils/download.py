"""Fetching what a user named on the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any

from shoestring.errors import InputError, ShoestringError

_OWNERLESS = re.compile(r"(distil)?gpt2.*|(distil|ro|al|xlm-ro)?berta?-.+|t5-.+")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def download(name: str, patterns: list[str], problem: str, remedy: str) -> Path:
    """The folder is named after its commit. `problem` and `remedy` are for a wrong name.

    A mistyped path, such as runs/name, must not turn into a download. A name from `at_revision`
    gets that revision, and any other the newest.
    """
    repository, _, revision = name.partition("@")
    owned = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository)
    is_name = (owned and not Path(repository).parent.exists()) or _OWNERLESS.fullmatch(repository)
    if name.endswith(".json") or not is_name:
        raise InputError(f"{problem}. {remedy}")
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):  # most calls find everything in the cache
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    try:
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, tqdm_class=Bar
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated. Ask for access on its page on the Hub, then {_LOG_IN}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{problem}, here or on the Hub. {remedy} If it is private, {_LOG_IN}."
        ) from error
    except Exception as error:  # network and disk errors share no base class
        if any(isinstance(each, errors.OfflineModeIsEnabled) for each in _chain(error)):
            raise ShoestringError(
                f"{name} is no local path and is not wholly downloaded, and HF_HUB_OFFLINE keeps "
                "the Hub offline. Unset it, or name a local folder."
            ) from error
        kind, cause = diagnosis(error)
        advice = (
            f"Check the name, and {_LOG_IN}"
            if kind is InputError
            else "Repeat the command once that is mended; finished files are kept"
        )
        raise kind(f"Cannot download {name} from the Hub: {cause}. {advice}.") from error
    return Path(folder)


def at_revision(name: str, revision: str | None) -> str:
    """Return the name under which `download` fetches one revision of a repository."""
    if revision is None:
        return name
    return f"{without_revision(name)}@{revision}"


def without_revision(name: str) -> str:
    return name.partition("@")[0]


def diagnosis(error: BaseException) -> tuple[type[ShoestringError], str]:
    """Whether the request was at fault, and the first cause, which the client wraps in others."""
    chain = _chain(error)
    for each in chain:
        if status := getattr(getattr(each, "response", None), "status_code", None):
            said = getattr(each, "server_message", None)
            kind = InputError if status in (400, 401, 403, 404) else ShoestringError
            return kind, f"it answered {status}" + (f" ({said})" if said else "")
    words = " ".join(str(chain[-1]).split()).rstrip(".")
    return ShoestringError, f"{type(chain[-1]).__name__}: {words}"


def is_downloaded(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    except HFValidationError:
        return False


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__cause__)]
