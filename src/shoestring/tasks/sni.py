"""Super-NaturalInstructions (Wang et al., 2022): tasks that are stated in the prompt."""

import json
import string
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.sources import find_files
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Example, Fields, TaskData
from shoestring.tasks.tabular import as_held_out
from shoestring.tasks.text_to_text import SEQ2SEQ, TextToText, baselines, prompt_room
from shoestring.tokenizer.tokenizer import Tokenizer

Fits = Callable[[str], bool]


def load_sni(settings: Settings, tokenizer: Tokenizer, with_training: bool = True) -> TaskData:
    def fits(text: str) -> bool:
        return len(tokenizer.encode(text)) < room

    room = prompt_room(settings)
    folder = Path(settings.corpus[0]).expanduser()
    train, test = (_files(folder, split) for split in ("train", "test"))
    if not train and not test:  # a plain folder of tasks
        everything = [*find_files(settings.corpus)]
        train, test = (everything, []) if with_training else ([], everything)
    test = [*find_files(settings.valid)] or test
    if not test or (with_training and not train):
        raise InputError(
            f"--data {folder} should have `train` and `test` folders of tasks, or `tasks` and "
            "`splits/default` as the benchmark does. Or name the test tasks with --valid."
        )

    def examples(file: Path) -> list[Example]:
        try:
            task = json.loads(file.read_bytes())
            chosen = task["Instances"][: settings.task.max_instances]
            return [
                Example(prompt(task, i["input"], fits), None, _listed(i["output"])) for i in chosen
            ]
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise InputError(
                f"{file} is not a task of Super-NaturalInstructions ({error!r}). Leave it out."
            ) from error

    taught = [example for file in train if with_training for example in examples(file)]
    valid = {file.stem: found for file in test if (found := examples(file))}
    if not valid or (with_training and not taught):
        raise InputError(f"The tasks in {folder} have no instances. Name others.")
    return TaskData(Fields("input", None, "output"), taught, valid)


def prompt(task: dict[str, Any], text: str, fits: Fits) -> str:
    """The definition, two solved examples or as many as fit, and the instance."""
    before = f"Definition: {_sentence(_listed(task['Definition'])[0])}\n\n"
    after = f"Now complete the following example -\nInput: {_sentence(text)}\nOutput: "
    for number, solved in enumerate(task["Positive Examples"][:2], 1):
        shown = (
            f" Positive Example {number} -\nInput: {_sentence(solved['input'])}\n"
            f" Output: {_sentence(solved['output'])}\n\n"
        )
        if not fits(before + shown + after):
            break
        before += shown
    return before + after


def _files(folder: Path, split: str) -> list[Path]:
    listing = folder / "splits" / "default" / f"{split}_tasks.txt"
    if listing.is_file():
        names = listing.read_text(encoding="utf-8-sig").split()
        return [folder / "tasks" / f"{name}.json" for name in names]
    return sorted((folder / split).glob("*.json"))


def _sentence(text: str) -> str:
    text = text.strip()
    return text if text.endswith(tuple(string.punctuation)) else f"{text}."


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else [value[0], *value[1:]]


class Instructions(TextToText):
    is_english = True  # as the benchmark's own scorer has it


SNI = replace(
    SEQ2SEQ,
    module=Instructions,
    baselines=baselines(is_english=True),
    follows_data=False,
    load=load_sni,
    examples=(),
    load_held_out=lambda s, tokenizer, _: load_sni(as_held_out(s), tokenizer, with_training=False),
    budget="2epochs",
    length=1024,
    may_outgrow_context=True,
    lr_factor=0.5,
    defaults={"task.max_instances": 100},  # as the benchmark takes
)
