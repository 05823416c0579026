"""robertax sweep"""

import math
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.storage.paths import PathLike, as_path
from robertax import pacing
from robertax.errors import Diverged
from robertax.grid import Grid, points_of, read_grid
from robertax.parallel.chips import ASSUMED_MFU, chip_of
from robertax.parallel.hosts import on_leader
from robertax.parallel.startup import on_every_host
from robertax.recipes import Overrides, Recipe, adapt, load_recipe
from robertax.settings import Settings
from robertax.studies.analysis import study
from robertax.studies.folder import SweepFolder
from robertax.studies.tables import describe
from robertax.training.run_folder import RunFolder
from robertax.training.trainer import without_schedule
from robertax.workflows.data import Paths
from robertax.workflows.pretraining import Pretraining, Trainers, with_inputs

# Twenty validations of this share of the rows cost about a twentieth of the training.
_VALIDATIONS, _VALIDATED_SHARE, _LEAST_VALIDATED = 20, 1 / 160, 256


class _Job(NamedTuple):
    name: str
    point: Json
    settings: Settings
    given: Json  # Its overrides.

    @property
    def tokens(self) -> int:
        return pacing.tokens_before(self.settings, self.settings.train.steps)


@on_every_host
def sweep(
    config: Recipe,
    *,
    grid: Grid,
    out: PathLike,
    data: Paths | None = None,
    valid: Paths | None = None,
    tokenizer: PathLike | None = None,
    init: PathLike | None = None,
    domain: str | None = None,
    text_field: str | None = None,
    target_loss: float | Sequence[float] = (),
    dry_run: bool = False,
    overrides: Overrides | None = None,
) -> Json:
    """Pretrain at each point of a `grid` that `out` lacks, and analyse all the runs that it then holds.

    `grid` is like {"train.batch_size": [32, 128, 512], "optimizer.learning_rate": [1e-3, 3e-3]}.
    A `dry_run` returns the cost alone. Jobs that make the same call at once share the work.
    """
    overrides = with_inputs(overrides, data, valid, tokenizer, init, domain, text_field)
    if not (axes := read_grid(grid, overrides)):
        raise UserError("there is nothing to sweep: give a --grid, such as optimizer.learning_rate=1e-3,3e-3")
    targets = [target_loss] if isinstance(target_loss, int | float) else list(map(float, target_loss))
    if not all(0 < loss < math.inf for loss in targets):
        raise UserError("--target-loss must be a validation loss in nats, above 0")
    folder, points = SweepFolder(as_path(out)), points_of(axes)
    recipe = load_recipe(config)
    overrides = _defaults(folder, recipe, overrides, points) | overrides
    runs = [adapt(recipe, overrides | point) for point in points]

    def jobs_named(names: Sequence[str]) -> list[_Job]:
        return [_Job(*own, overrides | own[1]) for own in zip(names, points, runs, strict=True)]

    jobs = jobs_named(on_leader(lambda: folder.names_for(runs, list(axes))))
    cost, flops = _state_cost(folder, jobs)
    if dry_run:
        return cost
    inputs = _pretraining(folder, folder.run(jobs[0].name), jobs[0]).inputs
    jobs = jobs_named(on_leader(lambda: folder.enrol(runs, list(axes), inputs, targets)))
    _run_missing(folder, jobs, flops)
    return on_leader(lambda: study(SweepFolder(folder.path).cells(), targets)) | {"out": str(folder.path)}


def _defaults(folder: SweepFolder, recipe: Settings, overrides: Json, points: Sequence[Json]) -> Json:
    """Every run validates often, so on few rows: the same for all, in every later command too."""
    runs = [adapt(recipe, overrides | point) for point in points]
    rows, asked = min(pacing.rows_before(run.train, run.train.steps) for run in runs), runs[0].validation
    defaults = {
        "validation.max_rows": asked.max_rows or max(_LEAST_VALIDATED, round(rows * _VALIDATED_SHARE))
    }
    if shared := on_leader(lambda: folder.shared):
        defaults = {name: shared[name] for name in ("validation.max_rows", "data.text_rules")}
    if "validation.every_steps" not in overrides | points[0]:
        defaults["validation.times"] = asked.times or _VALIDATIONS
    return defaults


