"""Publishing an export on the Hugging Face Hub."""

import logging
from pathlib import Path, PurePosixPath

from shoestring.errors import InputError
from shoestring.exports.registry import EXPORT_FORMATS
from shoestring.hub.contents import ADAPTER_FILES, SENTENCE_FILES, SETTINGS, list_visible_files
from shoestring.utils.download import diagnosis

log = logging.getLogger(__name__)

# Left from another model, any of these could be loaded together with the new one.
_TRANSFORMERS_FILES = [
    *SETTINGS,
    *SENTENCE_FILES,
    ADAPTER_FILES,
    "*.safetensors",
    "*.safetensors.index.json",
    "pytorch_model*",
    "modeling_*.py",
    "configuration_*.py",
    "tokenization_*.py",
]


def require_pushable(repository: str) -> None:
    """Refuse a name that no repository can have, and a user who is not logged in."""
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
    """Make the export the repository's only model, in one commit, and return its address."""
    try:
        return _replace_model(folder, repository, public)
    except InputError:
        raise
    except Exception as error:  # network, permission and name errors share no base class
        kind, cause = diagnosis(error)
        message = f"Cannot push to {repository} on the Hub: {cause}."
        if kind is InputError:
            message += " Check the name, and that your token may write."
        raise kind(
            f"{message} The export is in {folder}; repeat the command to push it."
        ) from error


def _replace_model(folder: Path, repository: str, public: bool) -> str:
    """Upload the folder, delete any earlier model's files, and return the repository's address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    hub = HfApi()
    address = hub.create_repo(repository, private=not public, exist_ok=True)
    before = hub.model_info(address.repo_id)
    if not (public or before.private):
        raise InputError(f"{repository} is public. Pass --public, or name another repository.")

    paths = {path.relative_to(folder).as_posix(): path for path in list_visible_files(folder)}
    others = sorted({file.rfilename for file in before.siblings or []} - set(paths))
    stale = [name for name in others if _is_model_file(name)]
    additions = [CommitOperationAdd(name, path) for name, path in paths.items()]
    deletions = [CommitOperationDelete(name) for name in stale]
    hub.create_commit(
        address.repo_id, [*additions, *deletions], commit_message="Upload a shoestring model"
    )
    if public and before.private:  # only now, so that a failed upload publishes nothing
        hub.update_repo_settings(address.repo_id, private=False)
        log.warning(f"{repository} was private. It is now public, with its history.")

    if stale:
        log.info(f"Removed the earlier model's files from {repository}: {', '.join(stale)}.")
    if kept := [name for name in others if name not in stale and not name.startswith(".")]:
        log.info(f"These files stay in {repository} as they were: {', '.join(kept)}.")
    return str(address)


def _is_model_file(name: str) -> bool:
    """Tell whether a repository's file is part of a model, in any of the export formats."""
    patterns = list(_TRANSFORMERS_FILES)
    for format in EXPORT_FORMATS.values():
        patterns += format.files
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns)
