import numpy as np
import pytest

import robertax


def test_a_text_gets_the_same_answer_alone_and_in_a_crowd(finished_run):
    texts = [f"{'a ' * (n % 20)}<mask> is" for n in range(40)]
    crowd = robertax.predict(finished_run[0], texts, top=3)["predictions"]
    [alone] = robertax.predict(finished_run[0], texts[37], top=3)["predictions"]
    assert [guess["token"] for guess in crowd[37]] == [guess["token"] for guess in alone]
    probabilities = [guess["probability"] for guess in alone]
    assert [guess["probability"] for guess in crowd[37]] == pytest.approx(probabilities, rel=1e-5)
    assert probabilities == sorted(probabilities, reverse=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("none", "exactly one <mask>"),
        ("<mask> <mask>", "exactly one"),
        ("word " * 99 + "<mask>", "at most 32"),
    ],
)
def test_a_text_that_cannot_be_answered_is_refused(finished_run, text, message):
    with pytest.raises(robertax.UserError, match=f"text 2.*{message}"):
        robertax.predict(finished_run[0], ["a <mask>", text])


def test_texts_and_paths_may_come_in_an_array_or_an_iterator(finished_run, valid):
    run, result = finished_run
    texts = ["A <mask>.", "The <mask>"]
    assert robertax.predict(run, np.array(texts)) == robertax.predict(run, texts)
    assert robertax.evaluate(run, data=valid.parent.glob("*"))["loss"] == pytest.approx(
        result["loss"], rel=1e-5
    )
