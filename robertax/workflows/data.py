"""Opens what a command is given as DATA: token stores, and text that is prepared on the way."""

from collections.abc import Sequence

from data_pipeline.documents import Corpus
from data_pipeline.errors import UserError
from data_pipeline.folders import PathLike, local_path, read_manifest
from data_pipeline.prepare import prepare_store
from data_pipeline.store import Store
from data_pipeline.tokenizers import Tokenizer

Paths = PathLike | Sequence[PathLike]


class Data:
    """Checks at once that everything is there. Tokenizing, which is slow, waits for `stores`."""

    def __init__(self, names: Sequence[str], text_field: str):
        stores = [name for name in names if read_manifest(local_path(name)).get("kind") == "store"]
        text = [name for name in names if name not in stores]
        self.prepared = [Store(local_path(name)) for name in stores]
        self.text = Corpus(text, text_field) if text else None

    def stores(self, tokenizer: Tokenizer) -> list[Store]:
        for store in self.prepared:
            if store.tokenizer_fingerprint != tokenizer.fingerprint:
                raise UserError(
                    f"{store.folder} was prepared with another tokenizer than the model's: "
                    "prepare it again, or give its text"
                )
        return self.prepared + ([Store(prepare_store(self.text, tokenizer)[0])] if self.text else [])
