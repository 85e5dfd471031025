"""Fetching what a user named on the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any

from shoestring.errors import InputError, ShoestringError

_OWNED = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OWNERLESS = re.compile(r"(distil)?gpt2.*|(distil|ro|al|xlm-ro)?berta?-.+|t5-.+")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_BAD_REQUESTS = (400, 401, 403, 404)  # HTTP statuses
_BAR_DELAY = 2  # seconds, since most calls find everything in the cache


def download(name: str, patterns: list[str], problem: str, remedy: str) -> Path:
    """Fetch the files of a repository that match `patterns`, and return their folder.

    The folder is named after its commit. A name from `at_revision` gets that revision, and any
    other the newest. `problem` and `remedy` make the message for a wrong name.
    """
    repository, _, revision = name.partition("@")
    if name.endswith(".json") or not _is_repository_name(repository):
        raise InputError(f"{problem}. {remedy}")
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        """A progress bar that shows only if the download takes a while."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _BAR_DELAY})

    try:
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, tqdm_class=DelayedBar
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
        if any(isinstance(each, errors.OfflineModeIsEnabled) for each in _list_causes(error)):
            raise ShoestringError(
                f"{name} is no local path and is not wholly downloaded, and HF_HUB_OFFLINE keeps "
                "the Hub offline. Unset it, or name a local folder."
            ) from error
        kind, cause = diagnosis(error)
        advice = "Repeat the command once that is mended; finished files are kept"
        if kind is InputError:
            advice = f"Check the name, and {_LOG_IN}"
        raise kind(f"Cannot download {name} from the Hub: {cause}. {advice}.") from error
    return Path(folder)


def _is_repository_name(name: str) -> bool:
    """Tell whether a name may be a repository's. A mistyped path, such as runs/name, is none."""
    if _OWNED.fullmatch(name):
        return not Path(name).parent.exists() or bool(_OWNERLESS.fullmatch(name))
    return bool(_OWNERLESS.fullmatch(name))


def at_revision(name: str, revision: str | None) -> str:
    """Return the name under which `download` fetches one revision of a repository."""
    if revision is None:
        return name
    return f"{without_revision(name)}@{revision}"


def without_revision(name: str) -> str:
    """Return the repository in a name such as owner/model@revision."""
    return name.partition("@")[0]


def diagnosis(error: BaseException) -> tuple[type[ShoestringError], str]:
    """Return the kind of error to raise for a failed request to the Hub, and its cause in words.

    The kind is `InputError` if the request was at fault.
    """
    causes = _list_causes(error)
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if not status:
            continue
        answer = f"it answered {status}"
        if message := getattr(cause, "server_message", None):
            answer += f" ({message})"
        if status in _BAD_REQUESTS:
            return InputError, answer
        return ShoestringError, answer
    words = " ".join(str(causes[-1]).split()).rstrip(".")
    return ShoestringError, f"{type(causes[-1]).__name__}: {words}"


def is_downloaded(name: str) -> bool:
    """Tell whether the Hub's cache on this machine holds a model of that name."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    except HFValidationError:
        return False


def _list_causes(error: BaseException | None) -> list[BaseException]:
    """Return an error, its cause, the cause of that, and so on."""
    causes = []
    while error is not None:
        causes.append(error)
        error = error.__cause__
    return causes
