"""On-device masking, and the losses. An objective of the user's own is made from these names."""

from robertax.objectives.language_model import LanguageModelling
from robertax.objectives.masking import Masked
from robertax.objectives.objective import Sums, cross_entropy, sum_where

__all__ = ["LanguageModelling", "Masked", "Sums", "cross_entropy", "sum_where"]
