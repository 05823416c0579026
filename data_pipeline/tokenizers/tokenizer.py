"""A tokenizer of any kind: its ids, its fingerprint, and its files for transformers."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers, processors

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, fingerprint, on_disk, read_json, write_json
from data_pipeline.storage.files import write_bytes
from data_pipeline.tokenizers.loading import (
    BERT_OPTIONS,
    SPACE_MARK,
    TOKENIZER_FILES,
    best_file,
    has_bert_normalizer,
    read_definition,
)
from data_pipeline.tokenizers.vocabulary import GPT2_NAMES, ROBERTA_NAMES, Vocabulary, names_among

_PROMPT_START = "<domain="
# Shows what a normalizer and a pre-tokenizer do, however a version of the library writes them down.
_PROBE = " A  É e\u0301 한국어 中文 ﬁ①,x\n\t\u200by "


class Tokenizer:
    def __init__(self, definition: Json, prefix_space: bool = False):
        # An export's prompts belong to its model, so stores and fingerprints know nothing of them.
        added = [
            token for token in definition["added_tokens"] if not token["content"].startswith(_PROMPT_START)
        ]
        definition = definition | {"added_tokens": added, "truncation": None, "padding": None}
        self.model: Json = definition["model"] | (
            {"dropout": None} if "merges" in definition["model"] else {}
        )
        self.backend = backend = tokenizers.Tokenizer.from_str(
            json.dumps(definition | {"model": self.model, "post_processor": None})
        )
        self.kind = _kind_of(backend, definition)
        self.prefix_space = prefix_space and self.kind == "byte-bpe"
        self.ids: dict[str, int] = backend.get_vocab()
        names = names_among(self.ids)
        missing = [name for name in names if name not in self.ids]
        if missing and GPT2_NAMES.end not in self.ids:
            raise ValueError(
                f"it has no {missing[0]}, and needs the special tokens of RoBERTa, BERT or GPT-2"
            )
        self.names = names = GPT2_NAMES if missing else names
        # The mask takes in the space before it, because the word that it stands for has one.
        backend.add_special_tokens(
            [AddedToken(name, lstrip=name == names.mask, normalized=False) for name in names if name]
        )
        if self.kind == "byte-bpe":  # Set the way transformers sets it up, whatever the file said.
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=self.prefix_space)
            backend.decoder = decoders.ByteLevel()
        self.added = backend.get_added_tokens_decoder()
        special = sorted(id for id, token in self.added.items() if token.special)
        self.vocabulary = Vocabulary(
            size=max(self.ids.values()) + 1,
            start=self.ids[names.start],
            pad=self.ids[names.pad],
            end=self.ids[names.end],
            mask=self.ids[names.mask] if names.mask else None,
            special=tuple(special),
            unknown=None if self.kind == "byte-bpe" else self.ids[names.unknown],
        )

    @classmethod
    def load(cls, path: Path) -> Tokenizer:
        is_folder = path.is_dir()
        folder = on_disk(path if is_folder else path.parent, [*TOKENIZER_FILES, path.name])
        config_file = folder / "tokenizer_config.json"
        config = read_json(config_file) if config_file.is_file() else {}
        file = best_file(folder) if is_folder else folder / path.name
        try:
            return cls(read_definition(file, config), bool(config.get("add_prefix_space")))
        except UserError:
            raise
        except Exception as error:  # The libraries raise nothing more specific.
            named = path / file.name if is_folder else path
            raise UserError(f"{named}: the tokenizer cannot be used ({error})") from None

    @property
    def usual_family(self) -> str:
        return "bert" if self.kind == "wordpiece" else "roberta" if self.names.mask else "gpt2"

    def definition(self) -> Json:
        """With the model as it was read: the library's own round trip moves a score's last digit."""
        return json.loads(self.backend.to_str()) | {
            "model": {"type": type(self.backend.model).__name__, **self.model}
        }

    def save(
        self,
        folder: Path,
        max_length: int | None = None,
        *,
        family: str | None = None,
        prompts: Sequence[str] = (),
        domain: str | None = None,
    ) -> None:
        """For transformers, framing text as the model's `family` does.

        `prompts` become tokens, and the saved tokenizer inserts that of `domain`.
        """
        family = family or self.usual_family
        definition, names = self.definition(), self.names
        tokens = {f"{_PROMPT_START}{name}>": id for id, name in enumerate(prompts, self.vocabulary.size)}
        prompt = {
            token: id for token, id in tokens.items() if token == f"{_PROMPT_START}{domain}>" and domain
        }
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        definition["added_tokens"] += [{"id": id, "content": token, **flags} for token, id in tokens.items()]
        definition["post_processor"] = json.loads(self._template(family, prompt).__getstate__())
        roles: Json = {"pad": names.pad, "unk": names.unknown}
        roles |= {} if family == "bert" else {"bos": names.start, "eos": names.end}
        roles |= {} if family == "gpt2" else {"cls": names.start, "sep": names.end, "mask": names.mask}
        config: Json = {
            # The other classes replace the file's template with their own.
            "tokenizer_class": (not prompt and self._own_class(definition, family))
            or "PreTrainedTokenizerFast",
            **{f"{role}_token": name for role, name in roles.items()},
            "additional_special_tokens": list(tokens),  # Or collators would mask the prompts.
            # Only BERT has a second segment, and GPT-2 would embed token types as words.
            "model_input_names": ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"],
        }
        config |= {"model_max_length": max_length} if max_length else {}
        if self.kind == "byte-bpe":
            config["add_prefix_space"] = self.prefix_space
        if has_bert_normalizer(definition):
            config |= {key: definition["normalizer"][ours] for key, ours in BERT_OPTIONS.items()}
        write_bytes(folder / "tokenizer.json", json.dumps(definition, ensure_ascii=False).encode())
        write_json(folder / "tokenizer_config.json", config)

    @cached_property
    def merges(self) -> list[list[str]]:
        """Older files write each pair as one string."""
        return [pair.split(" ") if isinstance(pair, str) else pair for pair in self.model.get("merges", ())]

    @cached_property
    def fingerprint(self) -> str:
        if self.kind == "byte-bpe":
            return fingerprint([self.ids, self.merges, self.prefix_space])
        scores = [round(score, 4) for _, score in self.model["vocab"]] if "unk_id" in self.model else []
        return fingerprint([self.ids, self.merges, scores, self.encode(_PROBE)])

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """A row in which a typed mask token is the mask token."""
        ids = self.backend.encode(text, add_special_tokens=False).ids
        return [self.vocabulary.start, *ids, self.vocabulary.end] if framed else ids

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def _own_class(self, definition: Json, family: str) -> str | None:
        """The class of transformers that would build this very tokenizer from its vocabulary."""
        if self.kind == "byte-bpe":
            is_robertas = family == "roberta" and self.names == ROBERTA_NAMES
            return "RobertaTokenizer" if is_robertas else "GPT2Tokenizer" if family == "gpt2" else None
        is_berts = (
            has_bert_normalizer(definition)
            and definition["normalizer"]["clean_text"]
            and definition["pre_tokenizer"] == {"type": "BertPreTokenizer"}
            and self.model.get("max_input_chars_per_word") == 100
            and self.model.get("continuing_subword_prefix") == "##"
        )
        return "BertTokenizer" if is_berts and family == "bert" else None

    def _template(self, family: str, prompt: dict[str, int]) -> processors.PostProcessor:
        start, end = ([], []) if family == "gpt2" else ([self.names.start], [self.names.end])
        single = [*start, *prompt, "$A", *end]
        second = [f"{piece}:1" for piece in ("$B", *end)] if family == "bert" else [*end, "$B:0", *end]
        template = processors.TemplateProcessing(
            single=single,
            pair=single + second,
            special_tokens=[*prompt.items(), *((token, self.ids[token]) for token in start + end)],
        )
        if self.kind != "byte-bpe":
            return template
        offsets = processors.ByteLevel(add_prefix_space=self.prefix_space, trim_offsets=family != "gpt2")
        return processors.Sequence([offsets, template])


def _kind_of(backend: tokenizers.Tokenizer, definition: Json) -> str:
    model = type(backend.model).__name__
    if model == "WordPiece":
        return "wordpiece"
    if (
        model == "BPE"
        and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
        and not backend.normalizer
    ):
        return "byte-bpe"
    if model in ("BPE", "Unigram") and SPACE_MARK in str(
        [definition["normalizer"], definition["pre_tokenizer"]]
    ):
        return "sentencepiece"
    raise ValueError("only a byte-level BPE without a normalizer, WordPiece and SentencePiece are supported")
