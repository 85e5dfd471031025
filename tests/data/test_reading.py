"""Files as they are really saved give the documents of a clean file."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import random
import tarfile
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from support import PARAGRAPHS, prepared, python, write_rows

import shoestring
from shoestring import InputError
from shoestring.readers.context import Reading
from shoestring.readers.files import read_documents
from shoestring.settings.schema import DataSettings

DOCUMENTS = [
    "The café opens at nine, and closes at five.",
    'She said "no; never" and left\twithout a word.',
    "A second line follows.\nHere it is, naïve as ever.",
    "It costs 5 € | or so they say’.",
]
ROWS = [{"id": index, "text": text} for index, text in enumerate(DOCUMENTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header=("id", "text"), above=(), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([*above, header, *(row.values() for row in rows)])
    return file.getvalue()


def columnar(write, rows=ROWS, **options):
    file = io.BytesIO()
    write(pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def save(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(name, content, **settings):
    reading = Reading(DataSettings(**settings))
    return list(read_documents(Path(save(name, content)), reading)), reading


TEXT_FILES = {f"{index}.txt": text.encode() for index, text in enumerate(DOCUMENTS)}
VARIANTS = {
    "clean.jsonl": LINES,
    "CAPITALS.JSONL": LINES.replace('"text"', '"Text"'),
    "mark.jsonl": LINES.encode("utf-8-sig"),
    "crlf-and-gaps.jsonl": LINES.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unmarked-utf16.jsonl": LINES.encode("utf-16-le"),
    "windows.jsonl": LINES.encode("cp1252"),
    "content.ndjson": LINES.replace('"text"', '"content"'),
    "nested.jsonl": "\n".join(json.dumps({"meta": {"body": text}}) for text in DOCUMENTS),
    "lines.json": LINES,
    "no-suffix": LINES,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "strings.json": json.dumps(DOCUMENTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"text": DOCUMENTS}),
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";").encode("cp1252"),
    "declared.csv": "sep=|\r\n" + table(delimiter="|"),
    "excel.csv": table(header=(" ID", "TEXT "), quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf16.tsv": table(delimiter="\t").encode("utf-16"),
    "title.csv": table(above=[["Export of Monday"], [], ["", ""]]) + ",\r\n\r\n",
    "unnamed-column.csv": table(header=("", "text")).replace("\r\n", ",\r\n"),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "reordered.csv": table(ROWS[:2])
    + table([{"text": text, "id": 0} for text in DOCUMENTS[2:]], ["text", "id"]),
    "split.json": json.dumps({"columns": ["id", "text"], "data": [*enumerate(DOCUMENTS)]}),
    "index.json": json.dumps(dict(enumerate(ROWS))),
    "values.json": json.dumps([*enumerate(DOCUMENTS)]),
    "splits.json": json.dumps({"train": ROWS, "test": ROWS[:1]}),
    "joined.csv": table(ROWS[:2]) + table(ROWS[2:]),
    "one-column.csv": table([{"text": text} for text in DOCUMENTS], ["text"]),
    "rows.parquet": columnar(pyarrow.parquet.write_table),
    "groups.parquet": columnar(pyarrow.parquet.write_table, row_group_size=1, compression="zstd"),
    "rows.arrow": columnar(pyarrow.feather.write_feather),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.zst": zstandard.compress(LINES[:50].encode())
    + zstandard.compress(LINES[50:].encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "a.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "unpacked-by-a-browser.jsonl.gz": LINES,
    "a.zip": zipped(TEXT_FILES | {"__MACOSX/._0.txt": b"\0\5", "cover.pdf": b"%PDF-1"}),
    "parquet.zip": zipped({"in/a.parquet": columnar(pyarrow.parquet.write_table)}),
    "a.tar.gz": gzip.compress(tarred(TEXT_FILES)),
    "nested.tar": tarred({"../a.jsonl.gz": gzip.compress(LINES.encode())}),
}
SHA256 = hashlib.sha256("".join(DOCUMENTS).encode()).hexdigest()


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_gives_the_same_text(name):
    report, documents = prepared(save(name, VARIANTS[name]))
    assert (report["text_sha256"], documents) == (SHA256, DOCUMENTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_files(cli, encoding, end):
    save("menu.txt", (f"café au lait{end}" * 9).encode(encoding))
    for attempt in ("fresh", "cached"):
        result = cli("prepare", "menu.txt", "--out", attempt, "--json")
        assert (
            result.json["text_sha256"] == hashlib.sha256("café au lait\n".encode() * 9).hexdigest()
        )
        notices = [
            line for line in result.err.splitlines() if "cp1252" in line and "menu.txt" in line
        ]
        assert len(notices) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Über die Straße läuft ein müder Bär, der größer ist als das Haus."),
        ("cp1252", "L’été dernier, nous étions à la plage où le garçon a trouvé un cœur."),
        ("cp1252", "El niño comió piña en la montaña. ¿Qué pasó después? ¡Nada más!"),
        ("cp1252", "He said “it’s £5” – and left…"),
        ("cp1250", "Wczoraj poszliśmy do lasu, żeby zebrać grzyby, ale padał deszcz i było późno."),
        ("cp1250", "Včera večer jsme šli přes řeku do města a děti se těšily na příběh."),
        ("cp1251", "Вчера вечером мы долго гуляли по городу и говорили о том, что будет дальше."),
        ("cp1253", "Χθες το βράδυ περπατήσαμε στην πόλη και μιλήσαμε για το μέλλον μας."),
        ("gb18030", "昨天晚上我们在城市里走了很久，谈论了将来的生活和工作。这是一个很好的地方。"),
        ("cp932", "昨日の夜、私たちは町を歩きながら、これからの生活について話しました。"),
        ("cp949", "어제 저녁에 우리는 도시를 오래 걸으며 앞으로의 생활에 대해 이야기했다."),
    ],
)
def test_code_pages(encoding, text):
    assert read("a.txt", ((text + "\n") * 5).encode(encoding))[0] == [(text + "\n") * 5]


@pytest.mark.parametrize("seed", range(40))
def test_any_text_survives_any_format(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("shoestring.readers.unpacking.BLOCK", rng.choice([4096, 2**20]))
    parts = [
        *",;|\t\n\"'\\ []{}",
        '""',
        "é",
        "猫",
        "🙂",
        "\u2028",
        "null",
        "text",
        "1,5",
        "the cat ",
    ]
    documents = [
        "x" + "".join(rng.choices(parts, k=rng.choice([1, 9, 900])))
        for _ in range(rng.randint(1, 40))
    ]
    rows = [{"id": index, "text": text} for index, text in enumerate(documents)]
    files = {
        "a.jsonl": "\n".join(json.dumps(row, ensure_ascii=rng.random() < 0.5) for row in rows),
        "a.json": json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=False),
        "a.csv": table(rows, delimiter=rng.choice(",;|\t"), quoting=rng.choice([0, 1, 2])),
    }
    for name, content in files.items():
        packed = rng.choice([bytes, gzip.compress, zstandard.compress])
        encoded = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert read(name, packed(encoded))[0] == documents


def test_bare_quotes_in_a_tsv_are_text():
    documents = ['"Go," he said.', '"An open quote', 'A 5" nail.']
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{d}\t1\n" for d in documents))[0] == documents


def test_lists_of_paragraphs_or_messages_are_texts():
    row = {"source": "scraped from the forum", "chat": [{"content": d} for d in DOCUMENTS]}
    with pytest.raises(InputError, match=r"source \('scraped from the forum'\), chat"):
        read("a.jsonl", json.dumps(row) + "\n{}")
    assert read("a.jsonl", json.dumps(row) + "\n{}", text_field="chat")[0] == [
        "\n\n".join(DOCUMENTS)
    ]


def test_ids_in_a_table():
    assert read("a.csv", 'input_ids\n"[7, 8]"\n9 10\n')[0] == [[7, 8], [9, 10]]


def test_a_very_long_field():
    documents = ["long, " * 500_000, "short"]
    assert read("a.csv", table([{"id": 0, "text": text} for text in documents]))[0] == documents


def test_a_few_broken_rows_are_skipped_and_counted():
    documents, reading = read("a.jsonl", LINES * 20 + '{"text": "cut sh\n' + LINES)
    assert (documents, reading.dropped) == (DOCUMENTS * 21, {"broken": 1})
    assert "a.jsonl, line 81" in reading.notices()[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "oops\n" * 9, r"a\.jsonl, line 5.*too many"),
        ("a.json", json.dumps(ROWS, indent=1)[:-30], r"a\.json, line \d+ is not JSON"),
        ("a.csv", "id,text\n" + "1,Bare commas, here, again\n" * 9, r"a\.csv, line 2.*quotes"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", "q,a\nWhat is it for?,It is for this.\n", r"q .*for\?.*, a .*data\.text_field"),
        ("a.txt", "é".encode() * 99 + b"\n\xe9 x", r"a\.txt, line 2.*encoding"),
        ("a.txt.gz", gzip.compress(LINES.encode())[:-20], r"a\.txt\.gz.*Repair"),
        ("a.txt.zst", zstandard.compress(LINES.encode())[:-5], "ended before"),
        ("a.parquet", columnar(pyarrow.parquet.write_table)[:-9], r"a\.parquet.*Repair"),
        ("a.pdf", b"%PDF-1.7 text", r"Cannot read a\.pdf"),
        ("a.txt", bytes(range(256)) * 4 + bytes(99), r"a\.txt is not text"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_what_is_unclear_is_refused(name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_limits(monkeypatch):
    monkeypatch.setattr("shoestring.readers.limits.LONGEST_RECORD", 1000)
    monkeypatch.setattr("shoestring.readers.limits.FREE_EXPANSION", 1000)
    packed = LINES.encode()
    for _ in range(5):
        packed = gzip.compress(packed)
    for name, content in [
        ("long.jsonl", json.dumps({"text": "x" * 2000})),
        ("long.csv", "text\n" + "x" * 2000),
        ("long.parquet", columnar(pyarrow.parquet.write_table, [{"text": "x" * 2000}])),
        ("deep.json", '{"text": "a", "b": ' + "[" * 300 + "]" * 300 + "}"),
        ("deeper.jsonl", "[" * 100_000),
        ("bomb.txt.gz", gzip.compress(b"a" * 10**7)),
        ("bomb.zip", zipped({"a.txt": b"a" * 10**7})),
        ("layers.jsonl.gz", packed),
    ]:
        with pytest.raises(InputError, match=rf"{name}.*limit"):
            read(name, content)


def test_a_folder_lists_what_it_skips(cli):
    Path("in/deep").mkdir(parents=True)
    for name, content in TEXT_FILES.items():
        save(f"in/deep/{name.upper()}", content)
    save("in/scan.pdf", b"%PDF"), save("in/photo.png", b"\x89PNG"), save("in/.DS_Store", b"\0")
    result = cli("prepare", "in", "--out", "a", "--json")
    assert result.json["text_sha256"] == SHA256
    assert "other kinds in in: photo.png" in result.err
    assert "Cannot read in/scan.pdf" in result.err and result.json["dropped"] == {"unreadable": 1}
    assert prepared("in/**/*.TXT")[1] == DOCUMENTS


def test_standard_input():
    result = python("-m", "shoestring", "prepare", "-", "--out", "a", "--json", stdin=LINES)
    assert json.loads(result.stdout)["text_sha256"] == SHA256


def test_strings_from_python():
    assert prepared(text for text in DOCUMENTS)[1] == prepared(DOCUMENTS)[1] == DOCUMENTS
    assert prepared(shoestring.Texts(["a.txt", "sample"]))[1] == ["a.txt", "sample"]
    assert prepared(datasets.Dataset.from_list(ROWS))[1] == DOCUMENTS
    with pytest.raises(InputError, match=r"Cannot find missing\.txt"):
        prepared(["missing.txt"])


def test_folders_saved_by_datasets():
    splits = {"train": ROWS, "test": [{"id": 9, "text": "Not for training."}]}
    datasets.DatasetDict(
        {k: datasets.Dataset.from_list(v) for k, v in splits.items()}
    ).save_to_disk("all")
    assert prepared("all")[1] == prepared("all/train")[1] == DOCUMENTS


def test_streamed_datasets(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr("shoestring.data.raw_corpus._ALWAYS_READ", 1000)
    Path("set").mkdir()
    for shard in range(4):
        write_rows(f"set/train-{shard}.jsonl", [f"{shard} {text}" for text in PARAGRAPHS])
    write_rows("set/test.jsonl", DOCUMENTS)
    assert prepared("hf:set::test")[1] == DOCUMENTS
    assert prepared("hf:set")[0]["documents"] == 800
    report, some = prepared("hf:set", {"data.max_bytes": 10_000})
    assert report["bytes"] <= 10_000 and {text[0] for text in some} == set("0123")
    with pytest.raises(InputError, match="Cannot read hf:"):
        prepared("hf:set::nothing")


def test_importing_the_readers_changes_no_global_state():
    result = python(
        "-c",
        "import codecs, csv, shoestring.readers.files; print(csv.field_size_limit()); "
        "codecs.lookup_error('shoestring.mark')",
    )
    assert int(result.stdout) == 131_072 and "LookupError" in result.stderr
