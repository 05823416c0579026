"""Each format_N/ was written by a release, and is never written again: users have folders like them."""

import shutil
from pathlib import Path

import pytest

import robertax
from data_pipeline.store import Store
from data_pipeline.tokenizers import Tokenizer

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = Path(__file__).parent / "format_2"


def test_a_store_of_format_1_gives_back_its_text():
    text = Tokenizer.load(FORMAT_1 / "store").decode(Store(FORMAT_1 / "store").tokens.tolist())
    assert text.split("</s>")[:-1] == (FORMAT_1 / "text.txt").read_text().splitlines()


def test_a_run_of_format_1_resumes_to_the_loss_that_it_had_unbroken(tmp_path, capsys):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    overrides = {"model.layers": 1, "model.width": 8, "model.dropout": 0.1, "data.length": 16}
    overrides |= {"train.batch_size": 8, "train.steps": 8, "optimizer.learning_rate": 0.05}
    result = robertax.pretrain("tiny", data=FORMAT_1 / "store", out=run, overrides=overrides)
    assert "Resuming from step 4" in capsys.readouterr().err
    assert result["loss"] == pytest.approx(3.86619, abs=1e-4)


def test_a_lifelong_run_with_stages_of_format_2_resumes_from_mid_ramp(tmp_path, capsys):
    run = shutil.copytree(FORMAT_2 / "lifelong", tmp_path / "run")
    overrides = {"model.width": 8, "model.heads": 2, "model.dropout": 0.1, "data.length": 16}
    overrides |= {"train.batch_size": 8, "train.steps": 8, "optimizer.learning_rate": 0.05}
    overrides |= {
        "growth.width": 4,
        "growth.ramp": 0.75,
        "lifelong.stage_lengths": 1,
        "lifelong.memory_tokens": 60,
    }
    domains = {"old": "gone", "new": FORMAT_2 / "new.txt"}
    last = robertax.lifelong("lifelong_tiny", domain=domains, out=run, overrides=overrides)["stages"][-1]
    assert "Resuming from step 3" in capsys.readouterr().err
    assert last["perplexities"] == pytest.approx({"old": 41.8608, "new": 56.7688}, rel=1e-3)
