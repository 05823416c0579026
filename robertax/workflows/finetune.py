"""robertax finetune"""

from collections.abc import Sequence

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, fingerprint
from data_pipeline.storage.paths import PathLike, as_path
from robertax.grid import Grid
from robertax.parallel.hosts import on_leader
from robertax.parallel.mesh import make_mesh
from robertax.parallel.startup import on_every_host, start_devices
from robertax.recipes import Overrides, as_names, name_idle, override
from robertax.settings import Settings
from robertax.tasks.catalog import Task, find_tasks
from robertax.tasks.dataset import Setup, content_hash
from robertax.tasks.folders import SuiteFolder, TaskFolder
from robertax.tasks.predictor import flag_single_class
from robertax.tasks.sets import Sets, read_sets
from robertax.tasks.splits import find_splits, one_split
from robertax.tasks.submission import ARCHIVE, submission_files, write_archive
from robertax.tasks.trials import Trial, paper_table, plan_trials, summarize
from robertax.tasks.tuning import Tuner
from robertax.training.run_folder import RunFolder
from robertax.training.wandb_log import require_wandb
from robertax.workflows.data import Paths
from robertax.workflows.models import SavedModel, open_model
from robertax.workflows.task_setup import (
    TASK_SCORING_SETTINGS,
    Fields,
    task_settings,
    with_fields,
    with_new_head,
)

_TRAINING_SETTINGS = (
    *("seed", "model.", "optimizer.", "checkpoint.", "guard.bad_steps", "log.", "debug.", "growth.ramp"),
    *("train.steps", "train.batch_size", "train.remat", "task.epochs", "task.patience"),
)


