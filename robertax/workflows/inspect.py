"""robertax inspect"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import MANIFEST, Json, read_json, read_manifest
from data_pipeline.order import HostBatch, training_batch
from data_pipeline.rows import Rows
from data_pipeline.split import Selection, split
from data_pipeline.storage.paths import PathLike, as_path, in_bucket
from data_pipeline.store import Store
from data_pipeline.tokenizers import Tokenizer
from data_pipeline.tokenizers.pieces import piece_of
from robertax import pacing
from robertax.continual.folder import LifelongFolder
from robertax.continual.prompts import rows_for
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.objectives.language_model import LanguageModelling
from robertax.recipes import Overrides, flatten, name_idle, override
from robertax.settings import Settings
from robertax.studies.analysis import study
from robertax.studies.folder import SweepFolder
from robertax.tasks.folders import SuiteFolder, TaskFolder
from robertax.training.folder import Folder
from robertax.training.run_folder import RunFolder
from robertax.workflows.data import Data, stores_at
from robertax.workflows.feeding import feeding
from robertax.workflows.history import history

# A store's rows are cut from a sample of its documents, so that there is no index to wait for.
_SAMPLED_TOKENS = 2**22
_MEASURED_ROWS, _MEASURED_SENTENCES = 1024, 10**6
_MASKED_OPEN, _MASKED_CLOSE, _ARROW = "⟦", "⟧", "→"


def inspect(folder: PathLike, *, rows: int = 2, overrides: Overrides | None = None) -> Json:
    """What a token store holds, or a run's progress and text, and some `rows` as the model sees them.

    `overrides`, such as {"data.format": "segment-pair"}, show what other settings would give.
    """
    if not 0 <= rows <= _MEASURED_ROWS:
        raise UserError(f"--rows must be from 0 to {_MEASURED_ROWS:,}, not {rows}")
    path = as_path(folder)
    kind = read_manifest(path).get("kind")
    if kind in ("finetune", "suite") or (kind == "run" and RunFolder(path).architecture.head != "language"):
        return _describe_tuning({"finetune": TaskFolder, "suite": SuiteFolder, "run": RunFolder}[kind](path))
    if kind == "sweep":
        sweep = SweepFolder(path)
        return study(sweep.cells(), sweep.targets) | {"out": str(path)}
    is_run = kind in ("run", "lifelong")
    if not is_run and not (stores := stores_at(str(folder))):
        raise UserError(f"{folder} is neither a store nor a run: `robertax prepare` makes a store of text")
    tokenizer = Tokenizer.load(path if is_run else stores[0])
    facts: Json = {"tokenizer": tokenizer.kind, "vocab_size": tokenizer.vocabulary.size}
    describe = _describe_run if is_run else _describe_store
    more, settings, model, sources = describe(path, tokenizer, overrides or {})
    facts |= more
    if not sum(map(len, sources)):
        return facts
    weights = settings.data.weights if len(sources) > 1 else None
    batch = training_batch(
        sources,
        settings.seed,
        0,
        _MEASURED_ROWS,
        weights=weights or (1.0,),
        copies=settings.masking.static_copies,
    )
    return facts | _describe_rows(batch, rows, tokenizer, model, settings)


type _Described = tuple[Json, Settings, Architecture, list[Rows]]


def _describe_tuning(folder: Folder) -> Json:
    paths = [file.parent for file in folder.path.rglob(MANIFEST) if read_json(file)["kind"] == "run"]
    if not (runs := [run for run in map(RunFolder, paths) if run.starts or run.result]):
        raise UserError(f"{folder.path} has not begun to train")
    runs.sort(key=lambda run: (not run.result, run.starts[-1]["time"] if run.starts else ""))
    return {"finished_runs": sum(bool(run.result) for run in runs)} | history(folder, runs)


def _describe_store(path: Path, tokenizer: Tokenizer, overrides: Overrides) -> _Described:
    vocabulary = tokenizer.vocabulary
    settings = override(override(Settings(), {"model.family": tokenizer.usual_family}), overrides)
    model = Architecture.from_settings(settings, vocabulary)
    model.require_room(vocabulary, settings.data.length)
    stores = Data([str(path)], settings.data).stores(tokenizer)
    stride = -(-sum(len(store.tokens) for store in stores) // _SAMPLED_TOKENS)
    sample = [Selection(store, np.arange(len(store.document_ends)) % stride == 0) for store in stores]
    return _count(stores), settings, model, [rows_for(sample, None, model, vocabulary, settings)]


def _describe_run(path: Path, tokenizer: Tokenizer, overrides: Overrides) -> _Described:
    lifelong = LifelongFolder(path) if read_manifest(path)["kind"] == "lifelong" else None
    run = lifelong.begun()[-1][1] if lifelong and lifelong.has_begun else lifelong or RunFolder(path)
    model, vocabulary = run.architecture, tokenizer.vocabulary
    # A lifelong run's rows are stored, so they cannot be cut anew.
    effective = ("masking.",) if lifelong else ("masking.", "data.", "seed")
    override(Settings(), overrides)
    name_idle(overrides, effective)
    applied = {name: value for name, value in flatten(overrides).items() if name.startswith(effective)}
    settings = pacing.at_step(override(run.settings, applied), 0)
    model.require_room(vocabulary, settings.data.length)
    if settings.train.objective:
        say("Rows are shown with the usual masks, as inspect does not run the code of train.objective")
    facts: Json = {"family": model.family, "layers": model.layers, "width": model.width}
    runs = [each for _, each in lifelong.runs() if each.starts or each.has_begun] if lifelong else []
    facts |= {"parameters": Model(model).size} | history(lifelong or run, runs or [run])
    facts |= {name: value for name, value in (run.result or {}).items() if name in ("loss", "perplexity")}
    if run.shared_cache or any(map(in_bucket, settings.data.train + settings.data.valid)):
        return facts, settings, model, []  # Rows would mean fetching or preparing a pod's whole corpus.
    if lifelong:
        domains = run.inputs.get("domains", [])
        rows = [lifelong.rows(name, "validation", model, vocabulary) for name in domains[-1:]]
        return facts | {"domains": ", ".join(domains)}, settings, model, rows
    try:
        training, validation = (
            Data(settings.data.train, settings.data, True),
            Data(settings.data.valid, settings.data),
        )
    except UserError as error:
        say(f"The run's text cannot be shown from here: {error}")
        return facts, settings, model, []
    if not (stores := training.stores(tokenizer)):
        say("The run names no text of its own, so it has no rows to show")
        return facts, settings, model, []
    if run.inputs.get("--data") not in (None, [store.fingerprint for store in stores]):
        say("Warning: this is no longer the text that the run was started with")
    text = split(stores, validation.stores(tokenizer), deduplicate=settings.data.deduplicate)[0]
    return (
        facts | _count(stores),
        settings,
        model,
        feeding(training, text, model, vocabulary, settings).sources,
    )


def _count(stores: list[Store]) -> Json:
    def total(name: str) -> int:
        return sum(store.summary.get(name, 0) for store in stores)

    hashes = np.sort(np.concatenate([store.document_hashes for store in stores]))
    sentences = []
    for ends in (store.sentence_ends for store in stores):
        some = np.arange(0, len(ends), -(-total("sentences") // _MEASURED_SENTENCES))
        starts = np.where(some, ends[some - 1], 0)
        sentences.append(ends[some] - starts)
    reasons: Counter[str] = sum(
        (Counter(store.summary.get("skipped_because")) for store in stores), Counter()
    )
    has_words = all("words" in store.summary for store in stores)  # The first stores did not count them.
    return {
        **{name: total(name) for name in ("documents", "sentences", "tokens", "skipped")},
        "skipped_because": dict(sorted(reasons.items())),
        "duplicates": int(np.count_nonzero(hashes[1:] == hashes[:-1])),
        "document_length": _spread(np.concatenate([store.document_sizes() for store in stores])),
        "sentence_length": _spread(np.concatenate(sentences)),
        "tokens_per_word": total("tokens") / max(total("words"), 1) if has_words else None,
        "unknown_rate": total("unknown") / total("tokens"),
    }


def _spread(sizes: np.ndarray) -> dict[str, int]:
    values = np.percentile(sizes, [0, 50, 90, 99, 100], method="nearest").tolist()
    return dict(zip(("shortest", "median", "p90", "p99", "longest"), values, strict=True))


def _describe_rows(
    batch: HostBatch, count: int, tokenizer: Tokenizer, model: Architecture, settings: Settings
) -> Json:
    tokens, lengths, vocabulary = batch["tokens"], batch["lengths"], tokenizer.vocabulary
    format = model.format(settings.data)
    facts: Json = {
        "format": format.name,
        "length": tokens.shape[1],
        "padding": 1 - lengths.sum() / tokens.size,
    }
    inputs, is_target = tokens, np.zeros(tokens.shape, bool)
    if not model.is_causal:
        first_step = replace(settings, masking=replace(settings.masking, final_rate=None))
        masked = jax.device_get(
            jax.jit(LanguageModelling.for_training(tokenizer, model, first_step).masked)(batch)
        )
        np.put_along_axis(is_target, masked.positions, masked.used, axis=1)
        inputs, is_text = masked.inputs, (tokens < vocabulary.size) & ~np.isin(tokens, vocabulary.special)
        facts["masked_share"] = is_target.sum() / is_text.sum()
    if format.has_pairs:
        random = np.count_nonzero(tokens == vocabulary.mask)
        facts["random_pair_share"] = random / np.count_nonzero(inputs == vocabulary.start)
    shown = []
    for row in range(count):
        ids, seen, targets = (array[row, : lengths[row]] for array in (tokens, inputs, is_target))
        firsts = np.flatnonzero(seen == vocabulary.start) if format.is_packed else np.zeros(1, int)
        examples = []
        for first, places in zip(firsts, np.split(np.arange(len(ids)), firsts[1:]), strict=True):
            label = {"is_random": bool(ids[first] == vocabulary.mask)} if format.has_pairs else {}
            examples.append(
                {"text": _render(ids[places], seen[places], targets[places], tokenizer, model), **label}
            )
        masks = {"masked_positions": np.flatnonzero(targets).tolist(), "targets": ids[targets].tolist()}
        shown.append({"examples": examples, "inputs": seen.tolist(), **masks})
    return facts | {"rows": shown}


def _render(
    ids: np.ndarray, seen: np.ndarray, is_target: np.ndarray, tokenizer: Tokenizer, model: Architecture
) -> str:
    """Each run of predicted tokens as ⟦what the model is shown→what it must say⟧."""

    def text(some: np.ndarray) -> str:
        size = tokenizer.vocabulary.size
        pieces = (
            piece_of(tokenizer, id) if id < size else f"<domain={model.prompts[id - size]}>".encode()
            for id in some
        )
        return b"".join(pieces).decode(errors="replace")

    changes = np.flatnonzero(np.diff(is_target)) + 1
    runs = np.split(np.arange(len(ids)), changes)
    return "".join(
        f"{_MASKED_OPEN}{text(seen[run])}{_ARROW}{text(ids[run])}{_MASKED_CLOSE}"
        if is_target[run[0]]
        else text(seen[run])
        for run in runs
    ).lstrip(" ")
