"""Reads questions whose answers are spans of a passage: SQuAD's and KorQuAD's files, and flat records."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_pipeline.documents.fields import read_fields
from data_pipeline.documents.records import Fields, find_field
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from robertax.tasks.catalog import Task
from robertax.tasks.dataset import Example, Unlabelled, as_list, id_of, text_of


def read_questions(task: Task, path: Path, needs_gold: bool) -> Iterator[Example]:
    place, context, given = str(path), "", None
    try:
        for place, record in _flattened(path):
            question, passage = (
                record[find_field(record, name, place, None)] for name in ("question", "context")
            )
            if passage != given:  # Questions share one copy of their passage, which may be a whole page.
                context, given = text_of(passage, "context", place), passage
            gold = tuple(_answers(record, context, place)) if needs_gold else None
            if gold == () and task.scorer != "squad2":
                raise Unlabelled(f"{place} has no answer, which only --task squad2 allows")
            texts = (text_of(question, "question", place).strip(), context)
            yield Example(
                place, texts, gold, id_of(record, place), group=text_of(record.get("title"), "title", place)
            )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else "a value has the wrong type"
        raise UserError(
            f"{path} is not in the layout of {task.title}: {fault}, at or after {place}. "
            "A question needs a context, and answers that each have a text and an answer_start"
        ) from None


def _flattened(path: Path) -> Fields:
    for place, record in read_fields(path, "question"):
        if not record.keys() & {"data", "paragraphs"}:
            yield place, record
            continue
        for article in record.get("data", [record]):
            for paragraph in article.get("paragraphs", [article]):  # KorQuAD 2.0 has pages instead.
                for number, asked in enumerate(paragraph["qas"], 1):
                    shared = {"context": paragraph["context"], "title": article.get("title")}
                    yield f"{path}: question {asked.get('id', number)}", shared | asked


def _answers(record: Json, context: str, place: str) -> Iterator[tuple[str, int | None]]:
    """Each text, with where it starts, or None if the passage does not hold it."""
    if str(record.get("is_impossible")).lower() in ("true", "1"):
        return
    if not record.keys() & {"answer", "answers", "answers/text"}:
        raise Unlabelled(f"{place} has no field 'answers'")
    if "answers/text" in record:
        given: Any = {name: as_list(record[f"answers/{name}"]) for name in ("text", "answer_start")}
    else:
        given = [record["answer"]] if "answer" in record else record["answers"]
    if isinstance(given, dict):
        given = [
            {"text": x, "answer_start": at}
            for x, at in zip(given["text"], given["answer_start"], strict=True)
        ]
    for answer in given:
        text, start = text_of(answer["text"], "text", place), int(answer["answer_start"])
        if not text and start > 0:  # Not the blank that some tools write for no answer.
            raise UserError(f"{place}: the answer at {start} has no text")
        start, text = start + len(text) - len(text.lstrip()), text.strip()
        if text and start >= 0 and context.startswith(text, start):
            yield text, start
        elif text:  # Tools that count UTF-16 units, or a line break as two, are a little off.
            found = (match.start() for match in re.finditer(re.escape(text), context))
            yield text, min(found, key=lambda at: abs(at - start), default=None)
