"""Each format_N/ was written by a release, and is never written again: users have folders like them."""

import json
import shutil
from pathlib import Path

import pytest

import robertax
from data_pipeline.documents.sentences import split_sentences
from data_pipeline.store import Store
from data_pipeline.tokenizers import Tokenizer
from robertax.training.run_folder import RunFolder
from tests.builders import read_metrics

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = Path(__file__).parent / "format_2"
FORMAT_3 = Path(__file__).parent / "format_3"
FORMAT_4 = Path(__file__).parent / "format_4"
FORMAT_5 = Path(__file__).parent / "format_5"
FORMAT_6 = Path(__file__).parent / "format_6"
FORMAT_7 = Path(__file__).parent / "format_7"


def test_a_store_of_format_1_gives_back_its_text():
    text = Tokenizer.load(FORMAT_1 / "store").decode(Store(FORMAT_1 / "store").tokens.tolist())
    assert text.split("</s>")[:-1] == (FORMAT_1 / "text.txt").read_text().splitlines()


def test_the_command_that_made_a_store_of_format_1_finds_it_finished(tmp_path):
    store = shutil.copytree(FORMAT_1 / "store", tmp_path / "store")
    prepared = robertax.prepare(FORMAT_1 / "text.txt", tokenizer=store, out=store)
    assert prepared["tokens"] == robertax.inspect(store, overrides={"data.length": 16})["tokens"]


def test_a_store_of_format_1_need_not_list_its_files(tmp_path):
    store = shutil.copytree(FORMAT_1 / "store", tmp_path / "store")
    manifest = json.loads((store / "robertax.json").read_text())
    del manifest["files"]
    (store / "robertax.json").write_text(json.dumps(manifest))
    prepared = robertax.prepare(FORMAT_1 / "text.txt", tokenizer=store, out=store)
    assert prepared["tokens"] + prepared["documents"] == len(Store(store).tokens)


def test_a_grow_that_finished_before_format_3_is_found_finished(tmp_path):
    model, out = robertax.export(FORMAT_1 / "run", out=tmp_path / "model")["out"], tmp_path / "grown"
    grown = robertax.grow(model, layers=2, out=out)
    manifest = json.loads((out / "robertax.json").read_text())
    del manifest["settings"]["data"]["text_rules"]
    (out / "robertax.json").write_text(json.dumps(manifest | {"format_version": 2}))
    assert robertax.grow(model, layers=2, out=out) == grown


def test_the_first_rules_cut_where_they_did():
    marked = "Acme Inc.| Ltd. met the|\nBoard on Jan.| 5.| No. 你好。“好。”|再见"
    assert "|".join(split_sentences(marked.replace("|", ""), "first rules")) == marked


def test_a_run_of_format_1_resumes_to_the_loss_that_it_had_unbroken(tmp_path, capsys):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    overrides = {"model.layers": 1, "model.width": 8, "model.dropout": 0.1, "data.length": 16}
    overrides |= {"train.batch_size": 8, "train.steps": 8, "optimizer.learning_rate": 0.05}
    result = robertax.pretrain("tiny", data=FORMAT_1 / "text.txt", out=run, overrides=overrides)
    assert "Resuming from step 4" in capsys.readouterr().err
    assert result["loss"] == pytest.approx(3.86619, abs=1e-4)
    assert RunFolder(run).settings.data.text_rules == 1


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


def test_a_bert_run_of_format_3_resumes_with_the_pairs_and_masks_that_it_had_unbroken(tmp_path, capsys):
    run = shutil.copytree(FORMAT_3 / "run", tmp_path / "run")
    overrides = {"model.layers": 1, "model.width": 8, "model.max_length": 32, "data.length": 32}
    overrides |= {"data.first_length": 16, "data.first_share": 0.25, "data.weights": "1,2"}
    overrides |= {"train.batch_size": 8, "train.steps": 8, "optimizer.learning_rate": 0.05}
    data = [FORMAT_3 / "a.txt", FORMAT_3 / "b.txt"]
    result = robertax.pretrain(
        "bert_base", data=data, out=run, overrides=overrides | {"masking.whole_words": 1}
    )
    assert "Resuming from step 4" in capsys.readouterr().err
    found = result["tokens"], result["loss"], result["next_sentence_loss"]
    assert found == pytest.approx((1444, 4.43128, 0.58854), abs=1e-4)


