"""Which kind of content a file holds: binary formats by their first bytes, and text by its name."""

import re
from pathlib import PurePosixPath

READABLE_KINDS = (
    "text, source code, JSON, JSON Lines, CSV, TSV, spreadsheets, Parquet, Arrow, HTML, EPUB, "
    "DOCX, PDF, zip and tar"
)
SUFFIXES = {
    "text": "txt text md markdown mdx rst tex org adoc raw tokens",
    "code": "c h cc cpp hpp cs cu go rs java kt scala swift py pyi rb php pl lua r jl hs ml clj ex "
    "erl js jsx ts tsx css sh sql",
    "json": "json jsonl ndjson jsonlines",
    "table": "csv tsv tab psv",
    "columnar": "parquet pq arrow feather ipc arrows",
    "zip": "zip",
    "tar": "tar tgz tbz tbz2 txz tzst",
    "sheet": "xlsx xlsm xlsb xls ods",
    "document": "html htm xhtml epub docx pdf",
}
_KINDS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes.split()}
_COMPRESSED = re.compile(r"(\.(gz|gzip|zst|zstd|xz|bz2))+$")
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "lzma": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "columnar": rb"PAR1|ARROW1|\xff{4}",
    "tar": rb"(?s).{257}ustar[\0 ]",
    "foreign": rb"%PDF|\x89PNG|\xff\xd8\xff|GIF8|\{\\rtf|\xd0\xcf\x11",
    "zip": rb"PK\x03\x04",
    "lfs": rb"version https://git-lfs\.",
}


def suffix_of(name: str) -> str:
    """Return a name's suffix under any compression: `csv` for a.CSV.gz, and none for part.001."""
    suffix = PurePosixPath(_COMPRESSED.sub("", name.lower())).suffix[1:]
    if suffix.isdigit():
        return ""
    return suffix


def kind_by_name(name: str) -> str | None:
    """Return the key of `SUFFIXES` that a file's name points to, if any."""
    return _KINDS.get(suffix_of(name))


def kind_by_content(head: bytes) -> str | None:
    """Return the binary format that a file's first bytes show, if any.

    Browsers and tools leave names that mislead, and standard input has none.
    """
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None)


def is_packed(name: str) -> bool:
    """Tell whether a name is that of a compressed file, which holds more text than its size."""
    is_archive = suffix_of(name) in ("zip", "parquet", "pq", "tgz", "txz", "tbz2")
    return is_archive or bool(_COMPRESSED.search(name.lower()))
