from itertools import pairwise

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import robertax
from data_pipeline import prepare
from data_pipeline.errors import UserError
from data_pipeline.sentences import MAX_SENTENCE_CHARACTERS, split_sentences
from data_pipeline.store import Store, StoreWriter
from data_pipeline.tokenizers import Tokenizer, Vocabulary
from tests.builders import english, snapshot, store_of, write_jsonl

PIECES = [*".!?。”\"')\n\t _A한1\x1c\xa0", "  ", "Mr", "the", "The", "'s", "\r\n"]


def documents_of(store):
    return [store.tokens[a : b - 1].tolist() for a, b in pairwise([0, *store.document_ends])]


def test_sentences_end_where_a_reader_would_end_them():
    expected = [
        "Title",
        "\nDr. J. Watson paid $1.50, e.g. by\ncard.",
        ' "Why?"',
        " 정말 좋다.",
        " 你好。",
        "再见",
    ]
    assert list(split_sentences("".join(expected))) == expected


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_sentences_split_into_the_same_words_as_their_document(text):
    words = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    assert [w for s in split_sentences(text) for w, _ in words(s)] == [w for w, _ in words(text)]


@pytest.mark.parametrize("text", ["x" * 35_000, "some words " * 4000, " " * 25_000])
def test_text_without_sentences_is_cut_and_nothing_is_lost(text):
    sentences = list(split_sentences(text))
    assert "".join(sentences) == text
    assert max(map(len, sentences)) <= MAX_SENTENCE_CHARACTERS


def test_a_store_holds_the_ids_of_whole_documents(tmp_path, tokenizer, tokenizer_folder):
    texts = [*english()[:50], "한국어 모델.\nİstanbul çğş! हिन्दी", "Long. " * 40_000]
    library = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    store = store_of(texts, tokenizer, tmp_path)
    assert documents_of(store) == [library.encode(text, add_special_tokens=False).ids for text in texts]
    assert [tokenizer.decode(ids) for ids in documents_of(store)] == texts
    assert set(store.document_ends) < set(store.sentence_ends)


def test_literal_special_tokens_stay_text(tmp_path, tokenizer):
    text = "<s> a <mask> b </s><pad>"
    [ids] = documents_of(store_of([text], tokenizer, tmp_path))
    assert tokenizer.decode(ids) == text
    assert not set(ids) & set(tokenizer.vocabulary.special)


def test_truncation_and_padding_saved_in_a_tokenizer_do_not_reach_the_store(
    tmp_path, tokenizer, tokenizer_folder
):
    library = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    library.enable_truncation(4)
    library.enable_padding(length=64)
    library.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.load(tmp_path).encode_sentences(english()[:3]) == tokenizer.encode_sentences(
        english()[:3]
    )


def test_a_tokenizer_of_another_kind_is_refused(tmp_path):
    tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0})).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match="byte-level BPE"):
        Tokenizer.load(tmp_path)


def test_a_broken_line_stops_tokenizer_training(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{broken\n')
    with pytest.raises(UserError, match=r"a.jsonl:2"):
        robertax.tokenizer(tmp_path / "a.jsonl", vocab_size=300, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sampled_tokenizer_sees_the_end_of_the_corpus(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [*english()[:200], "한국어 모델입니다. " * 2000])
    monkeypatch.setattr(prepare, "TOKENIZER_SAMPLE_BYTES", path.stat().st_size / 4)
    assert robertax.tokenizer(path, vocab_size=400, out=tmp_path / "out")["sampled"] == 0.25
    assert len(Tokenizer.load(tmp_path / "out").encode_sentences([" 한국어"])[0]) == 1


def test_the_bytes_do_not_depend_on_the_batch_size(tmp_path, corpus, tokenizer_folder, monkeypatch):
    robertax.prepare(corpus, tokenizer=tokenizer_folder, out=tmp_path / "a")
    monkeypatch.setattr(prepare, "BATCH_CHARACTERS", 100)
    robertax.prepare(corpus, tokenizer=tokenizer_folder, out=tmp_path / "b")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def test_large_ids_do_not_wrap(tmp_path):
    with StoreWriter(tmp_path, Vocabulary(size=70_001)) as writer:
        writer.append([[70_000]], {0: 1})
    assert np.fromfile(tmp_path / "tokens.bin", writer.summary()["dtype"]).tolist() == [70_000, 2]


def test_a_store_is_reused_for_the_same_text_and_never_overwritten(tmp_path, tokenizer_folder):
    path, out = write_jsonl(tmp_path / "a.jsonl", ["One.", "", "Two."]), tmp_path / "store"
    first = robertax.prepare(path, tokenizer=tokenizer_folder, out=out)
    written, before = (out / "tokens.bin").stat().st_mtime_ns, snapshot(out)
    assert (first["documents"], first["skipped"]) == (2, 1)
    assert robertax.prepare(path, tokenizer=tokenizer_folder, out=out) == first
    with pytest.raises(UserError, match="already holds a different store"):
        robertax.prepare(write_jsonl(path, ["One.", "", "Six."]), tokenizer=tokenizer_folder, out=out)
    assert (snapshot(out), (out / "tokens.bin").stat().st_mtime_ns) == (before, written)


def test_a_folder_of_the_users_own_is_left_alone(tmp_path, corpus, tokenizer_folder):
    (tmp_path / "tokens.bin").write_text("mine")
    with pytest.raises(UserError, match="already holds something else"):
        robertax.prepare(corpus, tokenizer=tokenizer_folder, out=tmp_path)
    assert snapshot(tmp_path) == {"tokens.bin": b"mine"}


def test_a_killed_preparation_starts_again(tmp_path, corpus, tokenizer_folder):
    (tmp_path / ".robertax-unfinished").mkdir()
    (tmp_path / ".robertax-unfinished/tokens.bin").write_text("half")
    assert robertax.prepare(corpus, tokenizer=tokenizer_folder, out=tmp_path)["documents"] == 300
    assert len(Store(tmp_path).document_ends) == 300


def test_a_truncated_or_newer_store_is_refused(tmp_path, corpus, tokenizer_folder):
    robertax.prepare(corpus, tokenizer=tokenizer_folder, out=tmp_path)
    (tmp_path / "tokens.bin").write_bytes((tmp_path / "tokens.bin").read_bytes()[:-2])
    with pytest.raises(UserError, match=r"tokens.bin has"):
        Store(tmp_path)
    with pytest.raises(UserError, match=r"tokens.bin is missing or changed"):
        robertax.prepare(corpus, tokenizer=tokenizer_folder, out=tmp_path)
    (tmp_path / "robertax.json").write_text('{"kind": "store", "format_version": 99}')
    with pytest.raises(UserError, match="upgrade robertax"):
        Store(tmp_path)
