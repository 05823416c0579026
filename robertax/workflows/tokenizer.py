"""robertax tokenizer"""

from data_pipeline.documents import Corpus
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, PathLike, local_path
from data_pipeline.prepare import learn_tokenizer
from robertax.recipes import as_names
from robertax.workflows.data import Paths


def tokenizer(
    text: Paths, *, vocab_size: int, out: PathLike, kind: str = "byte-bpe", text_field: str = "text"
) -> Json:
    """Train a tokenizer on files, folders or globs, and write it to the folder `out`."""
    if kind != "byte-bpe":
        raise UserError(f"--kind {kind} is not supported: use byte-bpe")
    folder, result = learn_tokenizer(Corpus(as_names(text), text_field), vocab_size, local_path(out))
    return {**result, "out": str(folder)}
