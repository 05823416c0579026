"""A saved model's settings and head for a task, for `finetune`, `evaluate` and `predict`."""

from collections.abc import Sequence
from dataclasses import replace

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.recipes import Overrides, adapt, as_names, override, with_flags
from robertax.settings import Settings
from robertax.tasks.catalog import Task
from robertax.tasks.dataset import Setup
from robertax.tasks.labels import label_key, named_outputs
from robertax.workflows.models import HEAD_NAMES, SavedModel
from robertax.workflows.scoring import SCORING_SETTINGS

type Fields = str | Sequence[str]
TASK_SCORING_SETTINGS = (
    *SCORING_SETTINGS,
    *("task.pair_", "task.label", "task.question_", "task.stride", "task.answer_", "task.null_"),
)


def with_fields(overrides: Overrides | None, text_field: Fields | None, label_field: str | None) -> Json:
    """The checked overrides, with the settings that the options for fields stand for."""
    first, second, *others = *as_names(text_field), None, None
    if any(others):
        raise UserError("--text-field takes one field, or two for a pair")
    flags = {"data.text_field": first, "task.pair_field": second, "task.label_field": label_field}
    overrides = with_flags(overrides, flags)
    override(Settings(), overrides)
    return overrides


def task_settings(
    task: Task, saved: SavedModel, overrides: Overrides, domain: str | None, *, as_tuned: bool
) -> Settings:
    """The task's defaults or, `as_tuned`, those that the model was fine-tuned on it with."""
    defaults = task.settings | {
        "data.length": min(task.settings["data.length"], saved.architecture.max_length)
    }
    if as_tuned and saved.task.get("task.name") == task.name:
        defaults |= saved.task | ({"task.pair_field": None} if "data.text_field" in overrides else {})
    if "train.steps" in overrides:
        if "task.epochs" in overrides:
            raise UserError("train.steps and task.epochs both say how long to train: leave one out")
        defaults["task.epochs"] = None
    given = {**overrides, "task.name": task.name, "train.domain": domain}
    settings = adapt(override(Settings(), defaults), given)
    if settings.train.tokens or settings.train.first_batch_size or settings.optimizer.warmup_tokens:
        raise UserError(
            "train.tokens, train.first_batch_size and optimizer.warmup_tokens are for pretraining"
        )
    if not as_tuned and not settings.task.epochs and "train.steps" not in overrides:
        raise UserError("task.epochs=none needs train.steps")
    saved.architecture.require_room(saved.tokenizer.vocabulary, settings.data.length)
    return saved.shaping(settings, overrides)


def with_new_head(
    saved: SavedModel, task: Task, labels: tuple[str, ...], settings: Settings
) -> tuple[Architecture, Params]:
    """Also the weights that carry over: the body, a pooler, and a classifier that has the very same job."""
    old, dropout = saved.architecture, settings.model
    model = replace(old, head=task.head, labels=labels, next_sentence=False)
    model = replace(model, dropout=dropout.dropout, attention_dropout=dropout.attention_dropout)
    params = {name.replace("next_sentence.pooler", "head.pooler"): x for name, x in saved.params.items()}
    names = list(map(label_key, named_outputs(task, old.labels, settings.task.labels)))
    is_same = old.head == task.head and sorted(names) == sorted(map(label_key, labels))
    kept = {name: params[name] for name in Model(model).records if name in params}
    for name in [name for name in kept if name.startswith("head.classifier")]:
        if not is_same:
            del kept[name]
        elif labels:
            kept[name] = kept[name][..., [names.index(label_key(label)) for label in labels]]
    return model, kept


def scoring_setup(saved: SavedModel, task: Task, settings: Settings) -> Setup:
    model = saved.architecture
    if model.head != task.head:
        raise UserError(
            f"{task.name} needs {HEAD_NAMES[task.head]}, and the model is {HEAD_NAMES[model.head]}: "
            f"`robertax finetune --task {task.name}` makes one"
        )
    labels = named_outputs(task, model.labels, settings.task.labels)
    return Setup(task, replace(model, labels=labels), saved.tokenizer, settings)
