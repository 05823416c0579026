"""A label or a number for one text or a pair: GLUE, ELLE's tasks and the user's own."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.console import say
from data_pipeline.documents.fields import read_fields, read_lines, without_quoting
from data_pipeline.documents.files import suffix_of
from data_pipeline.documents.records import Fields, find_field, folded
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from robertax.settings import DataSettings, Settings, TaskSettings
from robertax.tasks.catalog import REGRESSION, Task
from robertax.tasks.dataset import Dataset, Example, Unlabelled, id_of, is_single_class, text_of
from robertax.tasks.labels import label_key

_COLA_COLUMNS = ["source", "label", "mark", "sentence"]


class Classification(Dataset):
    @staticmethod
    def read(task: Task, path: Path, settings: Settings, needs_gold: bool) -> Iterator[Example]:
        texts, label = task.texts, task.label
        named = tuple((name,) for name in (settings.data.text_field, settings.task.pair_field) if name)
        if named != ((DataSettings.text_field,),) or not texts:
            if len(texts) not in (0, len(named)):
                raise UserError(f"{task.name} takes {len(texts)} text(s): give --text-field once for each")
            texts = named
        if settings.task.label_field != TaskSettings.label_field:
            label = (settings.task.label_field,)
        if task.is_glue and suffix_of(path) == ".tsv":
            records = _read_glue(task, path)
        else:
            records = read_fields(path, texts[0][-1], may_be_lines=not needs_gold and len(texts) == 1)
        skipped = 0
        for place, record in records:
            found = tuple(
                text_of(
                    _field(record, names, place, "--text-field, twice for a pair"), names[0], place
                ).strip()
                for names in texts
            )
            if needs_gold and not any(found) and not task.is_glue:
                skipped += 1
                continue
            gold = _gold(task, record, label, place) if needs_gold else None
            yield Example(place, found, gold, id_of(record, place))
        if skipped:
            say(f"{path}: skipped {skipped:,} with no text")

    def _slices(self) -> np.ndarray:
        slices = np.stack(
            [self._encode(texts) for texts in zip(*(e.texts for e in self.examples), strict=True)], 1
        )
        sizes = slices[..., 1]
        self.cut = int((sizes.sum(1) > self.room).sum())
        if sizes.shape[1] == 2:  # The longer text loses tokens first, as in BERT.
            spare = self.room - sizes[:, 1]
            first_room = np.maximum(spare, (self.room + 1) // 2)
            sizes[:, 0] = sizes[:, 0].clip(max=first_room)
        last_room = self.room - sizes[:, :-1].sum(1)
        sizes[:, -1] = sizes[:, -1].clip(max=last_room)
        return slices[:, None]

    def targets(self) -> np.ndarray:
        if len(self.model.labels) == 1:
            return np.array([example.gold for example in self.examples], np.float32)
        numbers = {label_key(name): number for number, name in enumerate(self.model.labels)}
        return np.array([numbers[label_key(example.gold)] for example in self.examples], np.int32)

    def predictions(self, logits: Sequence[np.ndarray]) -> list[Any]:
        """The probability of each of the model's labels, or else its one number."""
        from scipy.special import softmax  # Slow to import.

        wide = np.array(logits, np.float64)
        return list(wide if len(self.model.labels) == 1 else softmax(wide, axis=1))

    def score(self, predictions: Sequence[Any]) -> Json:
        from scipy import stats  # Both are slow to import.
        from sklearn import metrics

        if len(self.model.labels) == 1:
            found, gold = np.ravel(predictions), [example.gold for example in self.examples]
            is_defined = len(set(found)) > 1 and len(set(gold)) > 1
            measures = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
            scores = {
                name: each(gold, found).statistic if is_defined else 0 for name, each in measures.items()
            }
        else:
            names = np.array([label_key(name) for name in self.model.labels])
            found, gold = names[np.argmax(predictions, axis=1)], list(names[self.targets()])
            positive = {"pos_label": self.task.labels[1]} if self.task.average == "binary" else {}
            measures = {
                "accuracy": metrics.accuracy_score,
                "matthews": metrics.matthews_corrcoef,
                "f1": partial(metrics.f1_score, average=self.task.average, zero_division=0, **positive),
                "macro_f1": partial(metrics.f1_score, average="macro", zero_division=0),
            }
            scores = {name: measures[name](gold, found) for name in self.task.metrics}
        return {name: 100 * float(x) for name, x in scores.items()} | {
            "single_class": is_single_class(list(found), gold)
        }


def _read_glue(task: Task, path: Path) -> Fields:
    rows, names, dropped = [(place, line.split("\t")) for place, line in read_lines(path)], None, 0
    # QQP's official files are quoted, but published models and scores take those quotes for text.
    for place, row in rows if task.name == "qqp" else without_quoting(rows):
        names = names or (_COLA_COLUMNS if task.name == "cola" and "sentence" not in row else row)
        if row == names:
            continue
        if len(row) == len(names):
            yield place, dict(zip(names, row, strict=True))
        elif task.name == "qqp" and "is_duplicate" in names:
            dropped += 1
        else:
            raise UserError(
                f"{place}: {len(row)} field(s) with tabs between, where {task.title} has {len(names)}"
            )
    if dropped:
        say(f"{path}: dropped {dropped:,} broken lines, as QQP's official files have some")


def _field(record: Json, names: tuple[str, ...], place: str, option: str) -> Any:
    return record[
        next((name for name in names if name in record), None) or find_field(record, names[0], place, option)
    ]


def _gold(task: Task, record: Json, names: tuple[str, ...], place: str) -> str | float:
    try:
        value = _field(record, names, place, "--label-field")
    except UserError as error:
        hidden = f"{place} has no label, as in GLUE's test sets, which `finetune` predicts for submission"
        raise Unlabelled(hidden if task.is_glue and "index" in record else str(error)) from None
    name = str(value).lower() if isinstance(value, bool) else text_of(value, "label", place).strip()
    name = re.sub(r"^(-?\d+)\.0$", r"\1", name)  # pandas makes floats of a column with a gap.
    if not name or (task.labels and name == "-1"):  # How tensorflow-datasets and the hub hide a label.
        raise Unlabelled(f"{place}: the example has no label")
    if task.labels == REGRESSION:
        with suppress(ValueError):
            if math.isfinite(float(name)):
                return float(name)
        raise UserError(f"{place}: the score {name[:40]!r} is not a number")
    if not task.labels:
        return name
    known = {str(number): label for number, label in enumerate(task.labels)} | {x: x for x in task.labels}
    if folded(name) not in known:
        raise UserError(f"{place}: {task.name} has no label {name[:40]!r}, only {', '.join(known)}")
    return known[folded(name)]
