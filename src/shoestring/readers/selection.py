"""Which files of a folder or an archive are text to read, and which split each belongs to."""

import mimetypes
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import PurePosixPath
from typing import Literal, TypeVar

from shoestring.errors import InputError
from shoestring.readers.context import Reading
from shoestring.readers.kinds import kind_by_content, kind_by_name, suffix_of

Split = Literal["train", "valid", "test"]
Item = TypeVar("Item")

VENDORED = re.compile(
    r"node_modules|bower_components|vendor|third[_-]party|site-packages|venv|.*\.egg-info"
    r"|.*\.min\.(js|css)|.*\.(lock|map)|(package|pnpm)-lock\.(json|yaml)|go\.sum"
)
# They describe a data set or a tokenizer, and hold no text to train on.
_METADATA = re.compile(
    r"(dataset_(infos?|dict)|state|tokenizer(_config)?|special_tokens_map|vocab)\.json|merges\.txt"
)
_SPLITS: dict[Split, str] = {
    "train": "train|training",
    "valid": "dev|val|valid|validation",
    "test": "test|testing",
}
# For folders, and names that are otherwise alike. In CoNLL-2003, testa is for development.
_LOOSE_SPLITS: dict[Split, str] = {
    "train": _SPLITS["train"],
    "valid": f"{_SPLITS['valid']}|devel|development|eval|evaluation|testa",
    "test": f"{_SPLITS['test']}|testb|held[-_ ]?out|hold[-_ ]?out",
}
_SET = "(?:[-_ ]?(?:set|data|dataset|split))?"
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)")


def is_hidden(name: str) -> bool:
    return name not in (".", "..") and (name.startswith(".") or name in ("__MACOSX", "__pycache__"))


def is_worth_opening(name: str, head: bytes = b"", is_basic: bool = False) -> bool:
    """For a file that was found, rather than named. `head` tells of one with an unknown suffix."""
    kind, suffix = kind_by_name(name), suffix_of(name)
    if _METADATA.fullmatch(PurePosixPath(name).name):
        return False
    if is_basic:
        return kind not in (None, "sheet", "document") or not suffix
    if kind or not suffix:
        return True
    if (_types().guess_type(f"a.{suffix}")[0] or "").startswith(("image", "audio", "video")):
        return False
    is_wide = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    content = kind_by_content(head)
    return content not in ("foreign", "zip", "lfs") and bool(
        content or is_wide or b"\0" not in head
    )


@cache
def _types() -> mimetypes.MimeTypes:
    """Python's own table, which is the same on every machine."""
    return mimetypes.MimeTypes()


def is_wanted_member(inside: str, archive: str, head: bytes, reading: Reading) -> bool:
    """Rows of every split are read, since their places tell them apart afterwards."""
    parts, is_basic = inside.split("/"), reading.settings.discovery == "basic"
    if any(map(is_hidden, parts)):
        return False
    is_held_out = split_of(inside, rules=reading.settings.rules) in ("valid", "test")
    if not is_worth_opening(inside, head[:4096], is_basic):
        reading.note("Skipped files of other kinds", f"{archive}/{inside}")
    elif not is_basic and any(map(VENDORED.fullmatch, parts)):
        reading.note("Skipped vendored and generated files", f"{archive}/{inside}")
    elif reading.is_training and is_held_out and not is_basic:
        reading.note("Kept out of training, as a test or validation split", f"{archive}/{inside}")
    else:
        return True
    return False


def require_one_split(members: Iterable[str], archive: str) -> None:
    """Refuse held-out members that only the other names give away, once all have been read."""
    groups = by_split({name: name for name in members})
    if held_out := groups["valid"] + groups["test"]:
        raise InputError(
            f"{archive} holds {listed(held_out)}, which must be kept out of training. Unpack it, "
            "and name the folder."
        )


