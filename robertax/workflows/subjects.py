"""What the report shows of each kind of folder."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, read_manifest
from data_pipeline.storage.files import folders_in
from robertax.continual import forgetting, plot
from robertax.continual.folder import LifelongFolder
from robertax.recipes import flatten
from robertax.studies import charts
from robertax.studies.analysis import study
from robertax.studies.folder import SweepFolder
from robertax.studies.outcomes import FINISHED, Outcome, outcome_of
from robertax.studies.page import Chart, Remark, Table
from robertax.studies.tables import conclusion, describe, run_rows, target_rows
from robertax.tasks.catalog import find_tasks
from robertax.tasks.folders import SuiteFolder, TaskFolder
from robertax.training.metrics import DOMAIN_METRIC, VALIDATION
from robertax.training.run_folder import RunFolder

type Parts = list[Chart | Table | Remark]


class Subject(NamedTuple):
    command: str
    runs: dict[str, Outcome]  # Those that stand for it among the others, by label.
    settings: Json
    parts: Parts  # Of a section of its own.


def subject_of(path: Path, label: str) -> Subject:
    kind = read_manifest(path).get("kind", "")
    readers = {"run": _run, "sweep": _sweep, "lifelong": _lifelong, "finetune": _task, "suite": _suite}
    if kind not in readers:
        fault = (
            "is not a folder of pretrain, sweep, lifelong or finetune" if path.exists() else "does not exist"
        )
        raise UserError(f"{path} {fault}")
    return readers[kind](path, label)


def _run(path: Path, label: str) -> Subject:
    run = RunFolder(path)
    outcome, command = outcome_of(run), "grow" if run.is_grown else "pretrain"
    if run.architecture.head == "language":
        return Subject(command, {label: outcome}, _settings(outcome), [])
    return Subject("finetune", {label: outcome}, _settings(outcome), _tuning({label: outcome}, "runs"))


def _sweep(path: Path, label: str) -> Subject:
    folder = SweepFolder(path)
    cells = folder.cells()
    found = study(cells, folder.targets)
    parts: Parts = [Remark("warning", text[0].upper() + text[1:] + ".") for text in found["warnings"]]
    for number, analysis in enumerate(found["analyses"], 1):
        where = f", with {describe(analysis['settings'])}" if analysis["settings"] else ""
        suffix = f"-{number}" * bool(where)
        if analysis["best"][1:] and analysis["targets"]:
            every = [
                {"target_loss": x["target_loss"], **row} for x in analysis["targets"] for row in x["batches"]
            ]
            parts.insert(0, Remark("finding", conclusion(analysis["headline"], analysis["settings"])))
            if any(row["steps"] for row in every):
                caption = f"What each batch size takes, and the fit{where}"
                parts.append(Chart(f"fit{suffix}", caption, charts.fit_curves(analysis)))
            parts += [
                Table(
                    f"fit{suffix}", f"Steps to each loss, at each batch size{where}", target_rows(analysis)
                ),
                Table(f"arrivals{suffix}", None, every),
            ]
        if analysis["grid"][1:]:
            parts += [
                Chart(
                    f"heat-map{suffix}",
                    f"Final validation loss, with each batch's best in a box{where}",
                    charts.heat_map(analysis),
                ),
                Table(f"heat-map{suffix}", None, analysis["grid"]),
                Table(f"best{suffix}", f"The best learning rate for each batch{where}", analysis["best"]),
            ]
    parts.append(Table("runs", f"All {len(cells)} runs", run_rows(found["runs"])))

    # The best run for each value of the settings that are not merely tuned, or else every run.
    values = {key: list(dict.fromkeys(str(cell.point[key]) for cell in cells)) for key in cells[0].point}
    varied = [key for key in values if values[key][1:]]
    keys = [key for key in varied if key not in ("optimizer.learning_rate", "seed")] or varied
    best: dict[str, Outcome] = {}
    for _, point, run in cells:
        name = " ".join([label, *(f"{key.rpartition('.')[2]}={point[key]}" for key in keys)])
        if run and (name not in best or (run.loss or 1e9) < (best[name].loss or 1e9)):
            best[name] = run
    settings = _settings(next(iter(best.values()))) if best else {}
    settings |= {key: ", ".join(own) for key, own in values.items() if best}
    return Subject("sweep", best, settings, parts)


def _lifelong(path: Path, label: str) -> Subject:
    folder, records, offsets = LifelongFolder(path), [], {"step": 0, "tokens": 0, "seconds": 0}
    stages = [outcome_of(run) for _, run in folder.runs() if run.starts or run.has_begun]
    for stage in stages:
        records += [x | {key: x[key] + offset for key, offset in offsets.items()} for x in stage.records]
        offsets = {key: records[-1][key] if records else 0 for key in offsets}
    last = stages[-1] if stages else outcome_of(folder)
    status = FINISHED if folder.result else "stopped" if last.status == FINISHED else last.status
    result = {"loss": last.result.get("loss")}
    parts: Parts = [Remark("plain", "No stage has finished yet.")]
    if points := forgetting.history(folder):
        ends = forgetting.rows_of(forgetting.stage_ends(points))
        ends = [{key: x for key, x in row.items() if key not in ("recovery", "flops")} for row in ends]
        if start := forgetting.starting_point(folder):
            scores = {DOMAIN_METRIC + name: x for name, x in start.pop("perplexities").items()}
            ends.insert(0, dict.fromkeys(ends[0]) | {"stage": 0, "domain": "--init"} | start | scores)
        parts = [
            Chart("perplexity", "Each domain's perplexity, through the stages", plot.figure_of(points)),
            Table("stages", "After each stage", ends),
            Table("perplexity", None, forgetting.rows_of(points)),
        ]
    whole = Outcome(last.settings, status, records, result)
    return Subject("lifelong", {label: whole}, flatten(asdict(folder.settings)), parts)


def _task(path: Path, label: str, name: str = "runs") -> Subject:
    runs, result = {}, TaskFolder(path).result or {}
    for child in _children(path, "run"):
        runs[child.name] = outcome_of(RunFolder(child))
    if not runs:
        return Subject("finetune", {}, {}, [Remark("plain", "No run has begun yet.")])
    chosen, parts = runs.get(result.get("best_run", ""), next(iter(runs.values()))), _tuning(runs, name)
    if result:
        (task,) = find_tasks(result["task"])
        scores = ", ".join(
            f"{metric.replace('_', ' ')} {result[metric]:.2f}" for metric in task.metrics if metric in result
        )
        where = f" with {describe(result['settings'])}" if result["settings"] else ""
        seeds = f"the median of {result['seeds']} seeds" if result["seeds"] > 1 else "one seed"
        parts.insert(0, Remark("finding", f"{task.title}: {scores} on the dev set, from {seeds}{where}."))
    return Subject("finetune", {label: chosen}, _settings(chosen), parts)


def _suite(path: Path, label: str) -> Subject:
    tasks = [
        _task(child, f"{label} {child.name}", f"runs-{number}")
        for number, child in enumerate(_children(path, "finetune"), 1)
    ]
    headings, *rows = (SuiteFolder(path).result or {}).get("table", [[]])
    table = [dict(zip(["scores", *headings[1:]], row, strict=True)) for row in rows]
    parts: Parts = [
        Table("suite", "As in the paper's table", table),
        *(x for task in tasks for x in task.parts),
    ]
    runs = {name: run for task in tasks for name, run in task.runs.items()}
    settings = {
        key: ", ".join(dict.fromkeys(str(_settings(run)[key]) for run in runs.values()))
        for key in (_settings(next(iter(runs.values()))) if runs else ())
    }
    return Subject("finetune", runs, settings, parts)


def _tuning(runs: dict[str, Outcome], name: str) -> Parts:
    (task,) = find_tasks(next(iter(runs.values())).settings.task.name or "")
    rows = [
        {"run": label, "status": run.status}
        | {key: x for key, x in run.result.items() if key not in ("step", "tokens")}
        for label, run in runs.items()
    ]
    parts: Parts = [Table(name, f"{task.title}: each run's best epoch, in percent", rows)]
    if traces := {label: run.records for label, run in runs.items() if run.records}:
        labels = {
            "loss": "Training loss",
            VALIDATION + task.metrics[0]: f"Dev {task.metrics[0].replace('_', ' ')}",
        }
        parts.append(Chart(name, f"{task.title}: through training", charts.metric_curves(traces, labels)))
    return parts


def _children(path: Path, kind: str) -> list[Path]:
    return [
        path / name for name in sorted(folders_in(path)) if read_manifest(path / name).get("kind") == kind
    ]


def _settings(outcome: Outcome) -> Json:
    return flatten(asdict(outcome.settings))
