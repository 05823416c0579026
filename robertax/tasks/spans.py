"""Extractive question answering: windows over a passage, and answers cut from its original text."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.console import say
from data_pipeline.folders import Json
from robertax.settings import Settings
from robertax.tasks.answers import match
from robertax.tasks.catalog import Task
from robertax.tasks.dataset import Dataset, Example
from robertax.tasks.questions import read_questions

type _Span = tuple[int, int]  # Its first and last token in the passage.


class Spans(Dataset):
    """An item is a window. Its first token stands for no answer."""

    @staticmethod
    def read(task: Task, path: Path, settings: Settings, needs_gold: bool) -> Iterator[Example]:
        return read_questions(task, path, needs_gold)

    def _slices(self) -> np.ndarray:
        questions = self._encode([example.texts[0] for example in self.examples])
        self.cut = int((questions[:, 1] > self._question_room).sum())
        questions[:, 1] = questions[:, 1].clip(max=self._question_room)
        passages = [example.texts[1] for example in self.examples]
        encoded = {text: rest for text, *rest in self.pool.add_with_offsets(passages)}
        starts, self._offsets = zip(*(encoded[text] for text in passages), strict=True)
        sizes, room = np.array(list(map(len, self._offsets))), self.room - questions[:, 1]
        stride = np.minimum(self.settings.task.stride or self.settings.data.length // 3, room)
        counts = 1 + -(-np.maximum(sizes - room, 0) // stride)
        self._first_window = np.concatenate([[0], counts.cumsum()])
        owner = np.repeat(np.arange(len(counts)), counts)
        # Each window's first token in its passage, its size, and where in its sequence that token lies.
        self._begins = (np.arange(len(owner)) - self._first_window[owner]) * stride[owner]
        self._sizes = np.minimum(room[owner], sizes[owner] - self._begins)
        self._columns = len(self.frame.head) + questions[owner, 1] + len(self.frame.middle)
        windows = np.stack([np.array(starts)[owner] + self._begins, self._sizes], 1)
        return np.stack([questions[owner], windows], 1)[:, None]

    @property
    def _has_long_answers(self) -> bool:
        """Then an answer may start in one window and end in another."""
        return self.task.scorer == "korquad2"

    def targets(self) -> np.ndarray:
        spans = [next(self.gold_spans(number), (-1, -1)) for number in range(len(self.examples))]
        if lost := [e for e, span in zip(self.examples, spans, strict=True) if e.gold and span[0] < 0]:
            say(
                f"{len(lost):,} answers are not in their passages and count as none, first at {lost[0].place}"
            )
        return self.window_targets(spans)

    def window_targets(self, spans: Sequence[_Span]) -> np.ndarray:
        """int32 [windows, 2], from a span for each question."""
        local = np.repeat(spans, np.diff(self._first_window), axis=0) - self._begins[:, None]
        is_inside = (local >= 0) & (local < self._sizes[:, None])
        is_taught = is_inside if self._has_long_answers else is_inside.all(1, keepdims=True)
        return np.where(is_taught, local + self._columns[:, None], 0).astype(np.int32)

    def gold_spans(self, number: int) -> Iterator[_Span]:
        """The tokens that cover each of a question's answers."""
        offsets = self._offsets[number]
        for text, start in self.examples[number].gold:
            if start is not None:
                first = int(offsets[:, 1].searchsorted(start, "right"))
                last = int(offsets[:, 0].searchsorted(start + len(text))) - 1
                if first <= last:
                    yield first, last

    def predictions(self, logits: Sequence[np.ndarray]) -> list[Any]:
        """The `answer`, where it lies, and by how much its score beats that of no answer."""
        return [self._predict(number, logits) for number in range(len(self.examples))]

    def _predict(self, number: int, logits: Sequence[np.ndarray]) -> Json:
        # Each token takes its logits from the window in which it has the most context.
        count, null = len(self._offsets[number]), np.inf
        scores, context = np.zeros((count, 2)), np.full(count, -1.0)
        for window in range(*self._first_window[number : number + 2]):
            begin, size, column = self._begins[window], self._sizes[window], self._columns[window]
            # A start and an end from different windows compare only as margins over no answer.
            own = logits[window] - (logits[window][0] if self._has_long_answers else 0)
            around = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.01 * size
            better = np.flatnonzero(around > context[begin : begin + size])
            scores[begin + better], context[begin + better] = own[column + better], around[better]
            null = min(null, own[0].sum())
        nothing = {"answer": "", "start": None, "end": None}
        if not count:
            return nothing | {"score": None}
        first, last = _best_span(scores, self.settings.task.answer_tokens or count)
        margin = float(scores[first, 0] + scores[last, 1] - null)
        abstains = self.task.scorer == "squad2" and -margin > self.settings.task.null_threshold
        return (nothing if abstains else self.cut_out(number, (first, last))) | {"score": margin}

    def cut_out(self, number: int, span: _Span) -> Json:
        start, end = int(self._offsets[number][span[0], 0]), int(self._offsets[number][span[1], 1])
        text = self.examples[number].texts[1][start:end]
        start += len(text) - len(text.lstrip())
        return {"answer": text.strip(), "start": start, "end": start + len(text.strip())}

    def score(self, predictions: Sequence[Any]) -> Json:
        answers = [prediction["answer"] for prediction in predictions]
        scores = 100 * np.array([self.compare(number, answer) for number, answer in enumerate(answers)])
        has_answer = np.array([bool(example.gold) for example in self.examples])
        result = dict(zip(("exact_match", "f1"), scores.mean(0).tolist(), strict=True))
        if has_answer.any() and not has_answer.all():
            exact, f1 = scores[has_answer].mean(0).tolist()
            result |= {"answerable_exact_match": exact, "answerable_f1": f1}
            result["unanswerable_exact_match"] = float(scores[~has_answer, 0].mean())
        counts = {reason: len(numbers) for reason, numbers in self.out_of_reach.items()}
        return result | counts | {"single_class": not any(answers) and bool(has_answer.any())}

    def exact_spans(self, number: int) -> list[_Span]:
        """The gold spans whose text gets the full score, shortest first."""
        spans = {
            s
            for s in self.gold_spans(number)
            if self.compare(number, self.cut_out(number, s)["answer"]) == (1, 1)
        }
        return sorted(spans, key=lambda span: (span[1] - span[0], span))

    @cached_property
    def out_of_reach(self) -> dict[str, list[int]]:
        """The questions whose every answer ends inside a token, or has more than task.answer_tokens."""
        reasons: dict[str, list[int]] = {"inexpressible": [], "too_long": []}
        most = self.settings.task.answer_tokens
        for number, example in enumerate(self.examples):
            if example.gold and not (spans := self.exact_spans(number)):
                reasons["inexpressible"].append(number)
            elif example.gold and most and spans[0][1] - spans[0][0] >= most:
                reasons["too_long"].append(number)
        return reasons

    def describe_inexpressible(self, most: int = 3) -> Iterator[str]:
        for number in self.out_of_reach["inexpressible"][:most]:
            example, span = self.examples[number], next(self.gold_spans(number), None)
            nearest = (
                f"the nearest is {self.cut_out(number, span)['answer'][:60]!r}"
                if span
                else "the passage lacks it"
            )
            yield f"{example.place}: no tokens give {example.gold[0][0][:60]!r}; {nearest}"

    def compare(self, number: int, answer: str) -> tuple[float, float]:
        return match(answer, [text for text, _ in self.examples[number].gold], self.task.scorer)


def _best_span(scores: np.ndarray, most: int) -> _Span:
    """Of all spans of up to `most` tokens, given each token's score as a start and as an end."""
    from scipy.ndimage import maximum_filter1d  # Slow to import.

    most = min(most, len(scores))
    best_start = maximum_filter1d(scores[:, 0], most, mode="constant", cval=-np.inf, origin=(most - 1) // 2)
    last = int((best_start + scores[:, 1]).argmax())
    earliest = max(0, last - most + 1)
    return earliest + int(scores[earliest : last + 1, 0].argmax()), last
