"""Each format beside a statement of it in plain Python. Tokens count up from 10 through a store."""

from itertools import count, groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline.formats import Format, cut_rows
from data_pipeline.split import Selection
from tests.builders import NUMBERS, numbered_store

START, END, RANDOM, PAD = NUMBERS.start, NUMBERS.end, NUMBERS.mask, NUMBERS.pad
# Each document's sentence lengths, and whether it is chosen.
CORPORA = st.lists(
    st.tuples(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.sampled_from([True, True, False])),
    min_size=1,
    max_size=6,
)
any_corpus = given(corpus=CORPORA, length=st.integers(6, 24))
quick = settings(derandomize=True, max_examples=50, deadline=None)


def rows_of(corpus, name, length):
    sizes, chosen = zip(*corpus, strict=True)
    rows = cut_rows([Selection(numbered_store(list(sizes)), np.array(chosen))], NUMBERS, Format(name, length))
    tokens, lengths = rows.read(np.arange(len(rows)))
    assert all(set(row[size:]) <= {PAD} for row, size in zip(tokens, lengths, strict=True))
    return [row[:size].tolist() for row, size in zip(tokens, lengths, strict=True)]


def stretches(corpus):
    """Unbroken runs of chosen documents, each a list of sentences."""
    ids = count(10)
    numbered = [([[next(ids) for _ in range(n)] for n in sizes], chosen) for sizes, chosen in corpus]
    return [[text for text, _ in run] for chosen, run in groupby(numbered, lambda x: x[1]) if chosen]


def documents(corpus):
    return [document for stretch in stretches(corpus) for document in stretch]


def runs(sentences, room, most=99):
    """As many whole sentences as fit, or else as much of one. A closing </s> takes no room."""
    waiting = list(sentences)
    while waiting:
        run, taken = [], 0
        while waiting and taken < most and len(run + waiting[0]) - (waiting[0][-1] == END) <= room:
            run, taken = run + waiting.pop(0), taken + 1
        if not run:
            run, waiting[0] = waiting[0][:room], waiting[0][room:]
        yield run


def examples_in(rows):
    found = []
    for token in (token for row in rows for token in row):
        found += [[]] * (token in (START, RANDOM))
        found[-1] = [*found[-1], token]
    return found


@quick
@any_corpus
def test_full_sentences_run_on_across_neighbouring_documents(corpus, length):
    expected = []
    for stretch in stretches(corpus):
        sentences = [sentence for *others, last in stretch for sentence in [*others, [*last, END]]]
        expected += [[START, *run, *[END] * (run[-1] != END)] for run in runs(sentences, length - 2)]
    assert rows_of(corpus, "full-sentences", length) == expected


@quick
@any_corpus
def test_blocks_are_the_text_cut_evenly(corpus, length):
    text = [token for document in documents(corpus) for part in [*document, [END]] for token in part]
    assert rows_of(corpus, "blocks", length) == [text[at : at + length] for at in range(0, len(text), length)]


@quick
@any_corpus
def test_doc_sentences_stay_within_a_document_and_no_two_rows_could_be_one(corpus, length):
    rows = rows_of(corpus, "doc-sentences", length)
    expected = [[START, *run, END] for document in documents(corpus) for run in runs(document, length - 2)]
    assert sorted(examples_in(rows)) == expected
    assert len(rows) < 2 or sum(sorted(map(len, rows))[:2]) > length


@pytest.mark.parametrize("name", ["segment-pair", "sentence-pair"])
@quick
@any_corpus
def test_each_run_is_one_pair_cut_between_its_sentences(name, corpus, length):
    sentences = [sentence for document in documents(corpus) for sentence in document]
    unpaired = [
        run
        for document in documents(corpus)
        for run in (
            runs(document, length - 3, most=2)
            if name == "sentence-pair"
            else runs([[token] for sentence in document for token in sentence], length - 3)
        )
    ]
    for opener, *rest, last in examples_in(rows_of(corpus, name, length)):
        first, second = rest[: rest.index(END)], rest[rest.index(END) + 1 :]
        [run] = [run for run in unpaired if first[-1] + 1 in run]
        unpaired.remove(run)
        before, after = [t for t in run if t <= first[-1]], [t for t in run if t > first[-1]]
        inner = [sentence[0] for sentence in sentences if sentence[0] in run[1:]]
        # A lone sentence follows the one before it, or is halved.
        assert first == before or (not before and first in sentences)
        assert after[0] in inner if inner else len(before) in (0, len(run) // 2)
        assert last == END and (second == after if opener == START else 0 < len(second) <= len(after))
    assert all(len(run) == 1 for run in unpaired)
