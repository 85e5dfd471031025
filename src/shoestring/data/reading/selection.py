"""Which files of a folder or an archive are text to read, and which split each belongs to."""

import mimetypes
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import PurePosixPath
from typing import Literal, TypeVar

from shoestring.data.reading.context import Reading
from shoestring.data.reading.kinds import kind_by_content, kind_by_name, suffix_of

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
    if not is_worth_opening(inside, head[:4096], is_basic):
        reading.note("Skipped files of other kinds", f"{archive}/{inside}")
    elif not is_basic and any(map(VENDORED.fullmatch, parts)):
        reading.note("Skipped vendored and generated files", f"{archive}/{inside}")
    elif reading.is_training and split_of(inside) in ("valid", "test") and not is_basic:
        reading.note("Kept out of training, as a test or validation split", f"{archive}/{inside}")
    else:
        return True
    return False


def split_of(name: str, is_strict: bool = False) -> Split | None:
    """As in test.csv, reviews_test.csv, wiki.test.raw or test/a.txt. Strictly, only the first."""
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


def by_split(names: Mapping[Item, str]) -> dict[Split | None, list[Item]]:
    """Unless some name says `train`, one that merely holds the word `test` is taken for a title."""
    has_train = any(split_of(name) == "train" for name in {*names.values()})
    splits = {name: split_of(name, is_strict=not has_train) for name in {*names.values()}}
    groups: dict[Split | None, list[Item]] = {"train": [], "valid": [], "test": [], None: []}
    for item, name in names.items():
        groups[splits[name]].append(item)
    return groups


def listed(names: Iterable[object]) -> str:
    shown = [*map(str, names)]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8:,} more" if shown[8:] else "")
