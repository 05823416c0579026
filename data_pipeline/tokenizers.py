"""The byte-level BPE of RoBERTa and GPT-2: training, loading, saving. The only user of `tokenizers`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, fingerprint, read_json, write_json

SPECIAL_TOKENS = START, PAD, END, UNKNOWN, MASK = "<s>", "<pad>", "</s>", "<unk>", "<mask>"
END_OF_TEXT = "<|endoftext|>"  # GPT-2's only special token.
_PROMPT_START = "<domain="
SMALLEST_VOCABULARY = 256 + len(SPECIAL_TOKENS)
LARGEST_VOCABULARY = 2**22
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]


@dataclass(frozen=True)
class Vocabulary:
    """What rows and masks need to know of a tokenizer. The default ids are those of a trained one."""

    size: int
    start: int = 0
    pad: int = 1
    end: int = 2
    mask: int | None = 4
    special: tuple[int, ...] = (0, 1, 2, 3, 4)

    @property
    def dtype(self) -> str:
        """Of ids on disk."""
        return "<u2" if self.size <= 2**16 else "<u4"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, prefix_space: bool = False):
        # Set the way transformers sets up a RoBERTa tokenizer, whatever the file said.
        backend.no_truncation()
        backend.no_padding()
        backend.model.dropout = None
        has_mask = _has_all(backend, SPECIAL_TOKENS)
        names = SPECIAL_TOKENS if has_mask else (END_OF_TEXT,)
        # <mask> takes in the space before it, because the word that it stands for has one.
        backend.add_special_tokens([AddedToken(token, lstrip=token == MASK) for token in names])
        ids = backend.get_vocab()
        start, pad, end = (START, PAD, END) if has_mask else (END_OF_TEXT,) * 3
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        backend.post_processor = processors.RobertaProcessing(
            (end, ids[end]), (start, ids[start]), add_prefix_space=prefix_space
        )
        backend.decoder = decoders.ByteLevel()
        self._backend = backend
        self.prefix_space = prefix_space
        special = sorted(id for id, token in backend.get_added_tokens_decoder().items() if token.special)
        self.vocabulary = Vocabulary(
            max(ids.values()) + 1,
            ids[start],
            ids[pad],
            ids[end],
            ids[MASK] if has_mask else None,
            tuple(special),
        )

    @classmethod
    def train(cls, texts: Iterable[str], size: int) -> "Tokenizer":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=list(SPECIAL_TOKENS),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        definition, config, vocab, merges = (folder / name for name in TOKENIZER_FILES)
        if not (definition.is_file() or (vocab.is_file() and merges.is_file())):
            raise UserError(
                f"{folder} holds no tokenizer: expected tokenizer.json, or vocab.json and merges.txt"
            )
        try:
            if definition.is_file():
                parts = json.loads(definition.read_bytes())
                # An export's prompts belong to its model, so stores and fingerprints know nothing of them.
                parts["added_tokens"] = [
                    token for token in parts["added_tokens"] if not token["content"].startswith(_PROMPT_START)
                ]
                backend = tokenizers.Tokenizer.from_str(json.dumps(parts))
            else:
                backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
                backend.pre_tokenizer = pre_tokenizers.ByteLevel()
        except Exception as error:  # The library raises nothing more specific.
            raise UserError(f"{folder}: the tokenizer is damaged ({error})") from None
        if not (
            isinstance(backend.model, models.BPE)
            and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
            and backend.normalizer is None
            and (_has_all(backend, SPECIAL_TOKENS) or _has_all(backend, [END_OF_TEXT]))
        ):
            raise UserError(
                f"{folder}: only RoBERTa's kind of tokenizer and GPT-2's are supported: a byte-level BPE "
                f"without a normalizer that has {' '.join(SPECIAL_TOKENS)}, or {END_OF_TEXT}"
            )
        return cls(backend, config.is_file() and bool(read_json(config).get("add_prefix_space")))

    def save(
        self,
        folder: Path,
        max_length: int | None = None,
        *,
        framed: bool = True,
        prompts: Sequence[str] = (),
        domain: str | None = None,
    ) -> None:
        """For transformers. `prompts` become tokens, and the saved tokenizer inserts that of `domain`."""
        backend, vocabulary = tokenizers.Tokenizer.from_str(self._backend.to_str()), self.vocabulary
        framed = framed and vocabulary.mask is not None
        tokens = {name: f"{_PROMPT_START}{name}>" for name in prompts}
        prompt = [token for name, token in tokens.items() if name == domain]
        backend.add_special_tokens(list(tokens.values()))
        kind = "RobertaTokenizer" if framed else "GPT2Tokenizer"
        # Those two classes replace the file's template with their own.
        config: Json = {"tokenizer_class": "PreTrainedTokenizerFast" if prompt else kind}
        config |= {"add_prefix_space": self.prefix_space}
        if tokens or not framed:
            backend.post_processor = _template(backend, framed, prompt, self.prefix_space)
            roles: Json = {"bos": vocabulary.start, "pad": vocabulary.pad, "eos": vocabulary.end}
            roles["unk"] = vocabulary.end if vocabulary.mask is None else backend.token_to_id(UNKNOWN)
            if framed:
                roles |= {"cls": vocabulary.start, "sep": vocabulary.end, "mask": vocabulary.mask}
            config |= {f"{role}_token": backend.id_to_token(id) for role, id in roles.items()}
            config["additional_special_tokens"] = list(tokens.values())  # Or collators would mask them.
            # Without token types, which GPT-2 would embed as words.
            config["model_input_names"] = ["input_ids", "attention_mask"]
        (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
        limit = {"model_max_length": max_length} if max_length else {}
        write_json(folder / "tokenizer_config.json", {**config, **limit})

    @cached_property
    def fingerprint(self) -> str:
        merges = json.loads(self._backend.to_str())["model"]["merges"]
        return fingerprint([self._backend.get_vocab(), merges, self.prefix_space])

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """A row in which a typed <mask> is the mask token."""
        return self._backend.encode(text, add_special_tokens=framed).ids

    def encode_sentences(self, sentences: list[str]) -> list[list[int]]:
        """Bare ids, on all cores. A literal <mask> or </s> stays text."""
        encodings = self._corpus_backend.encode_batch_fast(sentences, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    @cached_property
    def _corpus_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        # A prefix space belongs before a document, not before each sentence.
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return backend


def _has_all(backend: tokenizers.Tokenizer, tokens: Iterable[str]) -> bool:
    return all(backend.token_to_id(token) is not None for token in tokens)


def _template(
    backend: tokenizers.Tokenizer, framed: bool, prompt: list[str], prefix_space: bool
) -> processors.PostProcessor:
    start, end = ([START], [END]) if framed else ([], [])
    single = [*start, *prompt, "$A", *end]
    template = processors.TemplateProcessing(
        single=single,
        pair=[*single, *end, "$B", *end],
        special_tokens=[(token, backend.token_to_id(token)) for token in start + prompt + end],
    )
    return processors.Sequence([processors.ByteLevel(prefix_space, trim_offsets=framed), template])
