"""Encodes a corpus's text to the ids that the exported tokenizer gives it, but for literal special tokens."""

import json
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, chain, groupby

import numpy as np
import tiktoken
import tokenizers

from data_pipeline.folders import Json
from data_pipeline.tokenizers.pieces import bytes_of
from data_pipeline.tokenizers.tokenizer import Tokenizer

# GPT-2's split into words. Its look-ahead is slow, and matters only in a run of white space.
_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+"
_PATTERNS = rf"{_WORDS}|\s", rf"{_WORDS}|\s+(?!\S)|\s"
_RUN_OF_SPACE = re.compile(r"\s\s(?!\S)")
# A lone space between two such characters parts words, whatever is around them.
_PLAIN = re.compile("[!-~à-öø-ÿα-ωа-я가-힣]")
_BETWEEN_WORDS = re.compile(f"(?= {_PLAIN.pattern})(?<={_PLAIN.pattern})")
_REMEMBERED_BYTES, _BYTES_A_WORD, _WORDS_AT_ONCE = 2**26, 120, 4096

# Passages, each as its sentences. A passage is encoded whole, so where it is cut changes no id.
type Passages = list[list[str]]


class LibraryEncoder:
    def __init__(self, tokenizer: Tokenizer, prefix_space: bool = False):
        definition = tokenizer.definition()
        if tokenizer.kind == "byte-bpe":  # A prefix space belongs before a document, not before each passage.
            definition["pre_tokenizer"]["add_prefix_space"] = prefix_space
        if "unk_id" in definition["model"]:
            # A unigram model would find these among its own pieces. With a space in them it cannot.
            pieces = definition["model"]["vocab"] = list(definition["model"]["vocab"])
            for token in definition["added_tokens"]:
                if token["special"] and token["id"] < len(pieces):
                    token["content"] = f" {token['content']}"
                    pieces[token["id"]] = [token["content"], pieces[token["id"]][1]]
        self._definition = json.dumps(definition)

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._definition)
        backend.encode_special_tokens = True
        return backend

    def __call__(self, passages: Passages) -> tuple[np.ndarray, np.ndarray]:
        """All the ids, and the offset among them of each sentence's end."""
        ids: list[int] = []
        ends: list[int] = []
        for sentences in passages:
            encoding = self.backend.encode("".join(sentences), add_special_tokens=False)
            starts = [start for start, _ in encoding.offsets] if len(sentences) > 1 else []
            ends += [len(ids) + bisect_left(starts, cut) for cut in accumulate(map(len, sentences[:-1]))]
            ids += encoding.ids
            ends.append(len(ids))
        return np.array(ids, np.uint32), np.array(ends, np.int64)


class WordEncoder(LibraryEncoder):
    """Encodes each distinct word once, for a tokenizer whose every step stays within a word."""

    def __init__(self, tokenizer: Tokenizer):
        super().__init__(tokenizer)
        self._known: dict[str, bytes] = {}  # Each word's ids, as uint32.
        self._bytes = 0

    def __call__(self, passages: Passages) -> tuple[np.ndarray, np.ndarray]:
        if self._bytes > _REMEMBERED_BYTES:
            self._known, self._bytes = {}, 0
        words: list[str] = []
        for text in map("".join, passages):
            # Where a normalizer drops the first character, the library shifts every offset after it.
            words += _BETWEEN_WORDS.split(text) if text[:1].isprintable() else [text]
        firsts, cuts = _offsets(words), _offsets(chain.from_iterable(passages))[1:]
        holders, within = firsts.searchsorted(cuts, "right") - 1, np.zeros(len(cuts), np.int64)
        # A sentence may end inside what counts as a word here, as at a line break.
        for holder, numbers in groupby(np.flatnonzero(cuts > firsts[holders]), holders.__getitem__):
            encoding = self.backend.encode(words[holder], add_special_tokens=False)
            self._remember(words[holder], encoding)
            starts = [start for start, _ in encoding.offsets]
            for number in numbers:
                within[number] = bisect_left(starts, int(cuts[number] - firsts[holder]))
        new = list(set(words).difference(self._known))
        for some in (new[at : at + _WORDS_AT_ONCE] for at in range(0, len(new), _WORDS_AT_ONCE)):
            encodings = self.backend.encode_batch_fast(some, add_special_tokens=False)
            for word, encoding in zip(some, encodings, strict=True):
                self._remember(word, encoding)
        encoded = list(map(self._known.__getitem__, words))
        return np.frombuffer(b"".join(encoded), np.uint32), _offsets(encoded)[holders] // 4 + within

    def _remember(self, word: str, encoding: tokenizers.Encoding) -> None:
        self._known[word] = ids = array("I", encoding.ids).tobytes()
        self._bytes += _BYTES_A_WORD + 2 * len(word) + len(ids)


