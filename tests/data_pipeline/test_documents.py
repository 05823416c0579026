import bz2
import csv
import gzip
import io
import json
import lzma
import textwrap
from compression import zstd

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline.documents import Corpus, json_lines, lines, plain
from data_pipeline.documents.sentences import split_sentences
from data_pipeline.errors import UserError
from tests.builders import english

RECORDS = b'{"text": "one"}\n{"text": "two"}\n'


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def texts_of(corpus):
    return ["".join(document.text) for document in corpus.read("test")]


def read(folder, name, content, **options):
    (folder / name).write_bytes(content)
    return texts_of(Corpus([folder / name], **options))


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", RECORDS),
        ("a.JSONL.GZ", gzip.compress(RECORDS)),
        ("no_extension", RECORDS.replace(b"{", b"{ ")),
        ("joined.jsonl", b'\xef\xbb\xbf{"text": "one"}\r\n\r\n\xef\xbb\xbf{"text": "two"}'),
        ("a.json", b'[{"text": "one"}, {"text": "two"}]'),
        ("no_extension", b'[{\n  "text": "one"\n}, {\n  "text": "two"\n}]'),
        ("indented.jsonl", RECORDS.replace(b"{", b"{\n  ")),
        ("a.txt", b"one\n\ntwo\n"),
        ("windows.txt", b"\xef\xbb\xbf\r\none \r\n \r\n\r\ntwo"),
        ("a.txt.gz", gzip.compress(b"one\r\rtwo\r")),
        ("unpacked_by_a_browser.jsonl.gz", RECORDS),
        ("a.jsonl", RECORDS.replace(b"text", b"Text")),
        ("pandas.jsonl", RECORDS + b'{"text": NaN}'),
        ("saved_twice.txt", b"\xef\xbb\xbf\xef\xbb\xbfone\n\ntwo"),
        ("a.csv", b"text\none\ntwo\n"),
        ("titled.csv", b"Text,\n,\nid,text\n1,one\n2,two\n"),
        ("titled.csv", b"Text\nid;text\n1;one\n2;two\n"),
        ("joined.csv", b"id,text\n1,one\nID,Text\n2,two\n"),
        ("excel.csv", b'\xef\xbb\xbfsep=;\r\nMy export;;\r\n\r\nid; TEXT ;\r\n1,5;one;\r\n;;\r\n2;"two";'),
        ("joined.tsv", b"id\ttext\n1\tone\n  \nid\ttext\n2\ttwo\n"),
        ("no_extension", b"Text|id\none|1\ntwo|2\n"),
        ("no_extension", b"Text\none\ntwo\n"),
        ("no_extension", b'#, text, Good?\n1, "one", x\n2, two, y\n3, , z\n'),
        ("a.csv", b'Price, in EUR, net;Text;"two\nlines"\n1,5;one;\n2;two;\n'),
        ("excel.txt", b"id\ttext\n1\tone\n2\ttwo\n"),
        ("no_extension", parquet(id=[1, 2, 3], Text=["one", None, "two"])),
        ("a.parquet", parquet(text=[b"one", b"two"])),
        *((f"a.jsonl.{name}", pack(RECORDS[:20]) + pack(RECORDS[20:])) for name, pack in COMPRESSORS.items()),
        *(("no_extension", pack(b"id,text\n1,one\n2,two")) for pack in COMPRESSORS.values()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == ["one", "two"]


def test_unicode_line_separators_do_not_end_a_record(tmp_path):
    texts = ["a\u2028b", "c\u2029d", "e\x85f"]
    assert read(tmp_path, "a.jsonl", "\r\n".join(f'{{"text": "{t}"}}' for t in texts).encode()) == texts


def test_records_without_text_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "kept"}\n{"body": null}\n{"body": " "}\n')
    corpus = Corpus([tmp_path], "body")
    assert (texts_of(corpus), corpus.place.skipped) == (["kept"], {"null": 1, "empty": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", RECORDS + b'{"text": "caf\xe9"}', r"a.jsonl:3: not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), r"a.txt:1: a NUL byte"),
        ("a.jsonl", RECORDS + b'{"text": "cut', r"a.jsonl:3: not JSON"),
        ("a.json", b'["one"]', r"a.json: record 1 is not a JSON object"),
        ("a.json", b'\n[{"text": "one"},\n{]', r"a.json:2: not valid JSON .* line 3"),
        ("a.jsonl", b'{"id": 1, "body": "x"}', r"a.jsonl:1: no field 'text' among \['id', 'body'\]"),
        ("a.jsonl", b'{"text": ["x"]}', r"a.jsonl:1: 'text' must be a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', r"a.jsonl:1: .*surrogate"),
        *(
            (f"a.{n}", pack(RECORDS * 99)[:-3], r":\d+: the archive is cut off")
            for n, pack in COMPRESSORS.items()
        ),
        ("a.jsonl.zst", b"", "the archive is cut off"),
        ("a.jsonl", b'{"Text": "x", "TEXT": "y"}', "a.jsonl:1: the fields .* could each be 'text'"),
        ("a.csv", b"id;body\n1;x\n", r"a.csv:1: no field 'text' among \['id', 'body'\]"),
        ("no_extension", b"id,body\n1,x y\n", r"no field 'text' among \['id', 'body'\]"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', r"a.csv:4: 3 field"),
        ("a.csv", b'id,text\n1,a\n2,"cut\noff', r"a.csv:3: not valid CSV"),
        ("joined.csv", b"id,text\n1,a\ntext,id\nb,2\n", r"joined.csv:3: .* in another order"),
        ("a.tsv", b'id\ttext\n1\t"a\nb"\n2\tc\nTotal', r"a.tsv:5: 1 field"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "a.txt is only a Git LFS pointer"),
        ("a.parquet", parquet(body=["x"]), r"no field 'text' among \['body'\]"),
        ("a.parquet", parquet(text=[1]), r"a.parquet: row 1: 'text' must be a string"),
        ("a.parquet", parquet(text=["x"])[:-9], r"a.parquet: the Parquet file is cut off"),
        ("a.parquet.gz", gzip.compress(parquet(text=["x"]))[:-9], r"a.parquet.gz: the archive is cut off"),
        ("wiki_00", b'<doc id="1">\nA\nb\n</doc>\n<doc id="2">\nC\n', r"wiki_00:5: this <doc> has no </doc>"),
        ("a.csv", b"id,type,body\n1,text,Hello\n2,text,Bye\n", r"a.csv:1: no field 'text' among"),
        *(
            (n, pack(RECORDS) + b"?" + pack(RECORDS)[1:], "cut off or damaged")
            for n, pack in COMPRESSORS.items()
        ),
        ("a.pdf", b"%PDF", r"a.pdf: cannot read .pdf"),
        ("a.txt", b"\n \n", r"a.txt: the corpus is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_an_overlong_line_is_refused_and_not_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 10)
    monkeypatch.setattr(lines, "LONG_LINE", 8)
    with pytest.raises(UserError, match=r"a.txt:2: the line has over 10"):
        read(tmp_path, "a.txt", b"short\n" + b"x" * 50)


def test_each_line_is_a_document_in_a_file_without_blank_lines_or_a_huge_block(tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "LONGEST_BLOCK_CHARACTERS", 5)
    assert read(tmp_path, "a.txt", b"\na\nb\n\n") == ["a", "b"]
    assert read(tmp_path, "a.txt", b"a\nb\n\nOne! Two!\ntwo\nc\nd\n\ne\nf") == [
        "a\nb",
        "One! Two!",
        "two",
        "c",
        "d",
        "e\nf",
    ]


def test_folders_and_globs_give_each_file_once_and_no_hidden_one(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.txt", "a[1].txt", "sub/c.txt", ".DS_Store"):
        (tmp_path / name).write_text(name)
    assert texts_of(Corpus([tmp_path])) == ["a[1].txt", "b.txt", "sub/c.txt"]
    corpus = Corpus([tmp_path / "a[1].txt", tmp_path, f"{tmp_path}/**/*.txt"])
    assert texts_of(corpus) == ["a[1].txt", "b.txt", "sub/c.txt"]


def test_a_run_inside_its_corpus_is_not_read_as_text(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/robertax.json").write_text("{}")
    (tmp_path / "a.txt").write_text("one")
    assert texts_of(Corpus([tmp_path])) == ["one"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text('a \\"u\n한🙂é', min_size=1, max_size=40).filter(str.strip), st.booleans())
def test_a_long_line_is_read_in_parts_that_join_into_its_text(tmp_path_factory, text, escaped):
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        for module in (lines, json_lines):
            patch.setattr(module, "LONG_LINE", 7)
        patch.setattr(
            json_lines, "_PART", json_lines.re.compile(json_lines._PART.pattern.replace(b"999", b"2"))
        )
        record = json.dumps({"id": text, "text": text}, ensure_ascii=escaped).encode()
        assert read(folder, "long.jsonl", record + b"\r\n" + record) == [text, text]
        line = text.replace("\n", "")
        assert read(folder, "long.txt", f"{line}x  \n".encode()) == [f"{line}x"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_gives_back_what_was_written(tmp_path, separator, quoting):
    texts = [
        "Indented\n\tparagraph",
        'He said "no", twice;\tand left.',
        "Two\nlines",
        '"Quoted"',
        "x" * 200_000,
    ]
    csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting).writerows(
        [("id", "text"), *enumerate(texts)]
    )
    assert read(tmp_path, "a.csv", file.getvalue().encode()) == texts


@pytest.mark.parametrize("texts", [["a", '"b', "c", "d", "e"], ['"a', "b", 'c"', "d"], ['"a" b', '"c"']])
def test_a_stray_quote_in_a_tsv_swallows_no_row(tmp_path, texts):
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert read(tmp_path, "a.tsv", content.encode()) == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["Images, text, and sound", "Red, green, and blue"],
        ["Dear Sir,", "I write, at last."],
        ["\tChapter One", "\tIt began."],
        ["PAR1 is a receptor."],
        [text[:100].strip() for text in english()[:300] if text[0].isupper()],
    ],
)
def test_lines_that_resemble_another_format_are_a_document_each(tmp_path, texts):
    assert read(tmp_path, "a.txt", "\n".join(texts).encode()) == texts


def test_wikiextractors_articles_lose_their_tags_and_escapes(tmp_path):
    (tmp_path / "wiki_00").write_text(
        '<doc id="1" url="u" title="AT&amp;T">\nAT&amp;T\n\nIt is &lt;big&gt;.\nAnd old.\n\n</doc>\n'
        '<doc id="2" url="u" title="ATT">\nATT\n\n\n</doc>\n'
    )
    corpus = Corpus([tmp_path])
    assert (texts_of(corpus), corpus.place.skipped) == (["AT&T\nIt is <big>.\nAnd old."], {"only a title": 1})


@pytest.mark.parametrize("width", [60, 72, 120])
def test_a_hard_wrapped_book_is_unwrapped_and_cut_into_its_chapters(tmp_path, width):
    chapters = [[f"CHAPTER {n}", *(t for t in english()[n::4][:30] if "-" not in t)] for n in range(4)]
    wrapped = ["\n\n".join(textwrap.fill(text, width) for text in chapter) for chapter in chapters]
    found = read(tmp_path, "a.txt", "\n\n\n\n".join(wrapped).encode())
    assert found == ["\n".join(chapter) for chapter in chapters]
    with_a_stray_blank = "\n\n".join(wrapped).replace("\n\n", "\n\n\n", 1)
    assert read(tmp_path, "a.txt", with_a_stray_blank.encode()) == [t for c in chapters for t in c]


def test_with_a_sentence_on_each_line_the_lines_are_the_sentences_even_of_a_book(tmp_path):
    book = ["it was late , `` he said ''", "mr. smith nodded", "why ? he asked me that"] * 4000
    (tmp_path / "a.txt").write_text("\n".join([*book, "", "one", "two"]))
    found = [[s.strip() for s in split_sentences(*each)] for each in Corpus([tmp_path]).read("test")]
    assert found == [book, ["one", "two"]]


@pytest.mark.parametrize(
    ("unit", "expected"), [("lines", ["a", "b", "c"]), ("blocks", ["a\nb", "c"]), ("files", ["a\nb\nc"])]
)
def test_the_unit_of_a_document_can_be_chosen(tmp_path, unit, expected):
    assert read(tmp_path, "a.txt", b"a\nb\n\nc\n", documents=unit) == expected


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(RECORDS)
    corpus = Corpus([tmp_path])
    (tmp_path / "a.jsonl").write_bytes(RECORDS * 2)
    with pytest.raises(UserError, match="changed while"):
        texts_of(corpus)


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 2}])
def test_wikiextractors_json_is_unescaped_too(tmp_path, layout):
    record = {"id": "1", "revid": "2", "url": "u", "title": "T", "text": "AT&amp;T"}
    assert read(tmp_path, "wiki_00", json.dumps(record, **layout).encode()) == ["AT&T"]


def test_a_single_column_may_hold_its_own_name(tmp_path):
    texts = ["Text", "Images, text, and sound", "Red, green, and blue"]
    assert read(tmp_path, "a.csv", "\n".join(["text", *texts]).encode()) == texts


def test_the_limit_on_whole_json_counts_what_an_archive_holds(tmp_path, monkeypatch):
    monkeypatch.setattr("data_pipeline.documents.json_values.MAX_CORPUS_CHARACTERS", 5000)
    (path := tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps([{"text": "a"}] * 999).encode()))
    with pytest.raises(UserError, match="too large"):
        list(Corpus([path]).read(""))
