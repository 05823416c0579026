import io
import json
import unicodedata

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

import robertax
from data_pipeline import prepare
from data_pipeline.errors import UserError
from data_pipeline.tokenizers import Tokenizer, encoders, training
from data_pipeline.tokenizers.encoders import LibraryEncoder, TiktokenEncoder, WordEncoder, corpus_encoder
from data_pipeline.tokenizers.loading import from_sentencepiece
from tests.builders import documents_of, english, korean, snapshot, store_of, write_jsonl

KINDS = list(training.TRAINERS)
UNSEEN = ["한국어 모델.\nİstanbul çğş!  हिन्दी 🙂", "Cafe\u0301。“你好。”再见 \n"]


def library_ids(folder, texts):
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [library.encode(text, add_special_tokens=False).ids for text in texts]


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_holds_the_ids_of_whole_documents(tmp_path, trained_tokenizers, kind):
    texts = [*english()[:50], *korean(5), *UNSEEN, "It is long. " * 20_000]
    tokenizer = Tokenizer.load(trained_tokenizers / kind)
    store = store_of(texts, tokenizer, tmp_path)
    assert (tokenizer.kind, tokenizer.vocabulary.size) == (kind, 700)
    assert documents_of(store) == library_ids(trained_tokenizers / kind, texts)
    last = store.tokens[store.sentence_ends[-3] : store.sentence_ends[-2]]
    assert tokenizer.decode(last.tolist()).strip() == "It is long."


@pytest.mark.parametrize("kind", KINDS)
def test_korean_round_trips_with_no_unknown_token(tmp_path, trained_tokenizers, kind):
    texts = korean(120)[100:] + ([] if kind == "wordpiece" else [*korean(20, seed=1), *UNSEEN])
    tokenizer = Tokenizer.load(trained_tokenizers / kind)
    assert [tokenizer.decode(ids) for ids in documents_of(store_of(texts, tokenizer, tmp_path))] == texts


def test_many_unknown_tokens_are_reported_and_a_text_without_tokens_is_counted(
    tmp_path, trained_tokenizers, capsys
):
    path = write_jsonl(tmp_path / "a.jsonl", ["a हिन्दी", "\u200b"])
    result = robertax.prepare(path, tokenizer=trained_tokenizers / "wordpiece", out=tmp_path / "store")
    assert "50.0% of the tokens are unknown" in capsys.readouterr().err
    assert (result["documents"], result["skipped_because"]) == (1, {"no tokens": 1})


@pytest.mark.parametrize("kind", KINDS)
def test_literal_special_tokens_stay_text(tmp_path, trained_tokenizers, kind):
    text, tokenizer = "<s> a <mask> b </s><pad> [MASK][SEP]", Tokenizer.load(trained_tokenizers / kind)
    [ids] = documents_of(store_of([text], tokenizer, tmp_path))
    assert tokenizer.decode(ids).replace(" ", "") == text.replace(" ", "")
    assert not set(ids) & set(tokenizer.vocabulary.special)


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_repeatable(tmp_path, trained_tokenizers, kind):
    robertax.tokenizer(trained_tokenizers / "text.jsonl", kind=kind, vocab_size=700, out=tmp_path)
    assert snapshot(tmp_path) == snapshot(trained_tokenizers / kind)


@pytest.mark.parametrize(
    ("kind", "file"), [("wordpiece", "vocab.txt"), ("sentencepiece", "sentencepiece.model")]
)
def test_a_bare_file_gives_the_tokenizer_that_was_saved(tmp_path, trained_tokenizers, kind, file):
    (tmp_path / file).write_bytes((trained_tokenizers / kind / file).read_bytes())
    paths = (tmp_path, tmp_path / file, trained_tokenizers / kind)
    assert len({Tokenizer.load(path).fingerprint for path in paths}) == 1


def test_merges_are_read_as_an_editor_saves_them_and_their_faults_are_named(tmp_path, tokenizer, capsys):
    tokenizer.backend.model.save(str(tmp_path))
    lines = (merges := tmp_path / "merges.txt").read_text().splitlines()
    merges.write_text(" \r\n".join([*lines, "", ""]), "utf-8-sig")
    assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint and not capsys.readouterr().err
    merges.write_text("\n".join(lines[:100]))
    assert len(Tokenizer.load(tmp_path).merges) == 99 and "cut off?" in capsys.readouterr().err
    merges.write_text("\n".join([*lines[:9], "a"]))
    with pytest.raises(UserError, match=r"merges\.txt:10: 'a' is not two tokens"):
        Tokenizer.load(tmp_path)


