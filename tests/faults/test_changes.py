"""A run that is resumed with other settings, other data or a second job, or whose loss goes wrong."""

import json
import os
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

import robertax
from data_pipeline.order import Shuffled
from data_pipeline.storage.locks import lock
from robertax import pacing
from robertax.cli.main import main
from robertax.recipes import load_settings
from robertax.training import loop, state
from robertax.training.progress import Progress
from robertax.training.trainer import Trainer
from tests.builders import english, read_metrics, snapshot, write_jsonl

ACCEPT = {"resume.accept_changes": True}


@pytest.fixture
def first_rows(monkeypatch):
    """The number of each step's first row."""
    found, read = {}, Shuffled.__call__

    def reading(self, step, places):
        found[step] = step * self.size + self.shift
        return read(self, step, places)

    monkeypatch.setattr(Shuffled, "__call__", reading)
    return found


def test_a_new_rate_schedule_or_batch_needs_a_flag_and_is_recorded(pretrain, stopped_run, first_rows):
    changes = {"optimizer.learning_rate": 0.5e-2, "train.steps": 10, "train.batch_size": 24}
    before = snapshot(stopped_run)
    with pytest.raises(robertax.UserError, match=r"train.steps=12 \(not 10\).*resume.accept_changes=true"):
        pretrain(stopped_run, changes)
    for refused, message in [
        ({"model.layers": 2}, "model.layers=1"),
        ({"train.steps": 5}, "less than the 7"),
    ]:
        with pytest.raises(robertax.UserError, match=message):
            pretrain(stopped_run, changes | ACCEPT | refused)
    assert snapshot(stopped_run) == before
    assert pretrain(stopped_run, changes | ACCEPT)["step"] == 10
    assert read_metrics(stopped_run)[-1]["learning_rate"] == pytest.approx(0.5e-2 / 9)
    assert [first_rows[step] for step in (7, 8)] == [7 * 16, 7 * 16 + 24]  # No row twice, and none lost.
    recorded = {"step": 7, "setting": "train.batch_size", "before": 16, "after": 24}
    assert recorded in robertax.inspect(stopped_run)["changes"]
    with pytest.raises(robertax.UserError, match="choose a new --out"):  # It has finished.
        pretrain(stopped_run, changes | ACCEPT | {"train.steps": 20})


def test_fewer_devices_accumulate_more_and_say_so(pretrain, finished_run, stopped_run, monkeypatch, capsys):
    devices = jax.devices()
    monkeypatch.setattr(jax, "devices", lambda: devices[:3])
    with pytest.raises(robertax.UserError, match="16 does not divide among 3 devices: try 15 or 18"):
        pretrain(stopped_run)
    monkeypatch.setattr(jax, "devices", lambda: devices[:1])
    assert pretrain(stopped_run, {"train.microbatch_size": 2}) == pytest.approx(finished_run[1], rel=1e-5)
    log = capsys.readouterr().err
    assert "8 x 2 rows" in log and "was 8, and is now 1" in log and "dropout stay the same" in log


def test_changed_text_a_changed_store_or_tokenizer_is_named(pretrain, tokenizer_folder, tmp_path, stop_at):
    (text := tmp_path / "text").mkdir()
    for name, first in [("a", 0), ("b", 50), ("c", 100)]:
        write_jsonl(text / f"{name}.jsonl", english()[first : first + 50])
    robertax.prepare(
        (text / "c.jsonl").rename(tmp_path / "c.jsonl"), tokenizer=tokenizer_folder, out=tmp_path / "store"
    )
    run, data = tmp_path / "run", [text, tmp_path / "store"]
    stop_at(2, lambda: pretrain(run, data=data))
    for file, message in [
        (text / "b.jsonl", r"different --data \(.*text/b.jsonl has changed"),
        (tmp_path / "store/tokens.bin", "store/tokens.bin has changed since it was prepared"),
        (run / "tokenizer.json", "run/tokenizer.json has changed"),
    ]:
        original = file.read_bytes()
        swapped = b"\5\0" + original[2:] if file.suffix == ".bin" else original.replace(b" the ", b" THE ")
        if file.suffix == ".json":
            definition = json.loads(original)
            definition["model"]["merges"].pop()
            swapped = json.dumps(definition).encode()
        file.write_bytes(swapped)
        with pytest.raises(robertax.UserError, match=message):
            pretrain(run, data=data)
        file.write_bytes(original)
    assert pretrain(run, data=[shutil.move(path, f"{path}-moved") for path in data])["step"] == 12


def test_a_second_job_is_told_who_holds_the_folder(pretrain, stopped_run, capsys):
    release = lock(stopped_run)
    with pytest.raises(robertax.UserError, match=f"in use by process {os.getpid()} on "):
        pretrain(stopped_run)
    assert robertax.inspect(stopped_run)["status"].startswith(f"running, in process {os.getpid()}")
    release()
    assert main(["inspect", str(stopped_run), "--rows", "0"]) == 0
    shown = capsys.readouterr().out
    assert "last good checkpoint: 7" in shown and "saved step 7 and stopped" in shown
    pretrain(stopped_run)
    found = robertax.inspect(stopped_run)
    assert (found["status"], found["restarts"], found["checkpoints"]) == ("finished", 1, [6, 7, 12])


