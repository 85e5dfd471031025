"""Publishing an export on the Hugging Face Hub."""

import logging
from pathlib import Path, PurePosixPath

from shoestring.errors import InputError
from shoestring.hub.contents import SETTINGS, visible_files
from shoestring.hub.copy import SENTENCE_FILES
from shoestring.hub.lora import FOLDER as ADAPTER
from shoestring.utils.download import diagnosis

log = logging.getLogger(__name__)

# Left from another model, any of these could be loaded together with the new one.
_MODEL_FILES = [
    *SETTINGS,
    *SENTENCE_FILES,
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*", f"{ADAPTER}/adapter_*"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "model.gguf", "Modelfile"),
]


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
    """Make the export the repository's only model, in one commit, and return its address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    hub = HfApi()
    paths = {path.relative_to(folder).as_posix(): path for path in visible_files(folder)}
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        before = hub.model_info(address.repo_id)
        if not (public or before.private):
            raise InputError(f"{repository} is public. Pass --public, or name another repository.")
        others = sorted({file.rfilename for file in before.siblings or []} - {*paths})
        stale = [name for name in others if _is_model_file(name)]
        changes: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, path) for name, path in paths.items()),
            *(CommitOperationDelete(name) for name in stale),
        ]
        hub.create_commit(address.repo_id, changes, commit_message="Upload a shoestring model")
        if public and before.private:  # only now, so that a failed upload publishes nothing
            hub.update_repo_settings(address.repo_id, private=False)
            log.warning(f"{repository} was private. It is now public, with its history.")
    except InputError:
        raise
    except Exception as error:  # network, permission and name errors share no base class
        kind, cause = diagnosis(error)
        advice = " Check the name, and that your token may write." if kind is InputError else ""
        raise kind(
            f"Cannot push to {repository} on the Hub: {cause}.{advice} The export is in {folder}; "
            "repeat the command to push it."
        ) from error
    if stale:
        log.info(f"Removed the earlier model's files from {repository}: {', '.join(stale)}.")
    if kept := [name for name in others if name not in stale and not name.startswith(".")]:
        log.info(f"These files stay in {repository} as they were: {', '.join(kept)}.")
    return str(address)


def _is_model_file(name: str) -> bool:
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in _MODEL_FILES)
