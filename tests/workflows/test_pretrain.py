import json
import math
import shutil

import filelock
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import robertax
from robertax.training import validation
from robertax.training.trainer import Trainer
from robertax.workflows.models import open_model
from tests.builders import (
    SMALL,
    english,
    read_metrics,
    relative_error,
    snapshot,
    terminate_on_call,
    write_jsonl,
)


def test_a_run_learns_and_logs(finished_run):
    run, result = finished_run
    records = read_metrics(run)
    assert [record["step"] for record in records] == [0, 2, 4, 6, 8, 10, 12]
    assert [record["step"] for record in records if "validation_loss" in record] == [0, 6, 12]
    assert records[0]["validation_loss"] == pytest.approx(math.log(500), abs=0.05)
    assert result["loss"] == records[-1]["validation_loss"] < math.log(500) - 0.3
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert 0.5 < result["tokens"] / (12 * 16 * 32) < 1
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert records[1]["mfu"] is None
    for name in (
        "loss",
        "perplexity",
        "learning_rate",
        "gradient_norm",
        "tokens_per_second",
        "data_wait",
        "seconds_left",
    ):
        assert [event.value for event in board.Scalars(name)] == pytest.approx([r[name] for r in records[1:]])


def test_a_finished_run_does_no_work_even_if_its_text_moved(pretrain, finished_run, corpus, tmp_path):
    run, result = finished_run
    before = snapshot(run)
    assert pretrain(run, data=shutil.copy(corpus, tmp_path / "moved.jsonl")) == result
    assert snapshot(run) == before


def test_evaluate_agrees_with_the_run_at_any_batch_size_and_changes_nothing(finished_run, valid):
    run, result = finished_run
    before = snapshot(run)
    for overrides in ({}, {"train.microbatch_size": 3, "mesh.tensor": 2}):
        assert robertax.evaluate(run, data=valid, overrides=overrides)["loss"] == pytest.approx(
            result["loss"], rel=1e-6
        )
    assert snapshot(run) == before


def test_init_starts_from_the_model_and_validation_ignores_seed_rate_and_dropout(
    pretrain, finished_run, tmp_path
):
    run, result = finished_run
    changes = {"seed": 5, "masking.rate": 0.4, "model.dropout": 0.2, "train.steps": 2}
    pretrain(tmp_path, changes, init=run, tokenizer=None)
    assert read_metrics(tmp_path)[0]["validation_loss"] == pytest.approx(result["loss"], rel=1e-6)
    assert open_model(tmp_path).architecture.dropout == 0.2
    with pytest.raises(robertax.UserError, match=r"model.layers=3 cannot apply"):
        pretrain(tmp_path / "other", {"model.layers": 3}, init=run)


def test_text_alone_is_enough_and_a_profile_is_written(corpus, tmp_path):
    changes = {"model.vocab_size": 500, "debug.profile_start": 2, "train.steps": 6}
    assert robertax.pretrain("tiny", data=corpus, out=tmp_path, overrides=SMALL | changes)["step"] == 6
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_a_run_resumes_on_another_mesh_and_microbatch(pretrain, finished_run, stopped_run):
    result = pretrain(stopped_run, {"mesh.data": 2, "mesh.tensor": 2, "train.microbatch_size": 1})
    assert result == pytest.approx(finished_run[1], rel=1e-4)
    assert relative_error(open_model(stopped_run).params, open_model(finished_run[0]).params) < 1e-3


def test_a_signal_during_the_last_validation_loses_nothing(pretrain, finished_run, tmp_path, monkeypatch):
    terminate_on_call(monkeypatch, validation, "progress_bar", 3)
    with pytest.raises(robertax.Interrupted, match="saved step 12"):
        pretrain(tmp_path)
    assert pretrain(tmp_path) == finished_run[1]
    assert [record.keys() for record in read_metrics(tmp_path)] == [
        r.keys() for r in read_metrics(finished_run[0])
    ]


def test_a_resume_needs_neither_the_first_model_nor_the_metrics(
    pretrain, finished_run, tmp_path, monkeypatch
):
    model, run = shutil.copytree(finished_run[0], tmp_path / "model"), tmp_path / "run"
    unbroken = pretrain(tmp_path / "unbroken", init=model, tokenizer=model)
    terminate_on_call(monkeypatch, validation, "progress_bar", 3)
    with pytest.raises(robertax.Interrupted):
        pretrain(run, init=model, tokenizer=model)
    shutil.rmtree(model)
    first = read_metrics(run)[0]
    (run / "metrics.jsonl").write_text(json.dumps(first) + "\n\0\0\n")
    assert pretrain(run, init=model, tokenizer=model)["loss"] == unbroken["loss"]


