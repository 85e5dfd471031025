"""Importing a user's code, named like package.module:Name(key=value), and optional packages."""

import ast
import inspect
import re
from contextlib import suppress
from functools import partial
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from typing import Any

from shoestring.errors import InputError
from shoestring.utils.global_state import import_from_working_directory

_PATH = re.compile(r"([\w.]+):(\w+)(\(.*\))?", re.DOTALL)

# The modules that each extra of pyproject.toml brings. Jinja comes with torch in any case.
EXTRAS = {
    "transformers": {"transformers", "jinja2"},
    "lora": {"transformers", "peft"},
    "documents": {"markitdown", "python_calamine"},
    "datasets": {"datasets"},
    "finetune": {"sklearn", "scipy", "rouge_score", "seqscore", "bm25s"},
    "study": {"scipy", "matplotlib"},
    "gguf": {"gguf"},
    "onnx": {"onnx", "onnxscript", "onnxruntime"},
    "tensorboard": {"tensorboard"},
    "wandb": {"wandb"},
}
_PACKAGES = {  # what to install for a module, where the names differ
    "sklearn": "scikit-learn",
    "rouge_score": "rouge-score",
    "python_calamine": "python-calamine",
    "markitdown": '"markitdown[docx,pdf]"',
}


def parse_path(path: str) -> tuple[str, str, dict[str, Any]]:
    """Return the module, the name and the arguments in module:Name(key=value), importing nothing.

    The arguments must be plain literals.
    """
    parts = _PATH.fullmatch(path)
    if parts:
        module, name, arguments = parts.groups()
        with suppress(AttributeError, SyntaxError, ValueError):
            call: Any = ast.parse(f"f{arguments or '()'}", mode="eval").body
            keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            if not call.args:
                return module, name, keywords
    raise InputError(f"'{path}' is not an import path. Write it like my_file:MyClass(share=0.5).")


def load(path: str, setting: str) -> partial[Any]:
    """Import what a path names, and bind its arguments. The working directory is searched too.

    `setting` is the one that gave the path, for the message of an error.
    """
    module, name, arguments = parse_path(path)
    import_from_working_directory()
    invalidate_caches()  # the file may be new
    try:
        found = getattr(import_module(module), name)
        inspect.signature(found).bind_partial(**arguments)
    except Exception as error:  # importing runs the user's code
        raise InputError(f"Setting {setting}: cannot load {path}: {error!r}. Repair it.") from error
    return partial(found, **arguments)


def instance(path: str, setting: str) -> Any:
    """Return an instance of the class that a path names, or its function with bound arguments."""
    bound = load(path, setting)
    if not inspect.isclass(bound.func):
        return bound
    try:
        return bound()
    except TypeError as error:
        raise InputError(f"Setting {setting}: cannot make {path}: {error}. Repair it.") from error


def require(purpose: str, *modules: str, error: type[InputError] = InputError) -> None:
    """Refuse unless the modules are installed, and name the extra that has them all."""
    missing = [_PACKAGES.get(name, name) for name in modules if find_spec(name) is None]
    if not missing:
        return
    command = f"pip install {' '.join(missing)}"
    for extra, brought in EXTRAS.items():
        if brought.issuperset(modules):
            raise error(f"{purpose} needs packages of the '{extra}' extra: {command}.")
    raise error(f"{purpose} needs more packages: {command}.")
