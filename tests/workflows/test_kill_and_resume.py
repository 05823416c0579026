import os
import signal
import subprocess
import sys
import time

import numpy as np

from robertax.workflows.models import open_model
from tests.builders import SMALL, english, read_metrics, write_jsonl

TIMELESS = ("step", "loss", "gradient_norm", "learning_rate", "tokens", "validation_loss")
SETTINGS = SMALL | {
    "model.dropout": 0.1,
    "model.attention_dropout": 0.1,
    "train.steps": 400,
    "train.microbatch_size": 8,
    "checkpoint.every_steps": 35,
    "checkpoint.keep": 2,
    "validation.every_steps": 100,
    "log.every_steps": 1,
}


def test_a_run_killed_three_times_equals_an_unbroken_one_bit_for_bit(tmp_path, tokenizer_folder):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", english()[:60])  # An epoch is about twenty steps.

    def start(run):
        command = [
            sys.executable,
            "-m",
            "robertax",
            "pretrain",
            "tiny",
            "--data",
            corpus,
            "--out",
            tmp_path / run,
        ]
        command += ["--tokenizer", tokenizer_folder, *(f"{key}={value}" for key, value in SETTINGS.items())]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)

    def run_until(step, number=None):
        with start("broken") as process:
            for line in process.stderr:
                if line.startswith(f"step {step} "):
                    break
            # For a kill -9, wait until a save is under way.
            while number == signal.SIGKILL and process.poll() is None:
                if list(tmp_path.glob("broken/checkpoints/*tmp*")):
                    break
                time.sleep(0.001)
            process.send_signal(number)
            assert "Traceback" not in process.stderr.read()
        return process.returncode

    def finish(run):
        with start(run) as process:
            log = process.stderr.read()
        assert process.returncode == 0, log
        return open_model(tmp_path / run).params, [
            [r.get(key) for key in TIMELESS] for r in read_metrics(tmp_path / run)
        ]

    expected_params, expected_metrics = finish("unbroken")
    assert run_until(20, signal.SIGTERM) == 75
    assert run_until(139, signal.SIGKILL) == -signal.SIGKILL
    assert run_until(220, signal.SIGINT) == 75
    params, metrics = finish("broken")
    assert metrics == expected_metrics
    for name, value in expected_params.items():
        np.testing.assert_array_equal(params[name], value)