def _pretraining(folder: SweepFolder, run: RunFolder, job: _Job) -> Pretraining:
    run.shared_cache = folder.shared_cache
    return Pretraining(run, job.settings, job.given)


def _missing(folder: SweepFolder, jobs: Sequence[_Job]) -> list[list[_Job]]:
    """In groups that share a compiled step."""
    ended = on_leader(lambda: [folder.run(job.name).has_ended for job in jobs])
    groups: dict[Settings, list[_Job]] = {}
    for job, has_ended in zip(jobs, ended, strict=True):
        if not has_ended:
            groups.setdefault(without_schedule(job.settings), []).append(job)
    return list(groups.values())


def _state_cost(folder: SweepFolder, jobs: Sequence[_Job]) -> tuple[Json, dict[Settings, float]]:
    """Also each run's FLOPs. It checks a run of each group, so that no mistake shows hours later."""
    flops, seconds, groups = dict[Settings, float](), 0.0, _missing(folder, jobs)
    for group in groups:
        first = _pretraining(folder, folder.run(group[0].name), group[0])
        each, peak = first.rehearse(), chip_of(first.mesh).peak_flops
        flops |= {job.settings: each * job.tokens for job in group}
        work = sum(flops[job.settings] for job in group)
        seconds += work / (ASSUMED_MFU * peak * first.mesh.size) if peak else 0
    missing = [job for group in groups for job in group]
    cost: Json = {
        "runs_in_grid": len(jobs),
        "runs_to_do": len(missing),
        "steps": sum(job.settings.train.steps for job in missing),
        "tokens": sum(job.tokens for job in missing),
        "flops": sum(flops.values()),
        "hours": seconds / 3600 or None,
    }
    hours = f", or {timedelta(seconds=round(seconds))} at {ASSUMED_MFU:.0%} MFU" if seconds else ""
    say(
        "Cost: {runs_to_do:,} of {runs_in_grid:,} runs are left, with {steps:,} steps, {tokens:,} tokens "
        "and about {flops:.2e} FLOPs".format(**cost)
        + hours
        if missing
        else f"All {len(jobs):,} runs have already ended"
    )
    if len({job.settings.train.batch_size for job in missing}) > 1 and not jobs[0].settings.train.tokens:
        say("Larger batches get more text. train.tokens=N would give each run the same")
    return cost, flops


def _run_missing(folder: SweepFolder, jobs: Sequence[_Job], flops: dict[Settings, float]) -> None:
    groups, began, done = _missing(folder, jobs), time.monotonic(), 0.0
    left = {job.name: flops.get(job.settings, 0) for group in groups for job in group}
    for group in groups:
        trainers: Trainers = {}
        for job in group:
            run, seconds = folder.run(job.name), (time.monotonic() - began) * sum(left.values())
            pace = f", and about {timedelta(seconds=round(seconds / done))} at this pace" if done else ""
            heading = f"{describe(job.point)} ({len(left):,} of {len(jobs):,} to go{pace})"
            work = left.pop(job.name)
            with run.locked("pass") as is_ours:
                if is_ours and not run.has_ended:
                    say(f"\nRun {heading}")
                    _train(folder, run, job, trainers)
                    done += work
                else:
                    say(f"Another job has taken {job.name}")


def _train(folder: SweepFolder, run: RunFolder, job: _Job, trainers: Trainers) -> None:
    pretraining = _pretraining(folder, run, job)
    inputs = pretraining.inputs
    # Its text, or another job's grid, may be new since the sweep began.
    on_leader(lambda: folder.enrol([job.settings], list(job.point), inputs))
    try:
        pretraining.train(trainers)
    except Diverged:
        say(f"{job.name} diverged, and the sweep goes on: {run.divergence}")
    else:
        on_leader(lambda: run.shelf.prune(keep=run.steps()[-1:]))
