"""Super-NaturalInstructions (Wang et al., 2022): tasks that are stated in the prompt."""

import json
import string
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.sources import find_files
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Example, Fields, TaskData
from shoestring.tasks.text_to_text import SEQ2SEQ, TextToText, make_baselines, prompt_room
from shoestring.tokenizer.tokenizer import Tokenizer

Fits = Callable[[str], bool]  # tells whether a prompt is short enough

_SOLVED_EXAMPLES = 2  # in a prompt, as the benchmark has
_NOT_A_TASK = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_FIELDS = Fields("input", None, "output")
_LAYOUT = (
    '{"Definition": ["Negate it."], "Positive Examples": [{"input": "yes", "output": "no"}], '
    '"Instances": [{"input": "up", "output": ["down"]}]}'
)


def load_tasks(settings: Settings, tokenizer: Tokenizer) -> TaskData:
    """Read the instances of the training tasks, and those of each test task by its name."""
    train_files, test_files = _find_splits(settings)
    if not train_files and not test_files:  # a plain folder of tasks
        train_files = list(find_files(settings.corpus))
    test_files = list(find_files(settings.valid)) or test_files
    train = _read_tasks(train_files, settings, tokenizer)
    valid = _read_tasks(test_files, settings, tokenizer)
    taught = [example for _, examples in train for example in examples]
    return TaskData(_FIELDS, taught, dict(valid))


def load_held_out_tasks(settings: Settings, tokenizer: Tokenizer, _: Architecture) -> TaskData:
    """Read the instances of each test task, or of every task if there are no splits."""
    train_files, test_files = _find_splits(settings)
    if not train_files and not test_files:
        test_files = list(find_files(settings.corpus))
    test_files = list(find_files(settings.valid)) or test_files
    return TaskData(_FIELDS, [], dict(_read_tasks(test_files, settings, tokenizer)))


def _find_splits(settings: Settings) -> tuple[list[Path], list[Path]]:
    """Return the files of the training tasks, and those of the test tasks."""
    folder = Path(settings.corpus[0]).expanduser()
    return _find_split(folder, "train"), _find_split(folder, "test")


def _find_split(folder: Path, split: str) -> list[Path]:
    """Return the task files that the benchmark lists for a split, or those in its folder."""
    listing = folder / "splits" / "default" / f"{split}_tasks.txt"
    if listing.is_file():
        names = listing.read_text(encoding="utf-8-sig").split()
        return [folder / "tasks" / f"{name}.json" for name in names]
    return sorted((folder / split).glob("*.json"))


def _read_tasks(
    files: list[Path], settings: Settings, tokenizer: Tokenizer
) -> list[tuple[str, list[Example]]]:
    """Return the name and the examples of each task that has any. Refuse if none has."""
    folder = Path(settings.corpus[0]).expanduser()
    if not files:
        raise InputError(
            f"--data {folder} should have `train` and `test` folders of tasks, or `tasks` and "
            "`splits/default` as the benchmark does. Or name the test tasks with --valid."
        )
    room = prompt_room(settings)

    def fits(text: str) -> bool:
        return len(tokenizer.encode(text)) < room

    tasks = []
    for file in files:
        if examples := _read_task(file, settings.task.max_instances, fits):
            tasks.append((file.stem, examples))
    if not tasks:
        raise InputError(f"The tasks in {folder} have no instances. Name others.")
    return tasks


def _read_task(file: Path, max_instances: int | None, fits: Fits) -> list[Example]:
    """Return the first instances of one task, each as its prompt and its right answers."""
    try:
        task = json.loads(file.read_bytes())
        return [
            Example(prompt(task, instance["input"], fits), None, _list_texts(instance["output"]))
            for instance in task["Instances"][:max_instances]
        ]
    except _NOT_A_TASK as error:
        raise InputError(
            f"{file} is not a task of Super-NaturalInstructions ({error!r}). Leave it out. "
            f"An accepted layout: {_LAYOUT}"
        ) from error


def prompt(task: dict[str, Any], text: str, fits: Fits) -> str:
    """Return the prompt for an instance: the definition, the solved examples that fit, and it."""
    definition = _list_texts(task["Definition"])[0]
    before = f"Definition: {_end_sentence(definition)}\n\n"
    after = f"Now complete the following example -\nInput: {_end_sentence(text)}\nOutput: "
    for number, solved in enumerate(task["Positive Examples"][:_SOLVED_EXAMPLES], 1):
        shown = (
            f" Positive Example {number} -\nInput: {_end_sentence(solved['input'])}\n"
            f" Output: {_end_sentence(solved['output'])}\n\n"
        )
        if not fits(before + shown + after):
            break
        before += shown
    return before + after


def _end_sentence(text: str) -> str:
    """Strip a text, and add a full stop unless it ends with a punctuation mark."""
    text = text.strip()
    if text.endswith(tuple(string.punctuation)):
        return text
    return f"{text}."


def _list_texts(value: str | list[str]) -> list[str]:
    """Return one text, or a list of one or more, as a list."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not value:
        raise ValueError("a text or a list of texts is missing")
    return value


class Instructions(TextToText):
    """Teaches a model to follow the definition of a task that its prompt gives."""

    is_english = True  # as the benchmark's own scorer has it


SNI = replace(
    SEQ2SEQ,
    module=Instructions,
    baselines=make_baselines(is_english=True),
    follows_data=False,
    load=load_tasks,
    examples=(),
    load_held_out=load_held_out_tasks,
    budget="2epochs",
    length=1024,
    may_outgrow_context=True,
    lr_factor=0.5,
    defaults={"task.max_instances": 100},  # as the benchmark takes
)
