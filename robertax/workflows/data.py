"""Opens what a command is given as DATA: token stores, and text that is prepared on the way."""

import re
from collections.abc import Sequence
from pathlib import Path

from data_pipeline.console import say
from data_pipeline.documents import tfds
from data_pipeline.documents.corpus import NEWEST_RULES, Corpus
from data_pipeline.documents.files import matches
from data_pipeline.errors import UserError
from data_pipeline.folders import read_manifest, request_of
from data_pipeline.prepare import prepare_store
from data_pipeline.storage.paths import DRAFT, PathLike, as_path, in_bucket
from data_pipeline.store import Store
from data_pipeline.tokenizers import Tokenizer
from robertax.parallel.hosts import on_leader, require_agreement
from robertax.parallel.watchdog import phase
from robertax.recipes import as_names
from robertax.settings import DataSettings
from robertax.training.folder import Folder

type Paths = PathLike | Sequence[PathLike]
_HELD_OUT = re.compile(r"(.*[._-])?(dev|val|valid|validation|test)([._-].*)?", re.IGNORECASE)


class Data:
    """Checks at once that everything is there. Tokenizing and downloading, which are slow, wait for `stores`.

    The names are one source or, if they are `weighted` and there are data.weights, a source each.
    """

    def __init__(self, names: Sequence[str], settings: DataSettings, weighted: bool = False):
        weights = settings.weights if weighted else None
        if weights and len(weights) != len(names):
            raise UserError(
                f"data.weights has {len(weights)} numbers for the {len(names)} of --data: give one for each, "
                "and put a glob in quotes to make it one"
            )
        self._parts: list[Path | Corpus] = []
        self.sizes: list[tuple[str, int]] = []  # Each source's name, and how many stores it comes to.
        for source in [[name] for name in names] if weights else [names]:
            found = {name: stores_at(name) for name in source}
            text = [name for name, stores in found.items() if not stores]
            parts: list[Path | Corpus] = [folder for name in source for folder in found[name]]
            parts += (
                [Corpus(text, settings.text_field, settings.documents, settings.text_rules)] if text else []
            )
            self._parts += parts
            self.sizes.append((" ".join(source), len(parts)))
        self.prepared = {part: read_manifest(part) for part in self._parts if not isinstance(part, Corpus)}
        self._texts = [part for part in self._parts if isinstance(part, Corpus)]

    @property
    def text(self) -> Corpus:
        """All that is not in a store."""
        first, files = self._texts[0], [file for text in self._texts for file in text.files]
        return Corpus(files, first.text_field, first.documents, first.rules) if self._texts[1:] else first

    def note_held_out_names(self) -> None:
        """For training text that comes without --valid."""
        files = [file for text in self._texts for file in text.files]
        if named := [file for file in files[1:] and files if _HELD_OUT.fullmatch(file.name)]:
            say(f"Training on {named[0]} too. To score it instead, give it as --valid")

    def stores(self, tokenizer: Tokenizer, run: Folder | None = None) -> list[Store]:
        """For a `run`, one host prepares the text. Otherwise each does, in its own cache."""
        for folder, manifest in self.prepared.items():
            if manifest["request"]["tokenizer"] != tokenizer.fingerprint:
                raise UserError(
                    f"{folder} was prepared with another tokenizer than the model's: "
                    "prepare it again, or give its text"
                )

        def prepared(text: Corpus) -> Store:
            if not (cache := run.shared_cache if run else None):
                return Store(prepare_store(text, tokenizer)[0])
            return Store(as_path(on_leader(lambda: str(prepare_store(text, tokenizer, cache=cache)[0]))))

        with phase("preparing the data"):
            stores = [prepared(part) if isinstance(part, Corpus) else Store(part) for part in self._parts]
            for store in stores:
                store.verify()
            require_agreement("their data: give each the same files", lambda: [s.fingerprint for s in stores])
        return stores

    @property
    def digests(self) -> dict[str, str]:
        """Of each store and file, by name."""
        files = on_leader(
            lambda: {str(f): own[:8].hex() for text in self._texts for f, own in text.digests.items()}
        )
        return {
            str(folder): found["result"]["fingerprint"] for folder, found in self.prepared.items()
        } | files


def corpus_for(out: Path, text: Paths, text_field: str, documents: str | None) -> Corpus:
    """Read by the rules that made `out`, so that a command which has begun still finds its work."""
    request = request_of(out)
    return Corpus(as_names(text), text_field, documents, request.get("rules", 1) if request else NEWEST_RULES)


def stores_at(name: str) -> list[Path]:
    """A store, or the parts of a corpus: the stores of a glob or a folder that holds no text."""
    found = [] if name.startswith(tfds.PREFIX) else matches(name)
    if len(found) == 1 and found[0].is_dir() and not _kind_of(found[0]):
        found = [child for child in sorted(found[0].iterdir()) if not child.name.startswith(".")]
    kinds = {path: _kind_of(path) for path in found}
    if not (stores := [path for path in found if kinds[path] == "store"]):
        return []
    others = [
        file for path in found if not kinds[path] for file in (path, *path.rglob("*")) if file.is_file()
    ]
    if not (size := sum(file.stat().st_size for file in others)):
        return stores
    # A store may well lie beside the text that it was made from. A log beside some stores is no corpus.
    if 10 * size < sum((folder / "tokens.bin").stat().st_size for folder in stores):
        stray = max(others, key=lambda file: file.stat().st_size)
        raise UserError(f"{name} holds both stores and {stray}: name either the stores or the text")
    return []


def _kind_of(path: Path) -> str | None:
    if (
        not (manifest := read_manifest(path))
        and (path / DRAFT / "tokens.bin" if not in_bucket(path) else path / DRAFT).exists()
    ):
        raise UserError(f"{path} is not finished: repeat the command that prepares it")
    return manifest.get("kind")
