"""Which files of a folder or an archive are text to read."""

import codecs
import mimetypes
import re
from functools import cache
from pathlib import PurePosixPath

from shoestring.readers import first_rules
from shoestring.readers.context import Reading
from shoestring.readers.kinds import kind_by_content, kind_by_name, suffix_of
from shoestring.readers.splits import split_of

SNIFFED_BYTES = 4096  # that tell text from binary data under an unknown suffix
VENDORED = re.compile(
    r"node_modules|bower_components|vendor|third[_-]party|site-packages|venv|.*\.egg-info"
    r"|.*\.min\.(js|css)|.*\.(lock|map)|(package|pnpm)-lock\.(json|yaml)|go\.sum"
)
# They describe a data set or a tokenizer, and hold no text to train on.
_METADATA = re.compile(
    r"(dataset_(infos?|dict)|state|tokenizer(_config)?|special_tokens_map|vocab)\.json|merges\.txt"
)


def is_hidden(name: str) -> bool:
    """Tell whether a file or a folder is one that systems and tools keep for themselves."""
    return name not in (".", "..") and (name.startswith(".") or name in ("__MACOSX", "__pycache__"))


def is_worth_opening(name: str, head: bytes = b"", is_basic: bool = False) -> bool:
    """Tell whether a file that was found, rather than named, may hold text.

    Under an unknown suffix its first bytes, `head`, decide, unless discovery `is_basic`.
    """
    if _METADATA.fullmatch(PurePosixPath(name).name):
        return False
    if is_basic:
        return first_rules.has_known_suffix(name)
    suffix = suffix_of(name)
    if kind_by_name(name) or not suffix:
        return True
    media_type = _load_media_types().guess_type(f"a.{suffix}")[0] or ""
    if media_type.startswith(("image", "audio", "video")):
        return False
    content = kind_by_content(head)
    if content:
        return content not in ("foreign", "zip", "lfs")
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" not in head


@cache
def _load_media_types() -> mimetypes.MimeTypes:
    """Return Python's own table of suffixes, which is the same on every machine."""
    return mimetypes.MimeTypes()


def is_wanted_member(inside: str, archive: str, head: bytes, reading: Reading) -> bool:
    """Tell whether to read the member `inside` of an archive, and note why if not.

    Rows of every split are read, since their places tell them apart afterwards.
    """
    rules = reading.rules
    parts = inside.split("/")
    if any(is_hidden(part) for part in parts):
        return False
    find_split = split_of if rules.knows_all_split_names else first_rules.split_of
    is_held_out = rules.keeps_splits_apart and find_split(inside) in ("valid", "test")
    name = f"{archive}/{inside}"
    if not is_worth_opening(inside, head[:SNIFFED_BYTES], not rules.opens_unknown_suffixes):
        reading.note("Skipped files of other kinds", name)
    elif rules.skips_ignored_files and any(VENDORED.fullmatch(part) for part in parts):
        reading.note("Skipped vendored and generated files", name)
    elif reading.is_training and is_held_out:
        reading.note("Kept out of training, as a test or validation split", name)
    else:
        return True
    return False
