"""The numbers that define a model."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.formats import PAIR_FORMATS, Format
from data_pipeline.sequences import Frame
from data_pipeline.tokenizers import Vocabulary
from robertax.settings import DataSettings, Settings

HEAD_SIZE = 64


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    layers: int
    width: int
    heads: int
    mlp_width: int
    max_length: int
    pad_id: int = 1
    segments: int = 1
    norm_epsilon: float = 1e-5
    dropout: float = 0.0
    attention_dropout: float = 0.0
    family: str = "roberta"
    next_sentence: bool = False  # Whether it has BERT's pooler, and the head that judges a pair.
    # The domains whose prompts are the rows of the token table that follow the tokenizer's.
    prompts: tuple[str, ...] = ()
    # How much each channel counts in LayerNorm's statistics, until training has ramped that away.
    norm_weights: tuple[float, ...] = ()
    # Growth copies every other layer before one of these.
    copied_layers: tuple[int, ...] = ()
    head: Literal["language", "classification", "choice", "span", "none"] = "language"
    labels: tuple[str, ...] = ()  # Of a classification's outputs. A single one is a number to predict.

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"model.heads={self.heads} must divide model.width={self.width}")

    @classmethod
    def from_settings(cls, settings: Settings, vocabulary: Vocabulary) -> Architecture:
        model = settings.model
        return cls(
            vocab_size=model.vocab_size or vocabulary.size,
            layers=model.layers,
            width=model.width,
            heads=model.heads or max(1, model.width // HEAD_SIZE),
            mlp_width=model.mlp_width or 4 * model.width,
            max_length=model.max_length or settings.data.length,
            pad_id=vocabulary.pad,
            segments=2 if model.family == "bert" else 1,
            norm_epsilon=1e-12 if model.family == "bert" else 1e-5,
            dropout=model.dropout,
            attention_dropout=model.attention_dropout,
            family=model.family,
            next_sentence=settings.data.format in PAIR_FORMATS,
        )

    @property
    def numbers(self) -> Json:
        return {name: value for name, value in asdict(self).items() if type(value) in (int, float)}

    @property
    def is_causal(self) -> bool:
        return self.family == "gpt2"

    @property
    def has_pre_norm(self) -> bool:
        return self.family == "gpt2"

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def first_position(self) -> int:
        """RoBERTa counts positions from just past the padding id."""
        return self.pad_id + 1 if self.family == "roberta" else 0

    @property
    def prompt_column(self) -> int:
        """As in ELLE, a prompt follows <s>, or is a causal model's first token."""
        return 0 if self.is_causal else 1

    @property
    def separators(self) -> int:
        """Without segments, it takes two to mark a pair, as in RoBERTa's fine-tuning."""
        return 1 if self.family == "bert" else 2

    def format(self, data: DataSettings) -> Format:
        if self.is_causal and data.format != "full-sentences":
            raise UserError(f"data.format={data.format} is for masked models: gpt2 trains on even blocks")
        short = data.short_pairs if data.format == "segment-pair" else 0.0
        return Format("blocks" if self.is_causal else data.format, data.length, self.separators, short)

    def frame(self, vocabulary: Vocabulary, domain: str | None) -> Frame:
        """Of a task's texts. It is that of the exported tokenizer."""
        prompt = () if (id := self.prompt_id(domain, vocabulary)) is None else (id,)
        start, end = ((), ()) if self.is_causal else ((vocabulary.start,), (vocabulary.end,))
        return Frame((*start, *prompt), end * self.separators, end, vocabulary.pad)

    def after_ramp(self, left: float = 0.0) -> Architecture:
        """The model when only the share `left` of its ramp is still to go."""
        weights = tuple(1 + left * (weight - 1) for weight in self.norm_weights)
        return replace(self, norm_weights=weights if left else ())

    def with_prompt(self, domain: str, vocabulary: Vocabulary) -> Architecture:
        prompts = (*self.prompts, domain)
        return replace(self, prompts=prompts, vocab_size=max(self.vocab_size, vocabulary.size + len(prompts)))

    def prompt_id(self, domain: str | None, vocabulary: Vocabulary) -> int | None:
        return vocabulary.size + self.prompts.index(domain) if domain in self.prompts else None

    def require_room(self, vocabulary: Vocabulary, length: int) -> None:
        # JAX clamps an index that is out of range, so either fault would train without complaint.
        if vocabulary.size + len(self.prompts) > self.vocab_size:
            raise UserError(
                f"the tokenizer has {vocabulary.size} entries, more than model.vocab_size={self.vocab_size}"
            )
        if vocabulary.mask is None and not self.is_causal:
            raise UserError("the tokenizer has no <mask>: give another, or set model.family=gpt2")
        if length > self.max_length:
            raise UserError(f"data.length={length} is more than model.max_length={self.max_length}")

    def training_flops(self, length: int, masking_rate: float) -> float:
        """FLOPs in the matrix products for one token, forward and backward, of work that is really done."""
        attention = 3 * self.width**2 + 2 * length * self.width
        after_attention = self.width**2 + 2 * self.width * self.mlp_width
        if self.is_causal:
            return 6 * (self.layers * (attention + after_attention) + self.width * self.vocab_size)
        head = self.width**2 + self.width * self.vocab_size
        # The last layer's output is needed only where there is something to predict.
        return 6 * (
            self.layers * attention + (self.layers - 1 + masking_rate) * after_attention + masking_rate * head
        )
