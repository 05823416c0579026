"""The job acts at the worst moment for a command that is reading its folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import robertax
from data_pipeline.storage import files
from robertax.training import array_files, best, shelf
from robertax.workflows import history
from robertax.workflows.models import open_model


@pytest.fixture
def after_first_call(monkeypatch):
    def arrange(owner, name, act):
        def call_and_act(*arguments):
            monkeypatch.undo()
            result = getattr(owner, name)(*arguments)
            act()
            return result

        monkeypatch.setattr(owner, name, call_and_act)

    return arrange


def saving_and_pruning(run, tmp_path):
    """Until it is called, the run has only step 6. After that it has only step 7."""
    (run / "checkpoints/7").rename(tmp_path / "7")

    def act():
        (tmp_path / "7").rename(run / "checkpoints/7")
        shelf.Shelf(run).prune(keep=[7])

    return act


MOMENTS = {"chosen": (shelf.Shelf, "steps"), "listed": (files, "_files_in"), "checked": (shelf, "checksums")}


@pytest.mark.parametrize("moment", [*MOMENTS, "opened"])
def test_a_model_is_read_from_the_newer_checkpoint_if_its_own_is_pruned(
    moment, stopped_run, after_first_call, tmp_path, capsys
):
    owner, name = MOMENTS.get(moment, (array_files, "_checkpointer"))
    after_first_call(owner, name, saving_and_pruning(stopped_run, tmp_path))
    assert open_model(stopped_run).step == 7
    assert "Warning" not in capsys.readouterr().err


def test_inspect_does_not_call_a_pruned_checkpoint_damaged(stopped_run, after_first_call, tmp_path):
    after_first_call(files, "_files_in", saving_and_pruning(stopped_run, tmp_path))
    found = robertax.inspect(stopped_run)
    assert (found["checkpoints"], found["last_good_checkpoint"], found["damaged"]) == ([7], 7, {})


def test_inspect_does_not_call_a_job_killed_that_has_just_stopped(stopped_run, after_first_call):
    manifest = json.loads(stopped := (file := stopped_run / "robertax.json").read_text())
    del manifest["starts"][-1]["exit_code"], manifest["starts"][-1]["ending"]
    file.write_text(json.dumps(manifest))
    after_first_call(history, "holder_of", lambda: file.write_text(stopped))
    assert "saved step 7" in robertax.inspect(stopped_run)["status"]


def test_a_tuned_model_has_the_score_of_its_own_weights(after_first_call, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "format_4/tuned/seed-0", tmp_path / "run")
    later = {name: value + 1 for name, value in load_file(run / best.BEST).items()}
    record = json.dumps(best.BestWeights(run).record() | {"step": 999})
    after_first_call(
        best.BestWeights, "record", lambda: save_file(later, run / best.BEST, {"record": record})
    )
    model = open_model(run, any_head=True)
    assert model.step == 999 and all(np.array_equal(model.params[name], later[name]) for name in later)
