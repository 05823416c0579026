"""The numbers that define a model."""

from dataclasses import dataclass

from data_pipeline.errors import UserError
from data_pipeline.tokenizers import Vocabulary
from robertax.settings import Settings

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

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"model.heads={self.heads} must divide model.width={self.width}")

    @classmethod
    def from_settings(cls, settings: Settings, vocabulary: Vocabulary) -> "Architecture":
        model = settings.model
        return cls(
            vocab_size=model.vocab_size or vocabulary.size,
            layers=model.layers,
            width=model.width,
            heads=model.heads or max(1, model.width // HEAD_SIZE),
            mlp_width=model.mlp_width or 4 * model.width,
            max_length=model.max_length or settings.data.length,
            pad_id=vocabulary.pad,
            dropout=model.dropout,
            attention_dropout=model.attention_dropout,
        )

    @property
    def first_position(self) -> int:
        """RoBERTa counts positions from just past the padding id."""
        return self.pad_id + 1

    def require_room(self, vocabulary: Vocabulary, length: int) -> None:
        # JAX clamps an index that is out of range, so either fault would train without complaint.
        if vocabulary.size > self.vocab_size:
            raise UserError(
                f"the tokenizer has {vocabulary.size} entries, more than model.vocab_size={self.vocab_size}"
            )
        if length > self.max_length:
            raise UserError(f"data.length={length} is more than model.max_length={self.max_length}")

    def training_flops(self, length: int, masking_rate: float) -> float:
        """FLOPs in the matrix products for one token, forward and backward, of work that is really done."""
        attention = 3 * self.width**2 + 2 * length * self.width
        after_attention = self.width**2 + 2 * self.width * self.mlp_width
        head = self.width**2 + self.width * self.vocab_size
        # The last layer's output is needed only where there is something to predict.
        return 6 * (
            self.layers * attention + (self.layers - 1 + masking_rate) * after_attention + masking_rate * head
        )