def test_an_uncased_vocabulary_of_syllables_keeps_them_whole(tmp_path):
    (tmp_path / "vocab.txt").write_bytes(
        "[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\n한\r\n##국\r\nok".encode("utf-8-sig")
    )
    assert Tokenizer.load(tmp_path).encode("한국 OK") == [2, 5, 6, 7, 3]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model_type": "bpe", "byte_fallback": True, "user_defined_symbols": ["list"]},
        {"pad_id": 3, "add_dummy_prefix": False, "user_defined_symbols": ["[MASK]", "the"]},
    ],
)
def test_a_model_file_splits_text_as_sentencepiece_does(tmp_path, options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*english()[:300], "한국 Việt"]),
        model_writer=(model := io.BytesIO()),
        vocab_size=600,
        character_coverage=1,
        minloglevel=2,
        **options,
    )
    (tmp_path / "own.model").write_bytes(model.getvalue())
    ours, theirs = (
        Tokenizer.load(tmp_path),
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
    )
    texts = [*english()[:100], "Two  spaces\tand\n\nﬁne ｗidth. ", unicodedata.normalize("NFD", "한국 Việt")]
    found = documents_of(store_of(texts, ours, tmp_path))
    assert [list(map(ours.backend.id_to_token, ids)) for ids in found] == theirs.encode(texts, out_type=str)
    assert ours.vocabulary.pad == options.get("pad_id", 1)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=12),
    st.lists(st.text("ab \n'sé", min_size=1, max_size=12), min_size=1, max_size=3),
)
def test_tiktoken_agrees_with_the_library_even_on_merges_that_no_trainer_would_learn(tokenizer, picks, parts):
    pieces, merges = ["a", "b", "Ġ", "Ċ"], []
    for left, right in picks:
        merges.append([pieces[left % len(pieces)], pieces[right % len(pieces)]])
        pieces.append("".join(merges[-1]))
    tokens = dict.fromkeys([*sorted(tokenizer.ids, key=tokenizer.ids.get)[:261], *pieces])
    definition = tokenizer.definition()
    definition["model"] |= {"vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges}
    odd = Tokenizer(definition)
    fast, plain = corpus_encoder(odd), LibraryEncoder(odd)
    assert isinstance(fast, TiktokenEncoder) == (len(set(pieces)) == len(pieces))
    assert [x.tolist() for x in fast([parts, parts])] == [x.tolist() for x in plain([parts, parts])]


def sentencepiece_of(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(english()[:100]),
        model_writer=(model := io.BytesIO()),
        vocab_size=300,
        minloglevel=2,
        **options,
    )
    return Tokenizer(from_sentencepiece(model.getvalue()))


@pytest.fixture(scope="module")
def encoder_pairs(trained_tokenizers):
    trained = [Tokenizer.load(trained_tokenizers / kind) for kind in ("wordpiece", "sentencepiece")]
    normalizing = [sentencepiece_of(), sentencepiece_of(model_type="bpe", add_dummy_prefix=False)]
    return [(corpus_encoder(each), LibraryEncoder(each)) for each in trained + normalizing]


AWKWARD = st.sampled_from([" the", " list", " 한", "a", ".", "[SEP]", "<s>", *" \n\x01\u0301\u200b\xa0¨▁中"])
SENTENCES = st.lists(st.lists(AWKWARD, min_size=1, max_size=5).map("".join), min_size=1, max_size=4)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(SENTENCES, min_size=1, max_size=3))
@example([["\x01the list.", " the"]])
def test_word_by_word_gives_the_librarys_ids_and_sentence_ends(encoder_pairs, passages):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoders, "_REMEMBERED_BYTES", 3000)
        patch.setattr(encoders, "_WORDS_AT_ONCE", 2)
        for fast, plain in encoder_pairs:
            assert isinstance(fast, WordEncoder)
            assert [x.tolist() for x in fast(passages)] == [x.tolist() for x in plain(passages)]


def test_a_tokenizer_that_looks_across_words_is_given_whole_passages(tmp_path):
    (rules := tmp_path / "rules.tsv").write_text("2D\t20\n")  # A hyphen becomes a space.
    for options in (
        {"split_by_whitespace": False},
        {"normalization_rule_tsv": str(rules)},
        {"model_type": "bpe", "user_defined_symbols": ["of-the"]},
    ):
        assert type(corpus_encoder(sentencepiece_of(**options))) is LibraryEncoder


def test_a_users_own_tokens_are_kept_and_saved_truncation_and_padding_are_not(tmp_path, tokenizer_folder):
    library = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    library.add_tokens(["of the"])
    expected = [library.encode(text, add_special_tokens=False).ids for text in english()[:9]]
    library.enable_truncation(4)
    library.enable_padding(length=64)
    library.save(str(tmp_path / "tokenizer.json"))
    assert documents_of(store_of(english()[:9], Tokenizer.load(tmp_path), tmp_path)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "tokenizer.json",
            tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).to_str(),
            "only a byte",
        ),
        ("tokenizer.json", json.dumps({"a": 1}), "cannot be used"),
        ("vocab.txt", "[UNK]\na\n", "it has no"),
        ("a.model", "not a model", "a.model: the tokenizer cannot be used"),
        ("._a.model", "macOS leaves these", "holds no tokenizer"),
        ("vocab.json", "{}", "No such file .*merges.txt"),
        ("notes.md", "", "holds no tokenizer"),
    ],
)
def test_what_is_no_tokenizer_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_broken_line_stops_training(tmp_path, kind):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{broken\n')
    with pytest.raises(UserError, match=r"a.jsonl:2"):
        robertax.tokenizer(tmp_path / "a.jsonl", kind=kind, vocab_size=300, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_reaches_long_sentences_at_the_end_of_the_corpus(tmp_path, monkeypatch, kind):
    long = [" ".join(f"한국어{text[0]} 한국어" for text in korean(9, seed) * 99) for seed in range(12)]
    path = write_jsonl(tmp_path / "a.jsonl", [*english()[:200], *long])
    monkeypatch.setattr(prepare, "TOKENIZER_SAMPLE_BYTES", path.stat().st_size / 4)
    assert robertax.tokenizer(path, kind=kind, vocab_size=500, out=tmp_path / "out")["sampled"] == 0.25
    assert len(Tokenizer.load(tmp_path / "out").encode(" 한국어", framed=False)) == 1
