"""robertax evaluate"""

import time
from collections.abc import Sequence

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.split import whole
from data_pipeline.storage.paths import PathLike
from robertax.continual.prompts import rows_for
from robertax.parallel.startup import on_every_host
from robertax.recipes import Overrides, as_names, name_idle
from robertax.tasks.catalog import TASKS, Task, find_tasks
from robertax.tasks.dataset import Example, Setup, spread_evenly
from robertax.tasks.kinds import encode, read_examples
from robertax.tasks.labels import require_labels
from robertax.tasks.predictor import Predictor, flag_single_class
from robertax.tasks.spans import Spans
from robertax.tasks.splits import find_splits, one_split
from robertax.workflows.data import Data, Paths
from robertax.workflows.models import HEAD_NAMES, SavedModel, open_model
from robertax.workflows.scoring import kept_rows, score, scoring_settings
from robertax.workflows.task_setup import (
    TASK_SCORING_SETTINGS,
    Fields,
    scoring_setup,
    task_settings,
    with_fields,
)


@on_every_host
def evaluate(
    model: PathLike,
    *,
    data: Paths | None = None,
    task: str | None = None,
    domain: str | None = None,
    text_field: Fields | None = None,
    label_field: str | None = None,
    overrides: Overrides | None = None,
) -> Json:
    """The loss, in nats, and the perplexity on all of `data`, with validation's fixed masks.

    A fine-tuned model gets the scores of its task, or of `task`, in percent.
    `domain` applies its prompt. Without `data`, a lifelong run is scored on the rows that it keeps of it.
    """
    overrides = with_fields(overrides, text_field, label_field)  # A mistake is reported before a download.
    data = as_names(data)
    if len(tasks := find_tasks(task) if task else []) > 1:
        raise UserError(
            f"a model is scored on one task: `robertax finetune --task {task}` makes and scores one for each"
        )
    if not data and (domain is None or task):
        raise UserError(
            "there is nothing to score: pass --data" + ", or a lifelong run's --domain" * (not task)
        )
    saved = open_model(model, any_head=True)
    domain, head = saved.choose_domain(domain), saved.architecture.head
    if data and (tasks := tasks or ([TASKS[saved.task["task.name"]]] if saved.task else [])):
        return _score_task(saved, tasks[0], data, domain, overrides)
    if head != "language":
        raise UserError(f"{model} is {HEAD_NAMES[head]}, so it has no perplexity: pass --task and --data")
    if label_field or "task.pair_field" in overrides:
        raise UserError("labels and pairs are for a task: pass --task")
    settings = scoring_settings(saved, overrides)
    length = settings.data.length
    mesh, params = saved.on_devices(settings)
    if data:
        stores = Data(data, settings.data).stores(saved.tokenizer)
        rows = rows_for(whole(stores), domain, saved.architecture, saved.tokenizer.vocabulary, settings)
    elif (kept := kept_rows(saved, domain, settings)) is not None:
        rows = kept
    else:
        raise UserError(
            f"{model} keeps no rows of {domain} with data.length={length} in {settings.data.format}, "
            "as only the lifelong run that learned it does: pass --data"
        )
    return score(saved.architecture, params, saved.tokenizer.vocabulary, rows, settings, mesh)


def _score_task(
    saved: SavedModel, task: Task, data: tuple[str, ...], domain: str | None, overrides: Json
) -> Json:
    settings = task_settings(task, saved, overrides, domain, as_tuned=True)
    name_idle(overrides, (*TASK_SCORING_SETTINGS, "task.split"))
    setup, split = scoring_setup(saved, task, settings), settings.task.split
    splits = find_splits(task, data)
    files = {"": one_split(splits, split, data[0])}
    files |= {"mismatched_": splits["mismatched"]} if split == "dev" and "mismatched" in splits else {}
    result: Json = {"task": task.name}
    for prefix, some in files.items():
        examples = spread_evenly(read_examples(task, some, settings), settings.validation.max_rows)
        require_labels(task, setup.model.labels, examples, "the model")
        result |= {prefix + name: value for name, value in _timed_score(saved, setup, examples).items()}
    return result


def _timed_score(saved: SavedModel, setup: Setup, examples: Sequence[Example]) -> Json:
    """The time is that of encoding, the model and decoding, without compilation."""
    mesh, params = saved.on_devices(setup.settings)
    began = time.perf_counter()
    predictor = Predictor(encode(setup, examples), mesh)
    predictions = predictor.predictions(params)
    seconds = time.perf_counter() - began - predictor.compile_seconds
    result = predictor.score(predictions)
    flag_single_class(result)
    if isinstance(dataset := predictor.dataset, Spans):
        for line in dataset.describe_inexpressible():
            say(line)
    return result | {"latency_ms": 1000 * seconds / len(examples)}
