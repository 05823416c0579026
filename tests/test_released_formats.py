"""format_1/ was written by the first release, and is never written again: users have folders like it."""

import shutil
from pathlib import Path

import pytest

import robertax
from data_pipeline.store import Store
from data_pipeline.tokenizers import Tokenizer

FORMAT_1 = Path(__file__).parent / "format_1"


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