def split_of(name: str, is_strict: bool = False, rules: int = 2) -> Split | None:
    """Return the split that a name gives, as test.csv, wnut17train.conll and test/a.txt do.

    If it `is_strict`, the file's name must say nothing else. `rules` is `data.rules`.
    """
    if rules == 1:
        return _split_by_first_rules(name, is_strict)
    if kind_by_name(name) == "code":
        return None
    *folders, file = name.split("/")
    for split, words in _SPLITS.items():
        if re.fullmatch(rf"({words}){_SET}([-_]?\d[^.]*)?(\.\w+){{0,2}}", file.lower()):
            return split
    if is_strict:
        return None
    of_folder = next(filter(None, map(_split_of_folder, reversed(folders))), None)
    of_file = _find_split(_spaced(file), r"\b", _SPLITS)[0]
    if of_file == "train" and of_folder:  # test/a_train_ride.txt is held out
        return of_folder
    return of_file or of_folder


def is_named_after(name: str, split: Split, ending: str = "") -> bool:
    """Tell whether a name holds only a split's word, the `ending`, a number and suffixes."""
    return bool(re.fullmatch(rf"({_SPLITS[split]}){ending}([-_]?\d.*|\..*)?", name.lower()))


def by_split(names: Mapping[Item, str], rules: int = 2) -> dict[Split | None, list[Item]]:
    """Group items by the split that their names give. `rules` is `data.rules`.

    A name that merely holds the word `test` is taken for a title, unless another says `train`,
    or differs from it only by that word.
    """
    distinct = {*names.values()}
    siblings = {}
    if rules > 1:
        siblings = _splits_of_siblings(distinct)
    loose = {name: split_of(name, rules=rules) for name in distinct} | siblings
    if "train" in loose.values():
        splits = loose
    else:
        splits = {name: split_of(name, True, rules) for name in distinct} | siblings
    groups: dict[Split | None, list[Item]] = {"train": [], "valid": [], "test": [], None: []}
    for item, name in names.items():
        groups[splits[name]].append(item)
    return groups


def _splits_of_siblings(names: Collection[str]) -> dict[str, Split]:
    """Return the splits of names that are alike but for that word, as imdbtrain and imdbtest are.

    Without a `train` among them, the word must stand apart, and they must be most of the names:
    requirements-dev.txt and requirements-test.txt do not split a repository.
    """
    families: dict[str, dict[str, Split | None]] = defaultdict(dict)
    for name in names:
        folder, _, file = name.rpartition("/")
        if kind_by_name(name) != "code":
            split, rest = _find_split(_spaced(file), r"\b", _LOOSE_SPLITS)
            if not split:
                split, rest = _find_split(rest, "", _LOOSE_SPLITS)
            families[f"{folder}/{rest.replace(' ', '')}"][name] = split
    found: dict[str, Split] = {}
    for family in families.values():
        if len({*family.values()}) < 2:
            continue
        for name, split in family.items():
            stands_apart = split == split_of(name)
            is_most = 2 * len(family) >= len(names)
            if split and ("train" in family.values() or (stands_apart and is_most)):
                found[name] = split_of(name) or split
    return found


def _spaced(name: str) -> str:
    """Return a name's words and numbers, in lower case: myData2_dev gives `my data 2 dev`."""
    return _WORD_BREAK.sub(" ", name).lower()


def _find_split(words: str, opening: str, splits: Mapping[Split, str]) -> tuple[Split | None, str]:
    """Return the split that ends one of the words, after the pattern `opening`, and the rest."""
    for split, names in splits.items():
        rest, count = re.subn(rf"{opening}({names}){_SET}\b", "", words, count=1)
        if count:
            return split, rest
    return None, words


def _split_of_folder(folder: str) -> Split | None:
    for split, names in _LOOSE_SPLITS.items():
        if re.fullmatch(rf"({names}){_SET}", folder.lower()):
            return split
    return None


def _split_by_first_rules(name: str, is_strict: bool) -> Split | None:
    """Return the split as `data.rules=1` finds it, so that a stored run keeps its text."""
    *folders, file = name.lower().split("/")
    for split, words in _SPLITS.items() if kind_by_name(name) != "code" else ():
        exact = re.fullmatch(rf"({words})([-_]?\d[^.]*)?(\.\w+){{0,2}}", file)
        among = re.search(rf"(^|[-_. ])({words})\d*($|[-_. ])", file)
        if exact or (among and not is_strict):
            return split
    for folder in () if is_strict else reversed(folders):
        if found := [split for split, words in _SPLITS.items() if re.fullmatch(words, folder)]:
            return found[0]
    return None


def listed(names: Iterable[object]) -> str:
    shown = [*map(str, names)]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8:,} more" if shown[8:] else "")