@on_every_host
def finetune(
    model: PathLike,
    *,
    task: str,
    data: Paths,
    out: PathLike,
    valid: Paths | None = None,
    domain: str | None = None,
    text_field: Fields | None = None,
    label_field: str | None = None,
    seeds: int | None = None,
    grid: Grid | None = None,
    overrides: Overrides | None = None,
) -> Json:
    """Fine-tune on a task, a suite, or several with commas between. Returns the best epoch's scores.

    They are in percent, and with several `seeds` they are medians. With a `grid`, such as
    {"optimizer.learning_rate": [1e-5, 2e-5]}, they are those of its best point.
    `domain` names the prompt for all tasks, or one for each.
    """
    overrides, tasks = with_fields(overrides, text_field, label_field), find_tasks(task)
    trials, is_suite = plan_trials(grid, seeds, overrides), len(tasks) > 1
    name_idle(overrides, TASK_SCORING_SETTINGS + _TRAINING_SETTINGS)
    domains = [name.strip() or None for name in (domain or "").split(",")]
    if len(domains) not in (1, len(tasks)):
        raise UserError(
            f"--domain takes one name, or one for each of {', '.join(each.name for each in tasks)}"
        )
    if is_suite and valid:
        raise UserError("--valid is for one task: put each task's dev set in its folder")
    folder = (SuiteFolder if is_suite else TaskFolder)(as_path(out))
    require_wandb(given := override(Settings(), overrides))
    # All is read first, so that no file can fail hours later.
    sets = _read(tasks, as_names(data), as_names(valid), given)
    saved = open_model(model, any_head=True)
    jobs = [
        _Job(saved, each, sets[each.name], trials, overrides, saved.choose_domain(name))
        for each, name in zip(tasks, domains * (len(tasks) // len(domains)), strict=True)
        if each.name in sets
    ]
    result = jobs[0].run(folder) if isinstance(folder, TaskFolder) else _run_suite(folder, tasks, jobs)
    return result | {"out": str(folder.path)}


def _read(
    tasks: list[Task], data: Sequence[str], valid: Sequence[str], settings: Settings
) -> dict[str, Sets]:
    sets, in_suite = {}, len(tasks) > 1
    for task in tasks:
        files = find_splits(task, data, in_suite)
        if valid:
            files["dev"] = one_split(find_splits(task, valid), "dev", valid[0])
        if in_suite and "train" not in files:
            say(f"Leaving out {task.name}: --data has no folder {task.title} with a training set")
        else:
            sets[task.name] = read_sets(task, files, settings)
    if not sets:
        raise UserError(f"{' '.join(data)} has no folder of any of {', '.join(task.name for task in tasks)}")
    return sets


def _run_suite(folder: SuiteFolder, tasks: list[Task], jobs: list[_Job]) -> Json:
    summaries = {}
    with folder.locked():
        folder.begin({"MODEL": jobs[0].saved.fingerprint})
        while jobs:  # A finished one lets go of its compiled steps.
            job = jobs.pop(0)
            summaries[job.task.name] = job.run(TaskFolder(folder.path / job.task.name))
        result: Json = {"tasks": summaries, "table": paper_table(tasks, summaries)}
        if on_leader(lambda: write_archive(folder.path)):
            result["submission"] = [ARCHIVE]
        folder.finish(result)
    return result


class _Job:
    """All the trials of one task."""

    def __init__(
        self,
        saved: SavedModel,
        task: Task,
        sets: Sets,
        trials: list[Trial],
        overrides: Json,
        domain: str | None,
    ):
        self.saved, self.task, self._sets, self._trials = saved, task, sets, trials
        self._settings = {
            trial.name: task_settings(
                task, saved, overrides | trial.point | {"seed": trial.seed}, domain, as_tuned=False
            )
            for trial in trials
        }
        self._last: Tuner | None = None
        self._tuner(trials[0].name)  # So that a mistake shows before anything is written.

    def run(self, folder: TaskFolder) -> Json:
        hashes = {split: content_hash(some) for split, some in self._sets.labelled.items()}
        inputs: Json = {
            "--task": self.task.name,
            "MODEL": self.saved.fingerprint,
            "--data": fingerprint(hashes),
        }
        inputs["domains"] = self.saved.domains
        with folder.locked():
            folder.begin(inputs)
            results = [self._try(RunFolder(folder.path / name), inputs) for name in self._settings]
            summary = summarize(self.task, self._trials, results)
            if self._sets.submitted:
                summary["submission"] = self._submit(folder, RunFolder(folder.path / summary["best_run"]))
            folder.finish(summary)
        return summary

    def _try(self, run: RunFolder, inputs: Json) -> Json:
        name = run.path.name
        say(f"{self.task.title}, {name}")
        result = self._tuner(name).run(run, self._settings[name], inputs, may_diverge=len(self._trials) > 1)
        if "diverged" in result:
            say(f"{name} diverged: {result['diverged']}")
        else:
            flag_single_class(result)
        return result

    def _submit(self, folder: TaskFolder, best: RunFolder) -> list[str]:
        """From the best run alone, as a test set can be larger than its training set."""
        files = {
            split: name
            for split, name in submission_files(self.task).items()
            if split in self._sets.submitted
        }
        source = fingerprint([best.path.name, best.result, *map(content_hash, self._sets.submitted.values())])
        if folder.submitted != source or not on_leader(
            lambda: all((folder.path / name).exists() for name in files.values())
        ):
            folder.note_submission(None)
            for split, name in files.items():
                say(f"Predicting {name} for the leaderboard")
                self._tuner(best.path.name).submit(best, split, folder.path / name)
            folder.note_submission(source)
        return list(files.values())

    def _tuner(self, trial: str) -> Tuner:
        settings = self._settings[trial]
        if self._last is None or not self._last.suits(settings):
            model, kept = with_new_head(self.saved, self.task, self._sets.labels, settings)
            mesh = make_mesh(settings.mesh, [model], start_devices())
            self._last = Tuner(
                Setup(self.task, model, self.saved.tokenizer, settings), self._sets, kept, mesh
            )
        return self._last
