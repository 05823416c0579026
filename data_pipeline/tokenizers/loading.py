"""Reads each kind of tokenizer file into one definition: the content of a tokenizer.json."""

import json
import unicodedata
from importlib import import_module
from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from data_pipeline.console import say
from data_pipeline.documents.fields import read_lines
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, read_json
from data_pipeline.tokenizers.vocabulary import BERT_NAMES, names_among

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "*.model",
]
SPACE_MARK = "▁"
# Special tokens and spare ones come from no merge. Far more than these point to a fault.
_MOST_UNMERGED = 32
# Options of transformers' BertTokenizer, and of the normalizer that it builds from them.
BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def best_file(folder: Path) -> Path:
    named = [folder / name for name in ("tokenizer.json", "vocab.json", "vocab.txt")]
    found = [file for file in named if file.is_file()][:1] or sorted(folder.glob("[!.]*.model"))
    if len(found) > 1:
        raise UserError(f"{folder} holds {len(found)} .model files: name one, such as {found[0]}")
    if not found:
        raise UserError(
            f"{folder} holds no tokenizer: expected tokenizer.json, vocab.json with merges.txt, "
            "vocab.txt or a SentencePiece .model"
        )
    return found[0]


def read_definition(path: Path, config: Json) -> Json:
    """`config` is the tokenizer_config.json beside the file."""
    if path.name == "vocab.json":
        return _from_merges(read_json(path), path.with_name("merges.txt"))
    if path.suffix == ".json":
        definition = read_json(path)
    elif path.suffix == ".txt":
        definition = from_word_pieces(path.read_text("utf-8-sig").removesuffix("\n").split("\n"))
    elif path.suffix == ".model":
        return from_sentencepiece(path.read_bytes())
    else:
        raise UserError(f"{path} is no tokenizer: give a folder, a tokenizer.json, a vocab.txt or a .model")
    if has_bert_normalizer(definition):
        definition["normalizer"] |= {ours: config[key] for key, ours in BERT_OPTIONS.items() if key in config}
    return definition


def has_bert_normalizer(definition: Json) -> bool:
    return (definition["normalizer"] or {}).get("type") == "BertNormalizer"


def _from_merges(ids: dict[str, int], path: Path) -> Json:
    merges = []
    for place, line in read_lines(path):
        if not line.startswith("#version"):
            left, _, right = line.rstrip(" ").partition(" ")
            if not ids.keys() >= {left, right, left + right}:
                raise UserError(f"{place}: {line[:40]!r} is not two tokens of vocab.json that make a third")
            merges.append((left, right))
    if (unmerged := sum(len(token) > 1 for token in ids) - len(merges)) > _MOST_UNMERGED:
        say(f"Warning: {path} makes no use of {unmerged:,} tokens of vocab.json. Is it cut off?")
    backend = tokenizers.Tokenizer(models.BPE(ids, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    return json.loads(backend.to_str())


def from_word_pieces(pieces: list[str], lowercase: bool | None = None) -> Json:
    """A vocab.txt does not say whether it is cased, but its pieces do."""
    words = "".join(piece for piece in pieces if not piece.startswith(("[", "<")))
    lowercase = words == words.lower() if lowercase is None else lowercase
    ids = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=BERT_NAMES.unknown))
    # To strip accents also takes Hangul apart, and a vocabulary of whole syllables then matches nothing.
    is_composed = unicodedata.normalize("NFD", words) != words
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=False if is_composed and lowercase else None
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return json.loads(backend.to_str())


def from_sentencepiece(serialized: bytes) -> Json:
    proto = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(serialized)
    spec, rules, types = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if not proto.pieces or spec.model_type not in (spec.UNIGRAM, spec.BPE) or spec.treat_whitespace_as_suffix:
        raise ValueError("only unigram and BPE models, with the space before a word, are supported")
    scores = {piece.piece: piece.score for piece in proto.pieces}
    names = names_among(scores)
    # RoBERTa's positions start after the padding id, so one that is missing goes first, as in XLM-R.
    first = [] if names.pad in scores else names[:4]
    ids = {str(piece): id for id, piece in enumerate(dict.fromkeys([*first, *scores, *names]))}
    if spec.model_type == spec.UNIGRAM:
        scored = [(piece, scores.get(piece, 0.0)) for piece in ids]
        backend = tokenizers.Tokenizer(models.Unigram(scored, ids[spec.unk_piece], spec.byte_fallback))
    else:
        normal = {piece.piece for piece in proto.pieces if piece.type == types.NORMAL}
        ranked = sorted(normal, key=lambda piece: (-scores[piece], ids[piece]))
        halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
        merges = [pair for pair in halves if normal.issuperset(pair)]
        backend = tokenizers.Tokenizer(
            models.BPE(ids, merges, unk_token=spec.unk_piece, fuse_unk=True, byte_fallback=spec.byte_fallback)
        )
        # No merge leads to these. A unigram model finds them by their high score.
        backend.add_tokens(
            [p.piece for p in proto.pieces if p.type == types.USER_DEFINED and p.piece not in names]
        )
    steps: list = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    # The library's Precompiled does not compose Hangul or a second accent, as sentencepiece does.
    steps = [normalizers.NFC(), *steps] if "nfkc" in rules.name else steps
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r" \z"), "")]
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    # Only the text's start gets a space: what follows a <mask> must be split as it was in training.
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        SPACE_MARK,
        "first" if rules.add_dummy_prefix else "never",
        split=not any(SPACE_MARK in piece[1:] for piece in ids),
    )
    back = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*back, decoders.Strip(" ", left=int(rules.add_dummy_prefix))])
    backend.add_special_tokens([piece.piece for piece in proto.pieces if piece.type == types.CONTROL])
    return json.loads(backend.to_str())
