import hashlib
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline import prepare
from data_pipeline.documents import Corpus
from data_pipeline.store import Store
from tests.builders import documents_of, write_jsonl

WORD = st.sampled_from(["the", "list", "한국", "🙂", "<s>", "</s>", "x-1", "a\tb", "é"])
SENTENCE = st.lists(WORD, max_size=4).map(lambda words: " ".join([" Then", *words, "ends."]))
DOCUMENTS = st.lists(st.lists(SENTENCE, min_size=1, max_size=4), min_size=3, max_size=8)


def prepared(folder, shards, tokenizer, batch_characters, workers=1):
    files = [write_jsonl(folder / f"{number}.jsonl", texts) for number, texts in enumerate(shards)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "BATCH_CHARACTERS", batch_characters)
        return Store(prepare.prepare_store(Corpus(files), tokenizer, folder / "store", workers)[0])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(DOCUMENTS, st.integers(1, 400))
def test_a_store_gives_back_each_document_and_sentence(tmp_path_factory, tokenizer, documents, batch):
    texts = ["".join(sentences) for sentences in documents]
    store = prepared(tmp_path_factory.mktemp("store"), [[None, *texts, " "]], tokenizer, batch)
    assert list(map(tokenizer.decode, documents_of(store))) == texts
    assert [tokenizer.decode(store.tokens[a:b].tolist()) for a, b in pairwise([0, *store.sentence_ends])] == [
        sentence for *others, last in documents for sentence in [*others, f"{last}</s>"]
    ]
    ends = [at + 1 for at, token in enumerate(store.tokens) if token == tokenizer.vocabulary.end]
    assert store.document_ends.tolist() == ends
    assert store.document_hashes.tolist() == [
        int(hashlib.sha256(text.strip().encode()).hexdigest()[:16], 16) for text in texts
    ]
    counts = [store.summary[name] for name in ("tokens", "words", "skipped")]
    assert counts == [len(store.tokens) - len(texts), sum(len(text.split()) for text in texts), 2]


@pytest.mark.parametrize(("workers", "examples"), [(1, 20), (2, 3)])
def test_a_store_depends_on_neither_files_batches_nor_workers(tmp_path_factory, tokenizer, workers, examples):
    @settings(derandomize=True, max_examples=examples, deadline=None)
    @given(DOCUMENTS, st.lists(st.integers(0, 3), max_size=3), st.integers(1, 50))
    def check(documents, sizes, batch):
        texts = ["".join(sentences) for sentences in documents]
        shards = [texts[a:b] for a, b in pairwise([0, *accumulate(sizes), None])]
        together = prepared(tmp_path_factory.mktemp("together"), [texts], tokenizer, 10**6)
        apart = prepared(tmp_path_factory.mktemp("apart"), shards, tokenizer, batch, workers)
        assert apart.summary | {"formats": None} == together.summary | {"formats": None}
        apart.verify()

    check()
