"""Saves that are cut short, fail, or are damaged afterwards."""

import json
import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest

import robertax
from data_pipeline.storage import files
from robertax.cli.main import main
from robertax.training import checkpoints, loop, restoring
from robertax.workflows.models import open_model
from tests.builders import SMALL, read_metrics, snapshot


def steps_in(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(folder):
    data = bytearray((file := largest_file(folder / "params")).read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a cut-off file": lambda folder: os.truncate(largest_file(folder / "optimizer"), 100),
    "half a copy": lambda folder: shutil.rmtree(folder / "progress"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_and_kept(pretrain, finished_run, stopped_run, capsys, damage):
    DAMAGE[damage](stopped_run / "checkpoints/7")
    before, found = snapshot(stopped_run / "checkpoints/7"), robertax.inspect(stopped_run)
    assert (found["last_good_checkpoint"], list(found["damaged"])) == (6, ["7"])
    assert pretrain(stopped_run) == finished_run[1]
    assert "checkpoints/7 cannot be read" in capsys.readouterr().err
    assert snapshot(stopped_run / "checkpoints/7.damaged") == before
    assert [record["step"] for record in read_metrics(stopped_run)] == [0, 2, 4, 6, 8, 10, 12]


def test_with_no_usable_checkpoint_the_run_stops_and_nothing_moves(pretrain, stopped_run):
    flip_a_bit(stopped_run / "checkpoints/7")
    assert open_model(stopped_run).step == 6
    flip_a_bit(stopped_run / "checkpoints/6")
    before = snapshot(stopped_run)
    with pytest.raises(robertax.UserError, match="no checkpoint that can be read"):
        pretrain(stopped_run)
    assert snapshot(stopped_run) == before


def test_a_finished_run_never_passes_for_an_earlier_step(finished_run, tmp_path):
    run = shutil.copytree(finished_run[0], tmp_path / "run")
    flip_a_bit(run / "checkpoints/12")
    with pytest.raises(robertax.UserError, match=r"checkpoints/12 cannot be read \(params/.* is changed"):
        robertax.export(run, out=tmp_path / "model")


def test_falling_back_into_the_first_length_phase_repeats_it(pretrain, tmp_path, stop_at):
    phases = {"data.first_length": 16, "data.first_share": 0.5, "checkpoint.every_steps": 5}
    stop_at(7, lambda: pretrain(tmp_path / "run", phases))
    for step in (6, 7):
        flip_a_bit(tmp_path / f"run/checkpoints/{step}")
    assert pretrain(tmp_path / "run", phases) == pretrain(tmp_path / "unbroken", phases)


def test_a_stop_between_length_phases_loses_no_validation(pretrain, tmp_path, stop_at):
    phases = {"data.first_length": 16, "data.first_share": 0.5}
    stop_at(6, lambda: pretrain(tmp_path, phases))
    pretrain(tmp_path, phases)
    assert [record["step"] for record in read_metrics(tmp_path) if "validation_loss" in record] == [0, 6, 12]


def test_missing_checkpoints_or_a_passing_read_error_change_nothing(
    pretrain, stopped_run, tmp_path, monkeypatch
):
    before = snapshot(stopped_run)
    with monkeypatch.context() as patch, pytest.raises(robertax.UserError, match="7 is whole, but"):
        patch.setattr(restoring, "_read", lambda *_: (None, "Too many open files"))
        pretrain(stopped_run)
    (stopped_run / "checkpoints").rename(tmp_path / "elsewhere")
    with pytest.raises(robertax.UserError, match="has lost its checkpoints"):
        pretrain(stopped_run)
    (tmp_path / "elsewhere").rename(stopped_run / "checkpoints")
    assert snapshot(stopped_run) == before


def test_what_kills_left_is_cleared_and_what_the_user_left_is_not(pretrain, finished_run, stopped_run):
    shelf = stopped_run / "checkpoints"
    for name in (files.SPARE, "9.orbax-checkpoint-tmp", "7-my-copy"):
        shutil.copytree(shelf / "7", shelf / name)
    (shelf / "99").mkdir()
    for folder in ("99", "6"):
        (shelf / folder / "notes.txt").write_text("mine")
    (shelf / "7").chmod(0o555)
    assert pretrain(stopped_run, {"checkpoint.keep": 1}) == finished_run[1]
    assert steps_in(stopped_run) == ["12", "6", "7", "7-my-copy", "99"]


@pytest.mark.parametrize("failing", [6, 12])
def test_a_failed_background_save_fails_the_run(pretrain, finished_run, tmp_path, monkeypatch, failing):
    def disk_full(path, progress):
        if progress["step"] == failing:
            raise OSError(28, "No space left on device")
        write_json(path, progress)

    write_json, saves = checkpoints.write_json, {"checkpoint.every_steps": 3, "checkpoint.keep": 1}
    monkeypatch.setattr(checkpoints, "write_json", disk_full)
    message = rf"checkpoints/{failing}: No space left.* 0.4 MB.*step {failing - 3} is the last good"
    with pytest.raises(robertax.UserError, match=message):
        pretrain(tmp_path, saves)
    assert steps_in(tmp_path) == [str(failing - 3)]
    assert "result" not in json.loads((tmp_path / "robertax.json").read_text())
    monkeypatch.undo()
    assert pretrain(tmp_path, saves) == finished_run[1]


@pytest.mark.parametrize("name", ["pretrain", "prepare", "export"])
def test_a_write_that_the_system_refuses_names_the_path_and_the_room_needed(
    name, corpus, valid, tokenizer_folder, finished_run, tmp_path, capsys
):
    """A limit on a file's size fails inside TensorStore and the rest as a full disk does."""
    text = ["--tokenizer", tokenizer_folder]
    robertax.prepare(valid, tokenizer=tokenizer_folder, out=tmp_path / "store")
    words = {
        "pretrain": ["tiny", "--data", tmp_path / "store", *(f"{k}={v}" for k, v in SMALL.items())],
        "prepare": [corpus, *text],
        "export": [finished_run[0]],
    }[name]
    words = list(map(str, [name, *words, "--out", tmp_path / "out"]))
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (50_000, 50_000))"
    script = f"{limit}; import sys; from robertax.cli.main import main; sys.exit(main({words}))"
    # The limit cuts off a compiled step too, which other tests must not meet.
    own_cache = os.environ | {"ROBERTAX_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-B", "-c", script]
    ended = subprocess.run(command, capture_output=True, text=True, env=own_cache)
    assert ended.returncode == 2 and "Traceback" not in ended.stderr
    assert f"{tmp_path}/out" in ended.stderr.splitlines()[-1] and "it needs about 0." in ended.stderr
    manifest = tmp_path / "out/robertax.json"
    assert not manifest.exists() or "result" not in json.loads(manifest.read_text())
    assert main(words) == 0


REFUSED_AGAIN_AND_AGAIN = """
import pathlib, resource, sys
import numpy as np
import robertax
from robertax.cli.main import main
from robertax.training.array_files import write_arrays

def save(**_):
    arrays = {f"array{n}": np.ones(2**14 if n % 2 else 8, np.float32) for n in range(80)}
    for attempt in range(30):
        try:
            write_arrays(pathlib.Path(sys.argv[1], str(attempt)), arrays)
        except ValueError:
            print("refused")
    raise robertax.UserError("the disk is full")

robertax.inspect = save
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
sys.exit(main(["inspect", sys.argv[1]]))
"""


def test_the_other_writes_that_fail_with_the_first_are_not_printed(tmp_path):
    """Only some saves have two arrays fail at one moment, so there are many saves."""
    command = [sys.executable, "-B", "-c", REFUSED_AGAIN_AND_AGAIN, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("refused\n" * 30, "robertax: error: the disk is full\n")


def test_weights_that_are_not_finite_are_never_saved(pretrain, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "learning_rate", lambda _, done: np.inf if done == 7 else 0.01)
    with pytest.raises(robertax.Diverged, match="not finite after step 8, so step 4 is the last good"):
        pretrain(tmp_path, {"checkpoint.every_steps": 4})
    assert steps_in(tmp_path) == ["4"]


def test_a_failed_logger_or_compile_cache_does_not_stop_training(corpus, valid, tokenizer_folder, tmp_path):
    (tmp_path / "file").touch()
    script = f"""
import robertax
from robertax.training.journal import Journal
write, calls = Journal._write, []
def flaky(*arguments):
    calls.append(1)
    if 4 < len(calls) < 12 or "tensorboard" in str(arguments[0]._path):
        raise OSError(5, "Input/output error")
    write(*arguments)
Journal._write = flaky
options = dict(data="{corpus}", tokenizer="{tokenizer_folder}", overrides={SMALL})
robertax.pretrain("tiny", out="{tmp_path}/run", **options)
"""
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "file/cache")}
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=variables)
    assert ended.returncode == 0 and ended.stderr.count("Warning: cannot write") == 2, ended.stderr
    assert [record["step"] for record in read_metrics(tmp_path / "run")] == [0, 2, 4, 6, 8, 10, 12]
