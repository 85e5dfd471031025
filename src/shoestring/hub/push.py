"""Publishing an export on the Hugging Face Hub."""

from pathlib import Path
from typing import TYPE_CHECKING

from shoestring.errors import InputError
from shoestring.hub.contents import visible_files
from shoestring.utils.download import diagnosis

if TYPE_CHECKING:
    from huggingface_hub import HfApi, RepoUrl


def require_pushable(repository: str) -> None:
    from huggingface_hub import get_token
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise InputError(f"--push {repository} is no repository name. Write OWNER/NAME.") from None
    if get_token() is None:
        raise InputError("--push needs a login. Run `hf auth login`, or set HF_TOKEN.")


def push(folder: Path, repository: str, public: bool) -> str:
    """Returns the repository's address."""
    from huggingface_hub import CommitOperationAdd, HfApi

    hub = HfApi()
    paths = {path.relative_to(folder).as_posix(): path for path in visible_files(folder)}
    try:
        address = _repository(hub, repository, public)
        files = [CommitOperationAdd(name, path) for name, path in paths.items()]
        hub.create_commit(address.repo_id, files, commit_message="Upload a shoestring model")
    except InputError:
        raise
    except Exception as error:  # network, permission and name errors share no base class
        kind, cause = diagnosis(error)
        advice = " Check the name, and that your token may write." if kind is InputError else ""
        raise kind(
            f"Cannot push to {repository} on the Hub: {cause}.{advice} The export is in {folder}; "
            "repeat the command to push it."
        ) from error
    return str(address)


def _repository(hub: "HfApi", name: str, public: bool) -> "RepoUrl":
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return hub.create_repo(name, private=not public)
    except HfHubHTTPError as error:  # it may be there already, with a visibility of its own
        if error.response.status_code not in (403, 409):
            raise
        address = hub.create_repo(name, private=not public, exist_ok=True)
    if not public and not hub.model_info(address.repo_id).private:
        raise InputError(f"{name} is public. Pass --public, or name another repository.")
    return address
