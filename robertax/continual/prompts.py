"""Puts a domain's prompt into rows. A domain's rows leave room for one even where the model has none."""

from collections.abc import Sequence

from data_pipeline.formats import Prompted, Rows, cut_rows
from data_pipeline.split import Selection
from data_pipeline.tokenizers import Vocabulary
from robertax.models.architecture import Architecture


def with_prompt(rows: Rows, domain: str | None, model: Architecture, vocabulary: Vocabulary) -> Rows:
    return Prompted(rows, model.prompt_id(domain, vocabulary), model.prompt_column, vocabulary.pad)


def rows_for(
    text: Sequence[Selection], domain: str | None, model: Architecture, vocabulary: Vocabulary, length: int
) -> Rows:
    if domain is None:
        return cut_rows(text, vocabulary, length, model.is_causal)
    return with_prompt(cut_rows(text, vocabulary, length - 1, model.is_causal), domain, model, vocabulary)
