import gzip

import pytest

from data_pipeline import documents
from data_pipeline.documents import Corpus
from data_pipeline.errors import UserError

RECORDS = b'{"text": "one"}\n{"text": "two"}\n'


def read(folder, name, content, **options):
    (folder / name).write_bytes(content)
    return list(Corpus([folder / name], **options).read("test"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", RECORDS),
        ("a.JSONL.GZ", gzip.compress(RECORDS)),
        ("no_extension", RECORDS.replace(b"{", b"{ ")),
        ("joined.jsonl", b'\xef\xbb\xbf{"text": "one"}\r\n\r\n\xef\xbb\xbf{"text": "two"}'),
        ("a.txt", b"one\n\ntwo\n"),
        ("windows.txt", b"\xef\xbb\xbf\r\none \r\n \r\n\r\ntwo"),
        ("a.txt.gz", gzip.compress(b"one\r\rtwo\r")),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == ["one", "two"]


def test_unicode_line_separators_do_not_end_a_record(tmp_path):
    texts = ["a\u2028b", "c\u2029d", "e\x85f"]
    assert read(tmp_path, "a.jsonl", "\r\n".join(f'{{"text": "{t}"}}' for t in texts).encode()) == texts


def test_records_without_text_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "kept"}\n{"body": null}\n{"body": " "}\n')
    corpus = Corpus([tmp_path], "body")
    assert (list(corpus.read("test")), corpus.documents, corpus.skipped) == (["kept"], 1, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", RECORDS + b'{"text": "caf\xe9"}', r"a.jsonl:3: not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), r"a.txt:1: a NUL byte"),
        ("a.jsonl", RECORDS + b'{"text": "cut', r"a.jsonl:3: not JSON"),
        ("a.json", b'[{"text": "one"}]', r"a.json:1: not a JSON object"),
        ("a.jsonl", b'{"id": 1, "body": "x"}', r"a.jsonl:1: no field 'text' among \['id', 'body'\]"),
        ("a.jsonl", b'{"text": ["x"]}', r"a.jsonl:1: 'text' must be a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', r"a.jsonl:1: .*surrogate"),
        ("a.jsonl.gz", gzip.compress(RECORDS * 99)[:-9], r"a.jsonl.gz:\d+: the gzip file is cut off"),
        ("a.csv", b"text\none\n", r"a.csv: cannot read .csv"),
        ("a.txt", b"\n \n", r"a.txt: the corpus is empty"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_an_overlong_line_is_refused_and_not_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_LINE_CHARACTERS", 10)
    with pytest.raises(UserError, match=r"a.txt:2: the line has over 10"):
        read(tmp_path, "a.txt", b"short\n" + b"x" * 50)


def test_each_line_is_a_document_in_a_file_without_blank_lines_or_a_huge_block(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "LONGEST_BLOCK_CHARACTERS", 5)
    assert read(tmp_path, "a.txt", b"\na\nb\n\n") == ["a", "b"]
    assert read(tmp_path, "a.txt", b"a\nb\n\none\ntwo\nc\nd\n\ne\nf") == [
        "a\nb",
        "one",
        "two",
        "c",
        "d",
        "e\nf",
    ]


def test_folders_and_globs_give_each_file_once_and_no_hidden_one(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.txt", "a[1].txt", "sub/c.txt", ".DS_Store"):
        (tmp_path / name).write_text(name)
    assert list(Corpus([tmp_path]).read("test")) == ["a[1].txt", "b.txt", "sub/c.txt"]
    corpus = Corpus([tmp_path / "a[1].txt", tmp_path, f"{tmp_path}/**/*.txt"])
    assert list(corpus.read("test")) == ["a[1].txt", "b.txt", "sub/c.txt"]


def test_a_run_inside_its_corpus_is_not_read_as_text(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/robertax.json").write_text("{}")
    (tmp_path / "a.txt").write_text("one")
    assert list(Corpus([tmp_path]).read("test")) == ["one"]
