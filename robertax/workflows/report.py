"""robertax report"""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.storage.paths import PathLike, as_path, in_bucket
from robertax.recipes import DECLARED, as_names
from robertax.studies import charts
from robertax.studies.outcomes import Outcome
from robertax.studies.page import Chart, Remark, Section, Table, drawing, files_folder, write_page
from robertax.workflows.subjects import Parts, Subject, subject_of

_MOST_FOLDERS = 1000
_PANELS = {
    "tokens_per_second": "Tokens a second",
    "learning_rate": "Learning rate",
    "noise_scale": "Noise scale in rows (an estimate)",
}
# Sections of the settings that mean something to only one command.
_OWNERS = {"task": "finetune", "lifelong": "lifelong", "growth": "lifelong"}


def report(runs: PathLike | Sequence[PathLike], *, out: PathLike) -> Json:
    """Write the page `out` about any mix of runs, sweeps, lifelong and fine-tuning folders, finished or not.

    Its figures as PNG and its numbers as CSV go in a folder beside it. No run is changed.
    """
    page, paths = as_path(out), list(map(as_path, as_names(runs)))
    if not 1 <= len(paths) <= _MOST_FOLDERS:
        raise UserError(f"a report is of 1 to {_MOST_FOLDERS:,} folders, not {len(paths):,}")
    files_folder(page)  # Before the work, as it may refuse.
    with drawing():
        subjects = {label: subject_of(path, label) for label, path in _labelled(paths).items()}
        sections = [
            Section(
                "Runs", [Table("runs", "Each run, or the best of a sweep or a task", _overview(subjects))]
            ),
            *(Section(f"{x.command.capitalize()}: {label}", x.parts) for label, x in subjects.items()),
            Section("Training", _training(subjects)),
            Section("Settings", _differences(subjects)),
        ]
        return write_page(page, [section for section in sections if section.parts])


def _labelled(paths: Sequence[Path]) -> dict[str, Path]:
    """By as little of each path as tells them apart."""
    whole = {(path if in_bucket(path) or not path.exists() else path.resolve()).parts: path for path in paths}
    depth = next(n for n in range(1, 1 + max(map(len, whole))) if len({x[-n:] for x in whole}) == len(whole))
    return {"/".join(parts[-depth:]): path for parts, path in whole.items()}


def _overview(subjects: Mapping[str, Subject]) -> list[Json]:
    def row(run: Outcome) -> Json:
        model, last = run.settings.model, run.records[-1] if run.records else {}
        speeds = [speed for record in run.records if (speed := record.get("tokens_per_second"))]
        return {
            "status": run.status,
            "model": f"{model.layers}×{model.width}",
            "batch_size": run.settings.train.batch_size,
            "learning_rate": run.learning_rate,
            "steps": last.get("step"),
            "tokens": last.get("tokens"),
            "seconds": last.get("seconds"),
            "tokens_per_second": statistics.median(speeds) if speeds else None,
            "loss": None if run.settings.task.name else run.loss,
        }

    return [
        {"run": label, "command": subject.command} | row(run)
        for subject in subjects.values()
        for label, run in subject.runs.items()
    ]


def _training(subjects: Mapping[str, Subject]) -> Parts:
    runs = {label: run for each in subjects.values() for label, run in each.runs.items() if run.records}
    # A task's loss is on another scale, and has its own section. Last, so that a run keeps its colour.
    language = {label: run.records for label, run in runs.items() if not run.settings.task.name}
    traces = language | {label: run.records for label, run in runs.items()}
    parts: Parts = []
    if language:
        parts += [
            Chart("loss", "Validation loss, with the training loss faint", charts.loss_curves(language))
        ]
    if traces:
        rows = [{"run": label} | record for label, records in traces.items() for record in records]
        figure = charts.metric_curves(traces, _PANELS)
        parts += [Chart("throughput", "Throughput and the optimizer", figure), Table("metrics", None, rows)]
    return parts


def _differences(subjects: Mapping[str, Subject]) -> Parts:
    rows = []
    for name in DECLARED:
        owner = _OWNERS.get(name.partition(".")[0])
        values = {
            label: _as_typed(subject.settings[name])
            for label, subject in subjects.items()
            if subject.settings and owner in (None, subject.command)
        }
        if len(set(values.values())) > 1:
            rows.append({"setting": name} | {f"{label}/": value for label, value in values.items()})
    if rows or len(subjects) == 1:
        return [Table("settings", "The settings that differ", rows)] if rows else []
    return [Remark("plain", "No setting differs.")]


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else "none" if value is None else str(value)