def test_a_step_that_is_not_finite_is_skipped_with_its_rows_and_several_stop_the_run(
    pretrain, tmp_path, monkeypatch, capsys
):
    def poisoned(self, done):
        def step(state, *arguments):
            calls.append(1)
            state, outcome = plain(state, *arguments)
            return state, outcome | {"sound": np.bool_(len(calls) not in (3, 8, 9, 10))}

        plain, calls = step_function(self, done), []
        return step

    step_function = Trainer.step_function
    monkeypatch.setattr(Trainer, "step_function", poisoned)
    with pytest.raises(robertax.Diverged, match=r"3 steps in a row, up to step 10.*resume.from_step=6"):
        pretrain(tmp_path, {"guard.bad_steps": 3})
    assert "step 3  skipped, as it is not finite on rows 32 to 47" in capsys.readouterr().err


def test_an_explosion_is_flagged_keeps_a_checkpoint_and_is_rolled_back_once(
    pretrain, tmp_path, monkeypatch, capsys, stop_at, first_rows
):
    long = {"train.steps": 100, "checkpoint.every_steps": 10, "checkpoint.keep": 2, "guard.spike_steps": 35}
    long |= {"validation.every_steps": 100, "optimizer.learning_rate": 0.002}
    with monkeypatch.context() as patch, pytest.raises(robertax.Diverged, match=r"resume.from_step=50 "):
        patch.setattr(loop, "learning_rate", lambda _, done: 2 if done > 50 else 0.002)
        pretrain(tmp_path, long)
    assert "Warning: the mean loss rose" in capsys.readouterr().err
    found = robertax.inspect(tmp_path)
    assert found["checkpoints"] == [50, 70, 80] and found["status"].startswith("diverged")
    with pytest.raises(robertax.UserError, match=r"from_step=60 is no checkpoint.*\[50, 70, 80\]"):
        pretrain(tmp_path, long | {"resume.from_step": 60})

    back = long | ACCEPT | {"resume.from_step": 50, "resume.skip_steps": 5, "optimizer.learning_rate": 0.001}
    stop_at(3, lambda: pretrain(tmp_path, back))
    assert pretrain(tmp_path, back)["loss"] < 6
    assert "Resuming from step 53" in capsys.readouterr().err
    assert (first_rows[50], first_rows[99]) == (55 * 16, 104 * 16)
    assert [record["step"] for record in read_metrics(tmp_path)] == list(range(0, 101, 2))
    assert (tmp_path / "checkpoints/80.abandoned").is_dir()


@pytest.mark.parametrize(
    ("size", "losses", "is_spike"),
    [
        (1, lambda n: 3 + 3 * np.random.default_rng(n).standard_normal(), False),
        (256, lambda n: 1 + 4 * n / 2000, False),  # Ever more rows of a harder domain.
        (256, lambda n: 3 + 6 * (n == 1000), False),
        (256, lambda n: 3 + 3 * np.clip((n - 1000) / 200, 0, 1), True),
        (256, lambda n: 7 + 40 * (n > 1), True),
        (256, lambda n: 1.8 if n <= 5 else 7.5, True),  # A good model is ruined at once.
    ],
)
def test_noise_drift_and_one_hard_batch_are_no_spike(size, losses, is_spike):
    settings, progress = load_settings("tiny", {"train.batch_size": size, "train.steps": 2000}), Progress()
    for step in range(1, 2001):
        progress = replace(progress, step=step).watching(losses(step), settings)
    assert bool(progress.spikes) == is_spike


def test_the_higher_loss_of_a_second_length_phase_is_no_spike():
    settings, progress = load_settings("bert_base", {"train.steps": 2000}), Progress()
    for step in range(1, 2001):
        progress = replace(progress, step=step).watching(
            2 + 3 * (step > 1800), pacing.at_step(settings, step)
        )
    assert not progress.spikes


def test_each_new_rollback_is_done_and_a_damaged_or_absent_target_is_refused(
    pretrain, stopped_run, tmp_path, stop_at, capsys, first_rows
):
    for rate in (0.005, 0.001):
        back = ACCEPT | {"resume.from_step": 6, "resume.skip_steps": 2, "optimizer.learning_rate": rate}
        stop_at(2, lambda back=back: pretrain(stopped_run, back))
        assert "Resuming from step 6" in capsys.readouterr().err and first_rows[6] == 8 * 16
    (stopped_run / "checkpoints/6/params/_METADATA").unlink()
    with pytest.raises(robertax.UserError, match="from_step=6 cannot be read"):
        pretrain(stopped_run, back | {"resume.skip_steps": 3})
    assert (stopped_run / "checkpoints/8").is_dir()
    with pytest.raises(robertax.UserError, match="holds none"):
        pretrain(tmp_path / "new", back)


def test_running_out_of_memory_in_growth_is_a_users_error_and_the_stage_before_survives(
    lifelong, tmp_path, monkeypatch
):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    lifelong(tmp_path, "a")
    before = snapshot(tmp_path / "stages/1-a")
    with monkeypatch.context() as patch, pytest.raises(robertax.UserError, match=r"train.microbatch_size=1"):
        patch.setattr(state, "grow_params", exhausted)
        lifelong(tmp_path, "ab")
    assert snapshot(tmp_path / "stages/1-a") == before
    assert "does not fit" in robertax.inspect(tmp_path, rows=0)["status"]
    last = lifelong(tmp_path, "ab", {"train.microbatch_size": 1})["stages"][-1]
    assert (last["layers"], last["width"]) == (2, 40)
    with pytest.raises(robertax.UserError, match="can change only for a new --domain"):
        lifelong(tmp_path, "ab", ACCEPT | {"optimizer.learning_rate": 0.1})
