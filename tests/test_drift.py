"""Short loss curves that guard against numerical drift. Other tests show that the numbers are right.

After a change that is meant to move them: python -m tests.test_drift
"""

import json
import tempfile
from pathlib import Path

import pytest

import robertax
from tests.builders import read_metrics

HERE = Path(__file__).parent
CURVES = HERE / "loss_curves.json"
SHAPE = {"model.layers": 2, "model.width": 32, "model.heads": 2, "model.max_length": 32, "data.length": 32}
PACE = {"train.batch_size": 16, "train.steps": 24, "optimizer.learning_rate": 0.01, "optimizer.warmup": 0.2}
RECIPES = {"roberta_base": {}, "roberta_base_fast": {}, "bert_base": {"data.first_length": None}, "gpt2": {}}


def curve(recipe, out):
    overrides = SHAPE | PACE | RECIPES[recipe] | {"log.every_steps": 1}
    result = robertax.pretrain(recipe, data=HERE / "format_1/store", out=out, overrides=overrides)
    return [*(record["loss"] for record in read_metrics(out)[1:]), result["loss"]]


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_steps_loss_is_what_it_was(recipe, tmp_path):
    assert curve(recipe, tmp_path) == pytest.approx(json.loads(CURVES.read_text())[recipe], abs=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        curves = {recipe: [round(x, 6) for x in curve(recipe, Path(scratch, recipe))] for recipe in RECIPES}
    CURVES.write_text(json.dumps(curves).replace("], ", "],\n ") + "\n")
