"""What a standard writer wrote comes back, and nothing else gives more than documents or a message."""

import bz2
import csv
import gzip
import io
import json
import lzma
from compression import zstd
from html import escape

import pyarrow.parquet
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from data_pipeline.documents import Corpus
from data_pipeline.documents.fields import read_fields
from data_pipeline.errors import UserError

AWKWARD = st.sampled_from([*"\"',;|\t\n\\ {[&<\u2028\x85\x0c", "a", "한", "🙂", "&amp;", "NaN"])
# A carriage return is a line ending, a NUL is refused, and a byte-order mark is dropped.
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\r\0\ufeff")
TEXT = st.lists(AWKWARD | CHARACTERS, min_size=1, max_size=12).map("".join).filter(str.strip)
TEXTS = st.lists(TEXT, min_size=1, max_size=5)
LINES = TEXTS.map(lambda texts: [f"A{text}z".replace("\n", " ") for text in texts])
PACKERS = st.sampled_from(
    [
        bytes,
        lambda x: gzip.compress(x, mtime=0),
        bz2.compress,
        lambda x: lzma.compress(x, preset=0),
        zstd.compress,
    ]
)
SAVED = st.tuples(st.sampled_from(["utf-8", "utf-8-sig"]), st.sampled_from(["\n", "\r\n"]), PACKERS)


def table(**dialect):
    def write(records):
        writer = csv.DictWriter(file := io.StringIO(), records[0], lineterminator="\n", **dialect)
        writer.writeheader()
        writer.writerows(records)
        return file.getvalue()

    return write


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


WRITERS = {
    "escaped.jsonl": lambda records: "\n".join(map(json.dumps, records)),
    "raw.jsonl": lambda records: "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in records),
    "list.json": json.dumps,
    "indented": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";", quoting=csv.QUOTE_ALL),
    "pipes": table(delimiter="|"),
    "tabs.tsv": table(delimiter="\t"),
    "a.parquet": parquet,
}


def records_of(texts):
    return [{"id": f"n{number}", "text": text, "label": "x"} for number, text in enumerate(texts)]


def save(path, content, how):
    encoding, line_end, pack = how
    path.write_bytes(
        pack(content if isinstance(content, bytes) else content.replace("\n", line_end).encode(encoding))
    )
    return path


def texts_in(path, **options):
    return ["".join(document.text) for document in Corpus([path], **options).read("test")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, max_examples=40, deadline=None)
@given(texts=TEXTS, how=SAVED)
def test_records_come_back_as_documents_and_as_fields(folder, name, texts, how):
    # Such a text can look just like rows of a TSV without quoting.
    assume(name != "tabs.tsv" or not any({"\t", "\n"} <= set(text) for text in texts))
    path = save(folder / name, WRITERS[name](records_of(texts)), how)
    assert texts_in(path) == texts
    assert [record for _, record in read_fields(path, "text")] == records_of(texts)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(LINES, min_size=1, max_size=3), SAVED)
def test_plain_text_and_articles_come_back(folder, blocks, how):
    texts = ["\n".join(lines) for lines in blocks]
    path = save(folder / "a.txt", "\n\n".join(texts), how)
    assert texts_in(path, documents="blocks") == texts
    assert texts_in(path, documents="lines") == [line for lines in blocks for line in lines]
    assert texts_in(path, documents="files") == ["\n".join(texts)]
    articles = "".join(f'<doc id="1">\nTitle\n\n{escape(text, quote=False)}\n</doc>\n' for text in texts)
    assert texts_in(save(folder / "wiki_00", articles, how)) == [f"Title\n{text}" for text in texts]


@st.composite
def damaged_files(draw):
    """Random bytes seldom get past a reader's first check, so most are a sound file with a part replaced."""
    name = draw(st.sampled_from(list(WRITERS)))
    content = WRITERS[name](records_of(["one", 'Two, "2"\nlines', "셋"]))
    content = draw(st.just(bytes) | PACKERS)(content if isinstance(content, bytes) else content.encode())
    start = draw(st.integers(0, len(content)))
    stop = start + draw(st.sampled_from([0, 1, 4, len(content)]))
    noise = draw(st.binary(max_size=8) | AWKWARD.map(str.encode))
    return draw(st.sampled_from([name, "a.txt", "a.csv.gz"])), content[:start] + noise + content[stop:]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(damaged_files() | st.tuples(st.sampled_from(list(WRITERS)), st.binary()))
def test_any_bytes_give_text_or_a_line_that_names_the_file(folder, file):
    (path := folder / file[0]).write_bytes(file[1])
    for check in (
        lambda: all(text.strip().encode() for text in texts_in(path)),
        lambda: all(place.startswith(str(path)) for place, _ in read_fields(path, "text")),
    ):
        try:
            assert check()
        except UserError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error)
