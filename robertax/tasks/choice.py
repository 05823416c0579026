"""Multiple choice about a passage: RACE."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.documents.fields import read_fields
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from robertax.settings import Settings
from robertax.tasks.catalog import Task
from robertax.tasks.dataset import Dataset, Example, Unlabelled, as_list, is_single_class, text_of

_LEVELS = ("middle", "high")
_LETTERS = {letter: number for number, letter in enumerate("ABCDEFGHIJKLMNOPQRSTUVWXYZ")}


class Choice(Dataset):
    @staticmethod
    def read(task: Task, path: Path, settings: Settings, needs_gold: bool) -> Iterator[Example]:
        for place, record in read_fields(path, "article"):
            try:
                yield from _questions(record, place, path, needs_gold)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise UserError(
                    f"{place} is not in RACE's layout ({type(error).__name__}: {error}): it needs "
                    "an article, and lists of one length of questions, options and answers from A"
                ) from None

    def _slices(self) -> np.ndarray:
        count = len(self.examples[0].options)
        if odd := next((e for e in self.examples if len(e.options) != count or count < 2), None):
            raise UserError(
                f"{odd.place}: a question has {len(odd.options)} option(s), and all need as many, 2 or more"
            )
        pairs = [(example.texts[0], option) for example in self.examples for option in example.options]
        asked = self.pool.add([_with_option(*pair) for pair in pairs])
        extra = np.maximum(asked[:, 1] - self._question_room, 0)
        # A long one keeps its option, as far as that leaves a quarter for the words before it.
        for number in np.flatnonzero(extra):
            before, option = pairs[number][0].partition("_")[0].strip(), pairs[number][1]
            opening, closing = self.pool.add([_with_option(before, ""), _with_option(before, option)])[:, 1]
            skipped = min(closing - self._question_room, opening - self._question_room // 4)
            asked[number, 0] += np.clip(skipped, 0, extra[number])
        asked[:, 1] -= extra
        asked, extra = asked.reshape(-1, count, 2), extra.reshape(-1, count)
        passages = self._encode([" ".join(example.texts[1].split()) for example in self.examples])
        room = self.room - asked[..., 1].max(1)  # Every option sees the same part of the passage.
        self.cut = int(((passages[:, 1] > room) | extra.any(1)).sum())
        passages[:, 1] = passages[:, 1].clip(max=room)
        return np.stack([asked, np.broadcast_to(passages[:, None], asked.shape)], 2)

    def targets(self) -> np.ndarray:
        return np.array([example.gold for example in self.examples], np.int32)

    def predictions(self, logits: Sequence[np.ndarray]) -> list[Any]:
        """The probability of each option."""
        from scipy.special import softmax  # Slow to import.

        return list(softmax(np.array(logits, np.float64), axis=1))

    def score(self, predictions: Sequence[Any]) -> Json:
        found, gold = np.argmax(predictions, axis=1), self.targets()
        groups, is_right = np.array([example.group for example in self.examples]), 100.0 * (found == gold)
        levels = {f"{level}_accuracy": is_right[groups == level] for level in _LEVELS if level in groups}
        scores = {name: float(some.mean()) for name, some in ({"accuracy": is_right} | levels).items()}
        return scores | {"single_class": is_single_class(found.tolist(), gold.tolist())}


def _with_option(question: str, option: str) -> str:
    return " ".join((question.replace("_", option) if "_" in question else f"{question} {option}").split())


def _questions(record: Json, place: str, path: Path, needs_gold: bool) -> Iterator[Example]:
    if "options/ragged_flat_values" in record:  # As tensorflow-datasets stores a list of lists.
        flat, sizes = record["options/ragged_flat_values"], as_list(record["options/ragged_row_lengths_0"])
        record["options"] = [flat[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]
    id = text_of(record.get("id", record.get("example_id", path.name)), "id", place)
    level = next((level for level in _LEVELS if id.startswith(level)), path.parent.name)
    article, questions = text_of(record["article"], "article", place), as_list(record["questions"])
    if needs_gold and "answers" not in record:
        raise Unlabelled(f"{place} has no field 'answers'")
    golds: list[int | None] = [None] * len(questions)
    if needs_gold:
        golds = [_LETTERS[text_of(x, "answers", place).strip().upper()] for x in as_list(record["answers"])]
    for number, (question, options, gold) in enumerate(zip(questions, record["options"], golds, strict=True)):
        if not isinstance(options, list) or (gold or 0) >= len(options):
            raise ValueError(f"question {number + 1} lacks the option of its answer")
        texts = (text_of(question, "questions", place), article)
        yield Example(
            place, texts, gold, f"{id}-{number}", tuple(text_of(x, "options", place) for x in options), level
        )
