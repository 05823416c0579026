import shlex

import jax
import numpy as np
import pytest

import robertax
from robertax.cli.main import main
from robertax.parallel.mesh import make_mesh
from robertax.settings import MeshSettings, OptimizerSettings
from robertax.training import loop
from robertax.training.state import StateLayout
from robertax.training.trainer import Trainer
from robertax.workflows.models import open_model
from tests.builders import make_trainer, read_metrics, snapshot, terminate_on_call


def adam(run):
    saved = open_model(run)
    mesh = make_mesh(MeshSettings(), [saved.architecture], jax.devices()[:1])
    return saved.state(StateLayout(saved.architecture, OptimizerSettings(), mesh))["optimizer"]["adam"]


@pytest.fixture(scope="module")
def widened(finished_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("grown") / "a model"
    return out, robertax.grow(finished_run[0], layers=2, width=48, out=out)


def test_exact_growth_keeps_the_runs_loss_and_its_moments(finished_run, widened, pretrain, tmp_path):
    out, result = widened
    assert (result["loss_before"], result["loss_after"]) == pytest.approx(
        [finished_run[1]["loss"]] * 2, rel=1e-5
    )
    np.testing.assert_array_equal(
        adam(out).nu["layers.1.up.weight"][:32, :128], adam(finished_run[0]).nu["layers.0.up.weight"]
    )
    pretrain(tmp_path, {"model.layers": 2, "model.width": 48, "model.heads": 6}, init=out)
    assert read_metrics(tmp_path)[0]["validation_loss"] == pytest.approx(result["loss_after"], rel=1e-5)
    assert adam(tmp_path).count == 24


def test_published_growth_changes_the_loss_and_starts_the_optimizer_afresh(finished_run, corpus, tmp_path):
    result = robertax.grow(finished_run[0], layers=2, width=48, method="elle", data=corpus, out=tmp_path)
    assert abs(result["loss_after"] - result["loss_before"]) > 1e-3
    assert not result["needs_ramp"]
    assert adam(tmp_path).count == 0


def test_export_in_mid_ramp_is_refused_with_a_command_that_works(widened, tmp_path):
    with pytest.raises(robertax.UserError, match="mid-ramp") as refusal:
        robertax.export(widened[0], out=tmp_path / "model")
    words = shlex.split(str(refusal.value).partition("the result of: robertax")[2])
    assert main([*words, "train.steps=10"]) == 0
    assert robertax.export(words[words.index("--out") + 1], out=tmp_path / "model")["parameters"]


def test_a_run_stopped_in_mid_ramp_grows_exactly_and_resumes(widened, pretrain, valid, tmp_path, monkeypatch):
    settings = {"model.layers": 2, "model.width": 48, "model.heads": 6, "growth.ramp": 0.75}
    terminate_on_call(monkeypatch, loop, "learning_rate", 7)
    with pytest.raises(robertax.Interrupted):
        pretrain(tmp_path / "run", settings, init=widened[0])
    monkeypatch.undo()
    weights = [open_model(run).architecture.norm_weights for run in (widened[0], tmp_path / "run")]
    np.testing.assert_allclose(np.subtract(weights[1], 1), np.subtract(weights[0], 1) * 2 / 9)
    again = robertax.grow(tmp_path / "run", width=56, out=tmp_path / "again")
    assert again["loss_after"] == pytest.approx(again["loss_before"], rel=1e-5)
    assert robertax.evaluate(tmp_path / "again", data=valid)["loss"] == pytest.approx(
        again["loss_after"], rel=1e-5
    )
    assert pretrain(tmp_path / "run", settings, init=widened[0]) == pretrain(
        tmp_path / "whole", settings, init=widened[0]
    )


def test_after_the_ramp_the_step_is_that_of_a_plain_model(widened):
    plain = make_trainer(
        {"model.layers": 2, "model.width": 48, "model.heads": 6},
        vocabulary=open_model(widened[0]).tokenizer.vocabulary,
    )
    model = type(plain.model)(open_model(widened[0]).architecture)
    ramped = Trainer(model, plain.objective, plain.settings, plain.mesh)
    assert (
        ramped.trace().lower().as_text()
        == plain.trace().lower().as_text()
        != ramped.trace(ramping=True).lower().as_text()
    )


def test_growth_that_needs_no_ramp_exports_at_once(finished_run, valid, tmp_path):
    robertax.export(finished_run[0], out=tmp_path / "small")
    assert robertax.grow(tmp_path / "small", layers=3, width=64, out=tmp_path / "run")["loss_after"] is None
    robertax.export(tmp_path / "run", out=tmp_path / "large")
    assert robertax.evaluate(tmp_path / "large", data=valid)["loss"] == pytest.approx(
        finished_run[1]["loss"], rel=1e-5
    )


def test_growing_is_repeatable_and_replaces_nothing(finished_run, widened, pretrain):
    (source, _), (out, result) = finished_run, widened
    before = snapshot(out), snapshot(source)
    assert robertax.grow(source, layers=2, width=48, out=out) == result
    for attempt, message in [
        (lambda: robertax.grow(source, layers=3, width=48, out=out), r"model.layers=2 \(not 3\)"),
        (lambda: robertax.grow(source, layers=2, out=source), "already holds a run"),
        (lambda: robertax.grow(source, layers=1, out=out), "already has 1 layers"),
        (lambda: pretrain(out), "pass it as --init"),
    ]:
        with pytest.raises(robertax.UserError, match=message):
            attempt()
    assert (snapshot(out), snapshot(source)) == before