def test_a_fine_tuning_folder_of_format_4_predicts_and_resumes_to_the_loss_that_it_had_unbroken(
    tmp_path, capsys
):
    out = shutil.copytree(FORMAT_4 / "tuned", tmp_path / "tuned")
    (guesses,) = robertax.predict(out, "of a class")["predictions"]
    assert {guess["label"]: guess["probability"] for guess in guesses}["noun"] == pytest.approx(
        0.51600, abs=1e-4
    )
    overrides = {"task.epochs": 3, "train.batch_size": 8, "optimizer.learning_rate": 0.02}
    robertax.finetune(
        FORMAT_1 / "run", task="classify", data=FORMAT_4 / "labelled.jsonl", out=out, overrides=overrides
    )
    assert "Resuming from step 8" in capsys.readouterr().err
    last = read_metrics(out / "seed-0")[-1]
    assert (last["loss"], last["gradient_norm"]) == pytest.approx((0.69323, 0.05945), abs=1e-4)


def test_a_run_of_format_5_goes_on_from_its_place_in_the_rows_after_a_change_of_batch(tmp_path, capsys):
    run = shutil.copytree(FORMAT_5 / "run", tmp_path / "run")
    overrides = {"model.layers": 1, "model.width": 8, "model.dropout": 0.1, "data.length": 16}
    overrides |= {"train.batch_size": 16, "train.steps": 8, "optimizer.learning_rate": 0.05}
    result = robertax.pretrain("tiny", data=FORMAT_1 / "store", out=run, overrides=overrides)
    assert "Resuming from step 4" in capsys.readouterr().err
    assert (result["tokens"], result["loss"]) == pytest.approx((1532, 3.77368), abs=1e-4)


def test_a_sweep_with_runs_of_format_6_resumes_muon_in_the_middle_of_a_batch_ramp(tmp_path, capsys):
    out = shutil.copytree(FORMAT_6 / "sweep", tmp_path / "sweep")
    overrides = {"model.layers": 1, "model.width": 8, "data.length": 16, "optimizer.name": "muon"}
    overrides |= {"model.start": "neighbours", "model.start_bias": "frequencies", "optimizer.schedule": "wsd"}
    overrides |= {"train.first_batch_size": 8, "train.batch_size": 16, "train.batch_ramp": 0.5}
    options = {"data": FORMAT_1 / "store", "grid": {"optimizer.learning_rate": [1e4, 0.05]}, "out": out}
    lost, sound = robertax.sweep("tiny", overrides=overrides | {"train.tokens": 1536}, **options)["runs"]
    log = capsys.readouterr().err
    assert "1 of 2 runs are left" in log and "Resuming from step 2" in log
    assert (lost["status"], sound["tokens"], sound["loss"]) == (
        "diverged",
        1295,
        pytest.approx(3.39155, abs=1e-4),
    )
    assert read_metrics(out / sound["run"])[-1]["noise_scale"] == pytest.approx(123.9, rel=0.01)


def test_a_run_of_format_7_knows_its_objective_and_resumes_to_the_loss_that_it_had_unbroken(tmp_path, capsys):
    run = shutil.copytree(FORMAT_7 / "run", tmp_path / "run")
    overrides = {"model.layers": 1, "model.width": 8, "model.dropout": 0.1, "data.length": 16}
    overrides |= {"train.batch_size": 8, "train.steps": 8, "optimizer.learning_rate": 0.05}
    overrides["train.objective"] = f"{FORMAT_7}/objective.py:Squared"
    result = robertax.pretrain("tiny", data=FORMAT_1 / "text.txt", out=run, overrides=overrides)
    assert "Resuming from step 4" in capsys.readouterr().err
    assert result["loss"] == pytest.approx(3.87334, abs=1e-4)
