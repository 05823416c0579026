"""The names of a classifier's outputs: learned from examples, and matched between a model and a task."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from data_pipeline.console import say
from data_pipeline.documents.records import folded
from data_pipeline.errors import UserError
from robertax.tasks.catalog import REGRESSION, Task
from robertax.tasks.dataset import Example

MAX_LABELS = 10_000
_MOST_SHOWN = 20
_LABEL_PREFIX = re.compile(r"^label_(?=\d+$)")
# What R, pandas, SQL and spreadsheets write where a value is missing.
_MISSING = re.compile(r"n/?a|nan|null|<na>|#n/a|#[a-z/0]+[!?]")


def label_key(name: str) -> str:
    """Alike for names that mean one label. transformers calls a label that has only a number LABEL_0."""
    return _LABEL_PREFIX.sub("", folded(name))


def learn_labels(task: Task, examples: Sequence[Example]) -> tuple[str, ...]:
    """The task's, or else those of the examples, each in its commonest spelling."""
    if task.labels or task.head != "classification":
        return task.labels
    spellings: dict[str, Counter[str]] = {}
    for name, count in Counter(example.gold for example in examples).items():
        spellings.setdefault(label_key(name), Counter())[name] = count
    counts = {alike.most_common(1)[0][0]: alike.total() for alike in spellings.values()}
    # A run's outputs are in this order, which composing the accents would change.
    labels = tuple(sorted(counts, key=lambda name: _LABEL_PREFIX.sub("", name.casefold())))
    place = examples[0].place
    if len(labels) < 2:
        raise UserError(f"{place}: every example has the label {labels[0]!r}, so there is nothing to learn")
    if len(labels) > min(MAX_LABELS, max(100, len(examples) // 2)):
        raise UserError(
            f"{place}: {len(examples):,} examples have {len(labels):,} different labels, such as "
            f"{labels[0][:40]!r}; is --label-field the right one? "
            f"The limit is half the examples, up to {MAX_LABELS:,}"
        )
    rarest = sorted(labels, key=counts.__getitem__)[:_MOST_SHOWN]  # A mistyped one will be among these.
    say(f"{len(labels):,} labels, rarest first: {', '.join(f'{name!r} {counts[name]:,}' for name in rarest)}")
    for name, doubt in islice(_doubts(Counter(counts)), _MOST_SHOWN):
        place = next(example.place for example in examples if example.gold == name)
        say(f"Warning: {place}: {name!r} is learned as a label of its own, but {doubt}")
    return labels


def _doubts(counts: Counter[str]) -> Iterator[tuple[str, str]]:
    """Labels that may be slips, and why. Only the user can tell: NA may be North America."""
    commonest: dict[str | float, str] = {}
    for name, _ in counts.most_common():
        gist: str | float = unicodedata.normalize("NFKC", folded(name)).rstrip(".,;:").strip("\"'")
        with suppress(ValueError):
            gist = float(gist)
        if _MISSING.fullmatch(folded(name)):
            yield name, "looks like a missing value"
        elif (usual := commonest.setdefault(gist, name)) != name:
            yield name, f"looks like {usual!r}"


def named_outputs(task: Task, labels: tuple[str, ...], given: str | None) -> tuple[str, ...]:
    """A model's `labels` in the task's words, as far as they say what they are. `given` replaces them."""
    if given:
        if len(names := tuple(name.strip() for name in given.split(","))) != len(labels):
            raise UserError(f"task.labels has {len(names)} names, and the model has {len(labels)} labels")
        labels = names
    if len(labels) == 1:
        return REGRESSION
    keys = list(map(label_key, labels))
    if task.is_numbered and keys and sorted(keys) == [str(number) for number in range(len(task.labels))]:
        return tuple(task.labels[int(key)] for key in keys)
    return labels


def require_labels(task: Task, labels: tuple[str, ...], examples: Sequence[Example], owner: str) -> None:
    known, shown = set(map(label_key, labels)), ", ".join(labels[:_MOST_SHOWN])
    if task.labels and known != set(task.labels):
        raise UserError(
            f"{task.name} has the labels {', '.join(task.labels)}, and {owner} has {shown}: "
            "if they mean the same, list the task's in the model's order, as task.labels=a,b"
        )
    for example in examples if labels and not task.labels else ():  # The reader checks a task's own.
        if label_key(example.gold) not in known:
            raise UserError(f"{example.place}: {owner} has no label {example.gold!r}, only {shown}")