class TiktokenEncoder:
    """Several times as fast, for a byte-level BPE. tiktoken numbers tokens in the order of their merges."""

    def __init__(self, ranked: dict[bytes, int]):
        self._ranked = ranked
        self._ids = np.array(list(ranked.values()), np.uint32)
        self._sizes = np.array([len(token) for token in ranked], np.int32)

    @cached_property
    def _backends(self) -> list[tiktoken.Encoding]:
        ranks = {token: rank for rank, token in enumerate(self._ranked)}
        return [tiktoken.Encoding("", pat_str=p, mergeable_ranks=ranks, special_tokens={}) for p in _PATTERNS]

    def __call__(self, passages: Passages) -> tuple[np.ndarray, np.ndarray]:
        texts = map("".join, passages)
        encoded = [self._backends[bool(_RUN_OF_SPACE.search(text))].encode_ordinary(text) for text in texts]
        ranks = np.fromiter(chain.from_iterable(encoded), np.int32, sum(map(len, encoded)))
        cuts = np.cumsum([len(sentence.encode()) for sentence in chain.from_iterable(passages)])
        return self._ids[ranks], self._sizes[ranks].cumsum().searchsorted(cuts) + 1


type Encoder = LibraryEncoder | TiktokenEncoder


def corpus_encoder(tokenizer: Tokenizer) -> Encoder:
    """It can be pickled until its first call."""
    model, added = tokenizer.model, tokenizer.added.values()
    if tokenizer.kind != "byte-bpe":
        return WordEncoder(tokenizer) if _goes_word_by_word(tokenizer) else LibraryEncoder(tokenizer)
    options = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    if any(map(model.get, options)) or not all(token.special for token in added):
        return LibraryEncoder(tokenizer)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    merged = ["".join(pair) for pair in tokenizer.merges]
    if len(set(merged)) < len(merged) or not tokenizer.ids.keys() >= set(alphabet):
        return LibraryEncoder(tokenizer)
    # tiktoken joins any two neighbours that spell a token. That is the listed merge whenever the token's own
    # text encodes to it, and a token whose text does not is never produced.
    split = tokenizer.backend.model.tokenize
    reachable = [token for token in merged if len(split(token)) == 1]
    return TiktokenEncoder({bytes_of(token): tokenizer.ids[token] for token in sorted(alphabet) + reachable})


def _goes_word_by_word(tokenizer: Tokenizer) -> bool:
    normalizer, splitter = tokenizer.backend.normalizer, tokenizer.backend.pre_tokenizer
    # A SentencePiece model may have rules of its own.
    plain = _PLAIN.findall("".join(map(chr, range(ord("힣") + 1))))
    normalized = normalizer.normalize_str(" ".join(plain)).split(" ") if normalizer else plain
    return (
        all(token.special for token in tokenizer.added.values())
        and splitter is not None
        and all(_stays_within_words(json.loads(s.__getstate__())) for s in (normalizer, splitter) if s)
        and len(normalized) == len(plain)
        and all(normalized)
    )


def _stays_within_words(step: Json) -> bool:
    match step:
        case {"normalizers": [_, *_] as steps} | {"pretokenizers": [_, *_] as steps}:
            return all(map(_stays_within_words, steps))
        case (
            {"type": "BertNormalizer" | "NFC" | "Precompiled" | "BertPreTokenizer" | "WhitespaceSplit"}
            | {"type": "Replace", "pattern": {"Regex": " {2,}" | r" \z"}}
            | {"type": "Strip", "strip_left": False}
            | {"type": "Metaspace", "split": True}
        ):
            return True
    return False


def _offsets(parts: Iterable[str | bytes]) -> np.ndarray:
    """Where each starts when they are joined, and where the last ends."""
    return np.fromiter(chain([0], map(len, parts)), np.int64).cumsum()
