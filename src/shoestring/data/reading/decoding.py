"""From bytes to characters and lines, in one pass, however the file was saved."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO

from shoestring.data.reading.context import LONGEST_RECORD, Reading, too_long
from shoestring.errors import InputError
from shoestring.utils.global_state import register_surrogate_handler

_BLOCK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\ud800-\udfff]")

# The accented letters of each language, since a few lines are too little for statistics.
_LATIN = {
    "cp1252": "àâäæçéèêëîïñôöœùûüÿ äöüßé áéíñóúüªº áâãàçéêíóôõúªº àçèéìíïòóùúü åæøäöé áðéíóúýþæö",
    "cp1250": "ąćęłńóśźż áčďéěíňóřšťúůýž áäčďéíĺľňóôŕšťúýž áéíóöőúüű čćđšž ăâîşţ",
    "cp1254": "âçğıİîöşüû",
    "cp1257": "ąčęėįšųūž āčēģīķļņšūž",
}
_SIGNS = "‘’‚“”„–—…•€£¥¢§©®™°±µ·«»¿¡×\xa0\xad"
# Of those that fit equally well, the first is taken.
_OTHERS = [
    *("cp1252", "cp1251", "gb18030", "cp932", "cp949", "cp950", "cp1253", "cp1255", "cp1256"),
    *("cp1258", "cp874", "koi8_r", "euc_jp"),
]


class NotTextError(InputError):
    pass


def first_undecoded(text: str) -> int | None:
    """Bytes that could not be decoded are left as lone surrogates, which no real text holds."""
    try:
        text.encode()  # much the quickest way to look
    except UnicodeEncodeError as error:
        return error.start
    return None


def replace_undecoded(text: str) -> str:
    return _UNDECODED.sub("\N{REPLACEMENT CHARACTER}", text)


def decode(file: IO[bytes], name: str, reading: Reading) -> Iterator[str]:
    """Chunks of text, with every kind of line end turned into a newline."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in _characters(iter(lambda: file.read(_BLOCK), b""), name, reading):
        yield newlines.decode(chunk)
    yield newlines.decode("", final=True)


def lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Lines with their ends. Only a newline ends one: U+2028 may stand inside a JSON string."""
    pending: list[str] = []
    number = 1
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        if sum(map(len, pending)) + len(whole[0] if whole else rest) > LONGEST_RECORD:
            raise too_long(f"{name}, line {number}")
        if whole:
            whole[0], pending = "".join([*pending, whole[0]]), []
            number += len(whole)
            yield from (line + "\n" for line in whole)
        pending.append(rest)
    if any(pending):
        yield "".join(pending)


def _characters(blocks: Iterator[bytes], name: str, reading: Reading) -> Iterator[str]:
    block = next(blocks, b"")
    marked = next((codec for mark, codec in _MARKS.items() if block.startswith(mark)), None)
    encoding = marked or reading.settings.encoding or _wide_encoding(block[:4096], name, reading)
    # ASCII reads the same in every other encoding, so the choice can wait for evidence.
    while not encoding and block and block.isascii():
        yield block.decode("ascii")
        block = next(blocks, b"")
    block = b"".join([block, *islice(blocks, 1)])
    decoder = codecs.getincrementaldecoder(encoding or _guess(block, name, reading))
    convert = decoder(register_surrogate_handler()).decode
    yield from map(convert, chain([block], blocks))
    yield convert(b"", True)


def _wide_encoding(head: bytes, name: str, reading: Reading) -> str | None:
    """UTF-16 without a mark shows as zeros in every second byte. Zeros all over are no text."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if even + odd <= max(2, len(head) // 100):
        return None
    if min(even, odd) > max(even, odd) / 4:
        raise NotTextError(f"{name} is not text. Leave it out, or name its data.encoding.")
    encoding = "utf-16-be" if even > odd else "utf-16-le"
    reading.note(f"Assumed the encoding {encoding} (set data.encoding to change it) for", name)
    return encoding


def _guess(sample: bytes, name: str, reading: Reading) -> str:
    as_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    if first_undecoded(as_utf8) is None and (not as_utf8.isascii() or sample.isascii()):
        return "utf-8"
    foreign = re.sub("[\0-\x7f]+", "", as_utf8)
    if 2 * len(_UNDECODED.findall(foreign)) <= len(foreign) > 0:
        return "utf-8"  # with damage, which the readers report by line
    encoding = _likely_code_page(sample, is_whole=len(sample) <= _BLOCK)
    if encoding is None:
        line = as_utf8.count("\n", 0, first_undecoded(as_utf8)) + 1
        raise NotTextError(
            f"{name}, near line {line}: this is not UTF-8, and no common encoding fits. Name the "
            "right one: --set data.encoding=NAME."
        )
    reading.note(f"Assumed the encoding {encoding} (set data.encoding to change it) for", name)
    return encoding


def _likely_code_page(sample: bytes, is_whole: bool) -> str | None:
    lines = sample.splitlines()[: None if is_whole else -1] or [sample]
    evidence = b"\n".join(islice((line for line in lines if not line.isascii()), 2000))
    if len(evidence) > 200_000:  # cut at a space, which is never half of a character
        evidence = evidence[:200_000].rpartition(b" ")[0] or evidence
    foreign = re.findall(b"[\x80-\xff]+", evidence)
    # Accents stand alone or in pairs; any other script comes out as long runs of high bytes.
    in_runs = sum(len(run) for run in foreign if len(run) >= 3)
    japanese = evidence.decode("cp932", "replace")
    if "\ufffd" not in japanese and 10 * len(re.findall("[ぁ-ヶ]", japanese)) > len(
        b"".join(foreign)
    ):
        return "cp932"
    return _latin(evidence) if 2 * in_runs < sum(map(len, foreign)) else _by_statistics(evidence)


def _latin(evidence: bytes) -> str | None:
    fits = {}
    for encoding, alphabets in _LATIN.items():
        counts = Counter(re.sub("[\0-\x7f]+", "", evidence.decode(encoding, "replace")))
        if "\ufffd" not in counts:
            known = (set(letters + letters.upper() + _SIGNS) for letters in alphabets.split())
            fits[encoding] = max(sum(counts[c] for c in some) for some in known) / counts.total()
    return _first_of_the_best(fits, margin=0.04)


def _by_statistics(evidence: bytes) -> str | None:
    from charset_normalizer import from_bytes

    # One at a time, or the library stops at the first that will do.
    matches = {name: from_bytes(evidence, steps=20, cp_isolation=[name]).best() for name in _OTHERS}
    fits = {
        name: match.coherence / 4 + match.multi_byte_usage / 8 - match.chaos
        for name, match in matches.items()
        if match
    }
    return _first_of_the_best(fits, margin=0.015)


def _first_of_the_best(fits: dict[str, float], margin: float) -> str | None:
    return next((name for name in fits if fits[name] >= max(fits.values()) - margin), None)
