import json
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robertax import UserError
from robertax.settings import Settings
from robertax.tasks.catalog import TASKS
from robertax.tasks.kinds import read_examples

ASKED = {"id": "1", "question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}]}
SOUND = {
    "classify": {"id": 1, "text": "a", "label": "x"},
    "stsb": {"sentence1": "a", "sentence2": "b", "score": 1.5},
    "squad2": {"data": [{"title": "t", "paragraphs": [{"context": "Ada did.", "qas": [ASKED]}]}]},
    "race": {"id": "high1", "article": "a", "questions": ["b"], "options": [["c", "d"]], "answers": ["B"]},
}
ODD = st.sampled_from([None, True, -1, 3, 10**30, 0.5, float("nan"), float("inf"), "", "A", "\ud83d"])
VALUES = st.recursive(
    ODD, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("text"), inner), max_leaves=3
)


def slots(value):
    """Each container beneath it, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("task", SOUND)
@settings(derandomize=True, max_examples=150, deadline=None)
@given(data=st.data())
def test_a_record_with_any_value_wrong_or_missing_gives_examples_or_a_message(tmp_path_factory, task, data):
    record, path = deepcopy(SOUND[task]), tmp_path_factory.getbasetemp() / "changed.json"
    container, key = data.draw(st.sampled_from(list(slots(record))))
    container[key] = data.draw(VALUES)
    if data.draw(st.integers(0, 9)) == 9:
        del container[key]
    path.write_text(json.dumps(record))
    try:
        examples = read_examples(TASKS[task], [path], Settings())
    except UserError as error:
        assert str(error).startswith(str(path))
    else:
        assert all(e.gold is not None and "".join([*e.texts, *e.options, "."]).encode() for e in examples)