def test_a_run_that_exploded_is_no_success(pretrain, tmp_path, capsys):
    with pytest.raises(robertax.Diverged, match="the mean loss rose"):
        pretrain(tmp_path, {"optimizer.learning_rate": 100})
    with pytest.raises(robertax.Diverged, match="perplexity is not finite"):
        pretrain(tmp_path, {"optimizer.learning_rate": 100, "guard.spike": None})
    assert "worse than guessing" in capsys.readouterr().err


def test_a_changed_run_is_refused_with_the_difference(pretrain, stopped_run, tmp_path):
    before = snapshot(stopped_run)
    with pytest.raises(robertax.UserError, match=r"optimizer.learning_rate=0.01 \(not 0.5\)"):
        pretrain(stopped_run, {"optimizer.learning_rate": 0.5})
    with pytest.raises(robertax.UserError, match="different --data"):
        pretrain(stopped_run, data=write_jsonl(tmp_path / "other.jsonl", english()[:299]))
    with filelock.FileLock(stopped_run / ".robertax-lock"), pytest.raises(robertax.UserError, match="in use"):
        pretrain(stopped_run)
    assert snapshot(stopped_run) == before


def test_saves_by_the_clock_keep_only_the_newest(pretrain, tmp_path):
    pretrain(tmp_path, {"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 2, "train.steps": 4})
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["3", "4"]


def test_a_diverging_run_stops_and_debug_nans_names_the_layer(pretrain, finished_run, tmp_path):
    robertax.export(finished_run[0], out=tmp_path / "model")
    weights = load_file(tmp_path / "model/model.safetensors")
    weights["roberta.encoder.layer.0.intermediate.dense.weight"][:] = np.float32(3e38)
    save_file(weights, tmp_path / "model/model.safetensors")
    with pytest.raises(robertax.Diverged, match="10 steps in a row"):
        pretrain(tmp_path / "a", init=tmp_path / "model")
    with pytest.raises(robertax.Diverged, match=r"step 1 is not finite: .*in layers.0.up \(products.py"):
        pretrain(tmp_path / "b", {"debug.nans": True}, init=tmp_path / "model")


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        ({"train.step": 5}, {}, r"no setting train.step: did you mean train.steps"),
        ({"train.batch_size": 12}, {}, r"train.batch_size=12 does not divide among 8 devices: try 8 or 16"),
        (
            {"train.batch_size": 24, "train.microbatch_size": 2},
            {},
            r"microbatch_size=2 does not divide the 3 rows",
        ),
        ({"model.vocab_size": 499}, {}, r"500 entries.*model.vocab_size=499"),
        ({"model.max_length": 16}, {}, r"data.length=32 is more than model.max_length=16"),
        ({"model.heads": 5}, {}, r"model.heads=5 must divide model.width=32"),
        ({}, {"data": "/no/such/corpus"}, r"/no/such/corpus: no such file"),
        ({}, {"data": "s3://bucket/corpus"}, r"the only buckets are gs://"),
        ({"data.train": "other"}, {}, r"data.train is given both"),
        ({}, {"data": None}, r"pass --data"),
        ({}, {"init": "/no/such/model"}, r"/no/such/model: no such folder"),
    ],
)
def test_a_mistake_is_reported_before_anything_compiles(
    pretrain, tmp_path, monkeypatch, overrides, arguments, message
):
    monkeypatch.delattr(Trainer, "compile")
    with pytest.raises(robertax.UserError, match=message):
        pretrain(tmp_path / "run", overrides, **arguments)
    assert not (tmp_path / "run").exists()


def test_another_tokenizer_of_the_same_size_is_refused(pretrain, finished_run, corpus, valid, tmp_path):
    assert robertax.tokenizer(valid, vocab_size=500, out=tmp_path / "other")["vocab_size"] == 500
    robertax.prepare(corpus, tokenizer=tmp_path / "other", out=tmp_path / "store")
    with pytest.raises(robertax.UserError, match="prepared with another tokenizer"):
        pretrain(tmp_path / "run", data=tmp_path / "store")
    with pytest.raises(robertax.UserError, match="not the tokenizer of the --init model"):
        pretrain(tmp_path / "run", tokenizer=tmp_path / "other", init=finished_run[0])


def test_a_file_that_looks_held_out_is_named_if_it_is_trained_on(pretrain, corpus, valid, tmp_path, capsys):
    pretrain(tmp_path, {"train.steps": 1}, data=[corpus, valid], valid=None)
    assert f"Training on {valid} too" in capsys.readouterr().err
