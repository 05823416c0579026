"""robertax prepare"""

from data_pipeline.documents import Corpus
from data_pipeline.folders import Json, PathLike, local_path
from data_pipeline.prepare import prepare_store
from robertax.hub.locate import open_tokenizer
from robertax.recipes import as_names
from robertax.workflows.data import Paths


def prepare(text: Paths, *, tokenizer: PathLike, out: PathLike, text_field: str = "text") -> Json:
    """Tokenize files, folders or globs into the token store `out`."""
    folder, result = prepare_store(
        Corpus(as_names(text), text_field), open_tokenizer(tokenizer), local_path(out)
    )
    return {
        **{name: result[name] for name in ("documents", "sentences", "tokens", "skipped")},
        "out": str(folder),
    }
