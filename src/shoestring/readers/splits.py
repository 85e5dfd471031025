"""Which split a file belongs to, going by its name and by the names beside it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, TypeVar

from shoestring.errors import InputError
from shoestring.readers import first_rules
from shoestring.readers.kinds import kind_by_name
from shoestring.utils.units import listed

Split = Literal["train", "valid", "test"]
Item = TypeVar("Item")

_SPLIT_WORDS: dict[Split, str] = {
    "train": "train|training",
    "valid": "dev|val|valid|validation",
    "test": "test|testing",
}
# For folders, and names that are otherwise alike. In CoNLL-2003, testa is for development.
_LOOSE_SPLIT_WORDS: dict[Split, str] = {
    "train": _SPLIT_WORDS["train"],
    "valid": f"{_SPLIT_WORDS['valid']}|devel|development|eval|evaluation|testa",
    "test": f"{_SPLIT_WORDS['test']}|testb|held[-_ ]?out|hold[-_ ]?out",
}
_SET = "(?:[-_ ]?(?:set|data|dataset|split))?"  # as in trainset and test_data
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)")


def by_split(names: Mapping[Item, str], rules: int = 2) -> dict[Split | None, list[Item]]:
    """Group items by the split that their names give. `rules` is `data.rules`.

    A name that merely holds the word `test` is taken for a title, unless another says `train`,
    or differs from it only by that word.
    """
    distinct = set(names.values())
    if first_rules.choose_rules(rules).knows_all_split_names:
        find_split = split_of
        siblings = _find_splits_of_siblings(distinct)
    else:
        find_split = first_rules.split_of
        siblings = {}
    splits = {name: find_split(name) for name in distinct} | siblings
    if "train" not in splits.values():
        splits = {name: find_split(name, is_strict=True) for name in distinct} | siblings
    groups: dict[Split | None, list[Item]] = {"train": [], "valid": [], "test": [], None: []}
    for item, name in names.items():
        groups[splits[name]].append(item)
    return groups


def split_of(name: str, is_strict: bool = False) -> Split | None:
    """Return the split that a path gives, as test.csv, wnut17train.conll and test/a.txt do.

    If it `is_strict`, the file's name must say nothing else, and folders do not count.
    """
    if kind_by_name(name) == "code":
        return None
    *folders, file = name.split("/")
    for split, words in _SPLIT_WORDS.items():
        if re.fullmatch(rf"({words}){_SET}([-_]?\d[^.]*)?(\.\w+){{0,2}}", file.lower()):
            return split
    if is_strict:
        return None
    of_folder = _find_split_of_folders(folders)
    of_file, _ = _remove_split_word(_separate_words(file), _SPLIT_WORDS, stands_apart=True)
    if of_file == "train" and of_folder:  # test/a_train_ride.txt is held out
        return of_folder
    return of_file or of_folder


def is_named_after(name: str, split: Split, ending: str = "") -> bool:
    """Tell whether a name holds only a split's word, the `ending`, a number and suffixes."""
    return bool(re.fullmatch(rf"({_SPLIT_WORDS[split]}){ending}([-_]?\d.*|\..*)?", name.lower()))


def require_no_held_out(members: Iterable[str], archive: str) -> None:
    """Refuse an archive whose members were read for training, if their names show a split."""
    groups = by_split({name: name for name in members})
    held_out = groups["valid"] + groups["test"]
    if held_out:
        raise InputError(
            f"{archive} holds {listed(held_out)}, which must be kept out of training. Unpack it, "
            "and name the folder."
        )


def _find_splits_of_siblings(names: Collection[str]) -> dict[str, Split]:
    """Return the splits of names that are alike but for that word, as imdbtrain and imdbtest are.

    Without a `train` among them, the word must stand apart, and they must be most of the names:
    requirements-dev.txt and requirements-test.txt do not split a repository.
    """
    found: dict[str, Split] = {}
    for family in _group_siblings(names):
        splits = set(family.values())
        if len(splits) < 2:
            continue
        is_most = len(family) >= len(names) / 2
        for name, split in family.items():
            stands_apart = split == split_of(name)
            if split and ("train" in splits or (stands_apart and is_most)):
                found[name] = split_of(name) or split
    return found


def _group_siblings(names: Collection[str]) -> list[dict[str, Split | None]]:
    """Group the names that differ only by a split's word, each with the split of its word."""
    families: dict[str, dict[str, Split | None]] = defaultdict(dict)
    for name in names:
        if kind_by_name(name) == "code":
            continue
        folder, _, file = name.rpartition("/")
        words = _separate_words(file)
        split, rest = _remove_split_word(words, _LOOSE_SPLIT_WORDS, stands_apart=True)
        if not split:
            split, rest = _remove_split_word(words, _LOOSE_SPLIT_WORDS, stands_apart=False)
        families[f"{folder}/{rest.replace(' ', '')}"][name] = split
    return list(families.values())


def _separate_words(name: str) -> str:
    """Return a name's words and numbers, in lower case: myData2_dev gives `my data 2 dev`."""
    return _WORD_BREAK.sub(" ", name).lower()


def _remove_split_word(
    words: str, split_words: Mapping[Split, str], stands_apart: bool
) -> tuple[Split | None, str]:
    """Return the split whose word is among `words`, or ends one of them, and what is left."""
    opening = r"\b" if stands_apart else ""
    for split, pattern in split_words.items():
        rest, count = re.subn(rf"{opening}({pattern}){_SET}\b", "", words, count=1)
        if count:
            return split, rest
    return None, words


def _find_split_of_folders(folders: list[str]) -> Split | None:
    """Return the split of the innermost folder that is named after one."""
    for folder in reversed(folders):
        for split, words in _LOOSE_SPLIT_WORDS.items():
            if re.fullmatch(rf"({words}){_SET}", folder.lower()):
                return split
    return None
