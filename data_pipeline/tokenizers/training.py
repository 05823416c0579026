"""Learns each kind of tokenizer. None of them normalizes text, or changes its case."""

import io
import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.tokenizers.loading import from_sentencepiece, from_word_pieces
from data_pipeline.tokenizers.vocabulary import BERT_NAMES, MASK, ROBERTA_NAMES

SMALLEST_VOCABULARY = 256 + len(ROBERTA_NAMES)
LARGEST_VOCABULARY = 2**22

# SentencePiece holds its whole sample in memory, many times over.
SENTENCEPIECE_CHARACTERS = 10**8

# Each call goes through the same sentences again, or through a share of them.
type Sample = Callable[..., Iterator[str]]


def train_byte_bpe(sample: Sample, size: int, folder: Path) -> Json:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(ROBERTA_NAMES),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample(), trainer)
    return json.loads(backend.to_str())


def train_wordpiece(sample: Sample, size: int, folder: Path) -> Json:
    names = [BERT_NAMES.pad, BERT_NAMES.unknown, BERT_NAMES.start, BERT_NAMES.end, str(BERT_NAMES.mask)]
    backend = tokenizers.Tokenizer.from_str(json.dumps(from_word_pieces(names, lowercase=False)))

    def words(text: str) -> int:
        return len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text)))

    # One unknown character costs its whole word, so characters come first, at a word's start and inside one.
    alphabet: list[str] = []
    inner: list[str] = []
    for character in dict.fromkeys([*string.printable, *dict(_count_characters(sample).most_common())]):
        if words(character) and len(names) + len(alphabet) + len(inner) + 2 <= 0.9 * size:
            alphabet.append(character)
            inner += [f"##{character}"] if words(f"a{character}") == 1 else []
    # Left to itself, the trainer numbers the inner pieces in an order that changes from run to run.
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=names + sorted(inner),
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(sample(), trainer)
    ids = backend.get_vocab()
    pieces = sorted(ids, key=ids.__getitem__)
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    return from_word_pieces(pieces, lowercase=False)


def train_sentencepiece(sample: Sample, size: int, folder: Path) -> Json:
    """A unigram model. Characters that are too rare for a piece are spelled in bytes."""
    import sentencepiece

    counts, model = _count_characters(sample), io.BytesIO()
    covered = (
        sum(count for _, count in counts.most_common((size - SMALLEST_VOCABULARY) // 2)) / counts.total()
    )
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text.strip() for text in sample(SENTENCEPIECE_CHARACTERS / counts.total())),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=min(max(covered, 0.98), 0.9995),  # The library allows no less.
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            max_sentence_length=2**20,  # By default it drops sentences of over 4,192 bytes.
            bos_id=0,
            pad_id=1,
            eos_id=2,
            unk_id=3,
            control_symbols=[MASK],
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"required_chars. \d+ vs (\d+)", str(error))
        reason = f"its characters alone need {int(needed[1]):,}" if needed else str(error).rpartition("] ")[2]
        raise UserError(f"SentencePiece cannot learn {size:,} entries from this text: {reason}") from None
    (folder / "sentencepiece.model").write_bytes(model.getvalue())
    return from_sentencepiece(model.getvalue())


def _count_characters(sample: Sample) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sentence in sample():
        counts.update(sentence)
    return counts


TRAINERS = {"byte-bpe": train_byte_bpe, "wordpiece": train_wordpiece, "sentencepiece": train_sentencepiece}
