import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import robertax
from robertax.workflows.models import open_model
from tests.builders import snapshot


@pytest.fixture
def exported(finished_run, tmp_path):
    robertax.export(finished_run[0], out=tmp_path / "model")
    return tmp_path / "model"


def test_an_export_holds_the_runs_model_and_no_path(finished_run, exported):
    run, result = finished_run
    assert open_model(exported).fingerprint == open_model(run).fingerprint
    assert f"{round(result['loss'], 4)}" in (exported / "README.md").read_text()
    assert not any(str(run.parent).encode() in content for content in snapshot(exported).values())


def test_an_export_is_repeatable_and_does_not_replace_another_model(finished_run, exported, tmp_path):
    before = snapshot(exported)
    robertax.export(finished_run[0], out=exported)
    other = shutil.copytree(exported, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file({name: value + 1 for name, value in weights.items()}, other / "model.safetensors")
    with pytest.raises(robertax.UserError, match="already holds a different export"):
        robertax.export(other, out=exported)
    assert snapshot(exported) == before


def test_half_precision_weights_load(exported):
    expected = open_model(exported).params["layers.0.up.weight"]
    weights = load_file(exported / "model.safetensors")
    save_file(
        {name: x.astype(ml_dtypes.bfloat16) for name, x in weights.items()}, exported / "model.safetensors"
    )
    np.testing.assert_allclose(open_model(exported).params["layers.0.up.weight"], expected, rtol=2**-8)


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        ({"lm_head.bias": None}, {}, "no weight lm_head.bias"),
        ({"classifier.bias": np.zeros(2)}, {}, "no place for, such as classifier.bias"),
        ({"lm_head.decoder.bias": np.ones(500)}, {}, "only tied weights"),
        ({}, {"hidden_act": "gelu_new"}, "hidden_act is 'gelu_new'"),
        ({}, {"pad_token_id": 0}, "pad_token_id is 0, but <pad> is 1"),
        ({}, {"model_type": "t5"}, "model_type is 't5'"),
        ({}, {"intermediate_size": 64}, "config.json contradicts"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(exported, weights, config, message):
    changed = load_file(exported / "model.safetensors") | weights
    save_file(
        {name: value for name, value in changed.items() if value is not None}, exported / "model.safetensors"
    )
    (exported / "config.json").write_text(
        json.dumps(json.loads((exported / "config.json").read_text()) | config)
    )
    with pytest.raises(robertax.UserError, match=message):
        open_model(exported)


def test_others_may_read_the_weights_as_they_may_the_config(finished_run, tmp_path):
    robertax.export(finished_run[0], out=tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode
