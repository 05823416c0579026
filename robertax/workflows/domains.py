"""Opens what `lifelong` is given as NAME=DATA, and fills each domain's folder in the run."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, build_once, on_disk, read_manifest
from data_pipeline.formats import Format, cut_rows
from data_pipeline.rows import Rows
from data_pipeline.split import hashes_of, split
from data_pipeline.storage.files import remove_folder
from data_pipeline.store import Store
from data_pipeline.tokenizers import Tokenizer
from robertax.continual.folder import LifelongFolder
from robertax.continual.memory import write_domain
from robertax.parallel.hosts import on_leader
from robertax.recipes import as_names
from robertax.settings import DataSettings, Settings
from robertax.workflows.data import Data, Paths

# {name: data}, or "name=data" for each.
type Named = Mapping[str, Paths] | Iterable[str]

# A name becomes a folder, a token and a column of a table.
_NAME = re.compile(r"[^\W_][\w-]{0,39}")
_HASHES = _SCORED, _TRAINED = "validation_hashes.npy", "training_hashes.npy"


@dataclass
class Domain:
    name: str
    paths: tuple[str, ...]
    valid_paths: tuple[str, ...]
    text: tuple[Data, Data] | None = None  # For training and for validation. None until it is opened.

    def open(self, settings: DataSettings) -> None:
        self.text = Data(self.paths, settings), Data(self.valid_paths, settings)


def name_domains(
    known: Named | None, domains: Named, valid: Named | None
) -> tuple[list[Domain], list[Domain]]:
    given = [_pairs("--known", known), _pairs("--domain", domains)]
    names, valid_pairs = [name for pairs in given for name, _ in pairs], _pairs("--valid", valid)
    if not given[1]:
        raise UserError("there is nothing to train on: pass --domain NAME=DATA")
    folded = [name.casefold() for name in names]  # Some disks do not tell cases apart.
    if twice := [name for name in names if folded.count(name.casefold()) > 1]:
        raise UserError(f"the domain {twice[-1]} is named twice: give it one folder or glob, or another name")
    if strays := [name for name, _ in valid_pairs if name not in names]:
        raise UserError(f"--valid {strays[0]}=... names no domain: there are {', '.join(names)}")

    def domain(name: str, paths: tuple[str, ...]) -> Domain:
        return Domain(name, paths, tuple(path for key, some in valid_pairs if key == name for path in some))

    return [domain(*pair) for pair in given[0]], [domain(*pair) for pair in given[1]]


def _pairs(option: str, given: Named | None) -> list[tuple[str, tuple[str, ...]]]:
    words = given.items() if isinstance(given, Mapping) else (w.partition("=")[::2] for w in as_names(given))
    pairs = [(str(name), as_names(paths or None)) for name, paths in words]
    for name, paths in pairs:
        if not paths:
            raise UserError(f"{option} {name} must be NAME=DATA, such as {option} news=corpora/news")
        if not _NAME.fullmatch(name):
            raise UserError(f"{option} {name}=...: a name is at most 40 letters, digits, - and _")
    return pairs


def prepare_domain(
    domain: Domain,
    earlier: list[str],
    run: LifelongFolder,
    tokenizer: Tokenizer,
    settings: Settings,
    format: Format,
) -> Rows:
    """Its training rows, with room for a prompt, and without what an `earlier` domain scores."""
    assert domain.text is not None
    say(f"Domain {domain.name}")
    if not domain.valid_paths:
        domain.text[0].note_held_out_names()
    folder, vocabulary = run.rows_of(domain.name), tokenizer.vocabulary
    stores, valid_stores = (text.stores(tokenizer, run) for text in domain.text)
    copies = [on_disk(run.rows_of(name), _HASHES) for name in earlier]
    before = ([np.load(copy / file, mmap_mode="r") for copy in copies] for file in _HASHES)
    try:
        training, validation = split(stores, valid_stores, *before, deduplicate=settings.data.deduplicate)
    except UserError as error:
        raise UserError(f"domain {domain.name}: {error}") from None
    rows, validation_rows = (cut_rows(part, vocabulary, format) for part in (training, validation))
    memory = 0 if settings.lifelong.method == "naive" else settings.lifelong.memory_tokens
    request = {
        "text": _fingerprints([stores, valid_stores]),
        "documents": [int(chosen.sum()) for _, chosen in training + validation],
        "rows": [format.length, format.name == "blocks", memory, settings.seed],
    }

    def write(draft: Path) -> Json:
        np.save(draft / _SCORED, hashes_of(validation))
        np.save(draft / _TRAINED, hashes_of(training))
        summary = write_domain(draft, rows, validation_rows, vocabulary, memory, settings.seed)
        return summary | {"paths": [domain.paths, domain.valid_paths]}

    def keep() -> None:
        if read_manifest(folder).get("request", request) != request:
            if domain.name in run.begun_domains:
                raise _different_text(domain, run)
            remove_folder(folder)
        build_once(folder, "domain", request, write)

    on_leader(keep)
    return rows


def check_finished(domain: Domain, run: LifelongFolder, tokenizer: Tokenizer, settings: DataSettings) -> None:
    """Its text may be gone. But other text under its name must not be silently ignored."""
    manifest = read_manifest(run.rows_of(domain.name))
    if not manifest:
        raise UserError(f"{run.rows_of(domain.name)} is missing: restore it from a copy of the run")
    if manifest["result"]["paths"] == [list(domain.paths), list(domain.valid_paths)]:
        return
    try:
        domain.open(settings)
    except UserError:
        return
    if (
        _fingerprints(text.stores(tokenizer, run) for text in domain.text or ())
        != manifest["request"]["text"]
    ):
        raise _different_text(domain, run)


def _fingerprints(parts: Iterable[list[Store]]) -> list[list[str]]:
    return [[store.fingerprint for store in stores] for stores in parts]


def _different_text(domain: Domain, run: LifelongFolder) -> UserError:
    return UserError(
        f"{run.path} was started with different text for {domain.name}: "
        "repeat its command, and add new text as a --domain with a new name"
    )
