"""The two passes over a corpus: one to learn a tokenizer, one to write a token store."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from data_pipeline.console import say
from data_pipeline.documents import Corpus
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, build_once
from data_pipeline.sentences import split_sentences
from data_pipeline.store import StoreWriter
from data_pipeline.tokenizers import LARGEST_VOCABULARY, SMALLEST_VOCABULARY, Tokenizer

# The trainer counts every distinct word in memory, so a larger corpus is sampled, evenly throughout.
TOKENIZER_SAMPLE_BYTES = 10**9
BATCH_CHARACTERS = 10**6


def learn_tokenizer(corpus: Corpus, size: int, out: Path | None = None) -> tuple[Path, Json]:
    """Train a byte-level BPE into `out`, or into the cache."""
    if not SMALLEST_VOCABULARY <= size <= LARGEST_VOCABULARY:
        raise UserError(
            f"a vocabulary size must be from {SMALLEST_VOCABULARY} (bytes and special tokens) "
            f"to {LARGEST_VOCABULARY:,}, not {size:,}"
        )

    def write(folder: Path) -> Json:
        share, draw = min(1.0, TOKENIZER_SAMPLE_BYTES / max(corpus.bytes, 1)), random.Random(0).random
        say(f"Training a tokenizer of {size:,} entries on {share:.0%} of the text")
        sentences = (s for text in corpus.read("tokenizer") for s in split_sentences(text) if draw() < share)
        tokenizer = Tokenizer.train(sentences, size)
        if tokenizer.vocabulary.size < size:
            say(f"The text has enough variety for only {tokenizer.vocabulary.size:,} entries")
        tokenizer.save(folder)
        return {"vocab_size": tokenizer.vocabulary.size, "documents": corpus.documents, "sampled": share}

    return build_once(out, "tokenizer", {**corpus.identity(), "vocab_size": size}, write)


def prepare_store(corpus: Corpus, tokenizer: Tokenizer, out: Path | None = None) -> tuple[Path, Json]:
    """Tokenize the corpus into a store at `out`, or in the cache."""

    def write(folder: Path) -> Json:
        say(
            f"Tokenizing {len(corpus.files):,} file(s), {corpus.bytes / 1e6:,.1f} MB on disk, "
            f"into {folder.parent}"
        )
        tokenizer.save(folder)
        with StoreWriter(folder, tokenizer.vocabulary) as writer, ThreadPoolExecutor(1) as encoder:
            # One batch is encoded on all cores while the one before is written and the next is read.
            waiting = []
            for sentences, last_sentences in _batches(corpus.read("prepare"), tokenizer.prefix_space):
                waiting.append((encoder.submit(tokenizer.encode_sentences, sentences), last_sentences))
                if len(waiting) == 2:
                    encoded, ends = waiting.pop(0)
                    writer.append(encoded.result(), ends)
            for encoded, ends in waiting:
                writer.append(encoded.result(), ends)
            return {**writer.summary(), "skipped": corpus.skipped}

    return build_once(out, "store", {**corpus.identity(), "tokenizer": tokenizer.fingerprint}, write)


def _batches(documents: Iterable[str], prefix_space: bool) -> Iterator[tuple[list[str], dict[int, int]]]:
    sentences: list[str] = []
    last_sentences: dict[int, int] = {}
    size = 0
    for text in documents:
        for sentence in split_sentences(" " + text.removeprefix(" ") if prefix_space else text):
            if size >= BATCH_CHARACTERS:
                yield sentences, last_sentences
                sentences, last_sentences, size = [], {}, 0
            sentences.append(sentence)
            size += len(sentence)
        last_sentences[len(sentences) - 1] = int.from_bytes(
            hashlib.sha256(text.strip().encode()).digest()[:8]
        )
    yield sentences, last_sentences
