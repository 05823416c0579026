import csv
import json
import math
import shutil

import numpy as np
import pytest

import robertax
from robertax.cli.main import main
from robertax.cli.printing import readable
from robertax.continual import learning
from robertax.continual.memory import StoredRows
from robertax.training import loop, state
from robertax.training.checkpoints import Checkpoints
from robertax.training.trainer import Trainer
from robertax.workflows import lifelong as workflow
from robertax.workflows.models import open_model
from tests.builders import GROWING, english, read_metrics, snapshot, terminate_on_call, write_jsonl

PUBLISHED = {"growth.method": "elle", "model.dropout": 0.1}


@pytest.fixture(scope="module")
def three_stages(lifelong, tmp_path_factory):
    out = tmp_path_factory.mktemp("lifelong")
    return out, lifelong(out, "abc")


def test_the_stages_grow_without_a_jump_and_report_ap_and_ap_plus(three_stages):
    run, result = three_stages
    a, b, c = result["stages"]
    assert [(s["domain"], s["layers"], s["width"]) for s in (a, b, c)] == [
        ("a", 1, 32),
        ("b", 2, 40),
        ("c", 2, 40),
    ]
    now = c["perplexities"]
    assert c["average_perplexity"] == pytest.approx((now["a"] * now["b"] * now["c"]) ** (1 / 3))
    rises = (now["a"] - a["perplexities"]["a"], now["b"] - b["perplexities"]["b"])
    assert c["average_increased_perplexity"] == pytest.approx(sum(rises) / 2)
    assert a["average_increased_perplexity"] is None

    records = read_metrics(run / "stages/2-b")
    # The new prompt is one more token, to which so young a model still gives some probability.
    assert records[0]["perplexity/a"] == pytest.approx(a["perplexities"]["a"], rel=2e-3)
    assert [r["learning_rate"] for r in records[1:]] == [
        r["learning_rate"] for r in read_metrics(run / "stages/1-a")[1:]
    ]
    assert records[-1]["perplexity/b"] < records[0]["perplexity/b"] / 2
    with (run / "perplexity.csv").open() as file:
        table = list(csv.DictReader(file))
    assert [int(row["step"]) for row in table] == [0, 6, 12, 12, 18, 24, 24, 30, 36]
    assert float(table[-1]["perplexity/c"]) == now["c"]
    assert (run / "perplexity.png").read_bytes().startswith(b"\x89PNG")


def test_a_domain_added_after_the_old_text_is_gone_gives_the_same_run(
    lifelong, three_stages, domains, tmp_path, monkeypatch
):
    texts = {name: shutil.copy(path, tmp_path) for name, path in domains.items()}
    lifelong(tmp_path / "run", "", domain={name: texts[name] for name in "ab"})
    before = snapshot(tmp_path / "run/stages")
    for name in "ab":
        (tmp_path / f"{name}.jsonl").unlink()
    monkeypatch.setenv("ROBERTAX_CACHE", str(tmp_path / "empty cache"))
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert lifelong(moved, "", domain=texts)["stages"] == three_stages[1]["stages"]
    assert before.items() <= snapshot(moved / "stages").items()


def test_a_finished_run_does_no_work_and_prints_its_table(three_stages, domains, capsys, monkeypatch):
    run, before = three_stages[0], snapshot(three_stages[0])
    monkeypatch.delattr(Trainer, "compile")
    words = ["lifelong", "lifelong_tiny", "--out", str(run), *(f"{k}={v}" for k, v in GROWING.items())]
    words += [word for name, path in domains.items() for word in ("--domain", f"{name}={path}")]
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == three_stages[1]
    assert main(words) == 0
    assert capsys.readouterr().out.split()[:7] == ["After", "Shape", "a", "b", "c", "AP", "AP+"]
    assert snapshot(run) == before


@pytest.mark.parametrize("overrides", [{"lifelong.recovery": True}, PUBLISHED])
def test_stopping_or_dying_anywhere_changes_nothing(lifelong, tmp_path, monkeypatch, overrides):
    def die(*_, **__):
        raise KeyboardInterrupt

    def go_on_until(fault):
        with pytest.raises(fault):
            lifelong(tmp_path / "broken", "ab", overrides)
        monkeypatch.undo()

    expected = lifelong(tmp_path / "unbroken", "ab", overrides)
    terminate_on_call(monkeypatch, Checkpoints, "close", 1)  # Too late to stop the first stage.
    go_on_until(robertax.Interrupted)
    assert not (tmp_path / "broken/stages/2-b.recovery").exists()
    monkeypatch.setattr(state, "grow_params", die)
    go_on_until(KeyboardInterrupt)
    terminate_on_call(monkeypatch, loop, "learning_rate", 1)  # In the recovery, and in mid-ramp.
    go_on_until(robertax.Interrupted)
    monkeypatch.setattr(learning.StageRunner, "_recovered", die)
    go_on_until(KeyboardInterrupt)
    terminate_on_call(monkeypatch, loop, "learning_rate", 5)
    go_on_until(robertax.Interrupted)
    monkeypatch.setattr(workflow, "draw", die)
    go_on_until(KeyboardInterrupt)
    assert lifelong(tmp_path / "broken", "ab", overrides)["stages"] == expected["stages"]
    assert open_model(tmp_path / "broken").fingerprint == open_model(tmp_path / "unbroken").fingerprint
    # Three steps of recovery, on the schedule of a stage of twelve.
    assert read_metrics(tmp_path / "broken/stages/2-b.recovery")[-1]["learning_rate"] == pytest.approx(
        0.01 * 10 / 11
    )


def test_each_baseline_forgets_less_than_naive_training(lifelong, tmp_path, domains):
    common = {"train.steps": 40, "validation.every_steps": 40, "checkpoint.every_steps": 40}
    lifelong(tmp_path / "first", "a", common | {"lifelong.method": "naive"})
    forgetting = {}
    for method, strength in {"naive": None, "replay": None, "distill": None, "ewc": 30, "mas": 10}.items():
        start = {"init": tmp_path / "first", "known": {"a": domains["a"]}}
        (stage,) = lifelong(
            tmp_path / method,
            "b",
            common | {"lifelong.method": method, "lifelong.strength": strength},
            **start,
        )["stages"]
        assert (stage["layers"], stage["width"]) == (1, 32)
        forgetting[method] = stage["average_increased_perplexity"]
    naive = forgetting.pop("naive")
    assert 0 < max(forgetting.values()) < naive / 2
    assert forgetting["distill"] < forgetting["replay"]


def test_a_run_from_a_model_grows_at_once_and_outlives_it(lifelong, finished_run, domains, tmp_path):
    model = robertax.export(finished_run[0], out=tmp_path / "model")["out"]
    start = {"init": model, "known": [f"old={domains['a']}"], "valid": {"old": domains["c"]}}
    then = robertax.evaluate(
        model, data=domains["c"], overrides={"data.length": 31, "validation.max_rows": 256}
    )["perplexity"]
    (stage,) = (result := lifelong(tmp_path / "run", "b", **start))["stages"]
    assert result["start"] == {
        "layers": 1,
        "width": 32,
        "perplexities": {"old": pytest.approx(then, abs=0.01)},
    }
    assert readable(result, []).splitlines()[1].split()[:4] == ["--init", "1", "x", "32"]
    assert (stage["layers"], stage["width"]) == (2, 40)
    assert stage["average_increased_perplexity"] == pytest.approx(
        stage["perplexities"]["old"] - then, abs=0.01
    )
    shutil.rmtree(model)
    later = write_jsonl(tmp_path / "later.jsonl", english()[200:300])
    assert lifelong(tmp_path / "run", "", domain={"b": "gone", "d": later}, **start)["stages"][0] == stage


@pytest.mark.parametrize(("rate", "is_harmed"), [(1e-4, False), (0.5, True)])
def test_a_stage_that_harms_its_own_domain_is_flagged(
    lifelong, finished_run, tmp_path, capsys, rate, is_harmed
):
    overrides = {"optimizer.learning_rate": rate, "train.steps": 2, "growth.width": 0, "growth.layers": 0}
    lifelong(tmp_path, "a", overrides, init=finished_run[0])
    assert ("raised the perplexity of its own domain, a," in capsys.readouterr().err) == is_harmed


def test_evaluate_applies_the_domains_prompt(three_stages, domains):
    run, result = three_stages
    kept = robertax.evaluate(run, domain="b")
    assert kept["perplexity"] == pytest.approx(result["stages"][-1]["perplexities"]["b"], rel=1e-5)
    losses = [robertax.evaluate(run, data=domains["b"], domain=name)["loss"] for name in "ab"]
    assert losses[0] != losses[1]
    with pytest.raises(robertax.UserError, match="no domain bio: it knows a, b, c"):
        robertax.export(run, domain="bio", out=run.parent / "never")


def test_the_memory_is_training_text_that_no_domain_scores(lifelong, tokenizer, tmp_path):
    def marked(word, count):
        return [f"{word} {text[:60]}" for text in english()[:count]]

    a = write_jsonl(tmp_path / "a.jsonl", marked("plain", 100) + marked("QQQ", 20))
    b = write_jsonl(tmp_path / "b.jsonl", marked("other", 100) + marked("QQQ", 20))
    valid = {
        "a": write_jsonl(tmp_path / "valid.jsonl", marked("QQQ", 20)),
        "b": write_jsonl(tmp_path / "v.jsonl", english()[:9]),
    }
    lifelong(tmp_path / "run", "", {"lifelong.method": "replay"}, domain={"a": a, "b": b}, valid=valid)
    for name in "ab":
        memory = StoredRows(tmp_path / "run/domains" / name, "memory")
        tokens, lengths = memory.read(np.arange(len(memory)))
        assert 1000 <= lengths.sum() < 1000 + 31
        assert "QQQ" not in tokenizer.decode(tokens.ravel().tolist())


def test_a_domain_scores_nothing_that_an_earlier_one_trained_on(lifelong, tokenizer, tmp_path):
    old, new = [f"QQQ {text[:60]}" for text in english()[:100]], english()[100:200]
    texts = {
        name: write_jsonl(tmp_path / f"{name}.jsonl", some) for name, some in [("a", old), ("b", old + new)]
    }
    valid = {"a": write_jsonl(tmp_path / "va.jsonl", english()[200:205]), "b": texts["a"]}
    settings = {"lifelong.method": "replay"}
    with pytest.raises(robertax.UserError, match="domain b: earlier domains train on all of its validation"):
        lifelong(tmp_path / "run", "", settings, domain=texts, valid=valid)
    valid["b"] = write_jsonl(tmp_path / "vb.jsonl", old[:20] + new[:5])
    lifelong(tmp_path / "run", "", settings, domain=texts, valid=valid)
    scored = StoredRows(tmp_path / "run/domains/b", "validation")
    assert "QQQ" not in tokenizer.decode(scored.read(np.arange(len(scored)))[0].ravel().tolist())


def test_pretraining_goes_on_with_a_prompt_which_its_export_keeps(three_stages, domains, tmp_path):
    robertax.export(three_stages[0], domain="b", out=tmp_path / "for-b")
    robertax.grow(tmp_path / "for-b", width=48, out=tmp_path / "grown")
    with pytest.raises(robertax.UserError, match="--domain b --data TEXT"):
        robertax.export(tmp_path / "grown", out=tmp_path / "never")
    arguments = {
        "init": tmp_path / "grown",
        "data": domains["b"],
        "valid": domains["c"],
        "out": tmp_path / "run",
    }
    short = {"train.steps": 4, "data.length": 32}
    result = robertax.pretrain("finish_ramp", **arguments, overrides=short)
    assert robertax.pretrain("finish_ramp", **arguments, domain="b", overrides=short) == result
    expected = robertax.evaluate(
        three_stages[0], domain="b", data=domains["c"], overrides={"validation.max_rows": 256}
    )
    assert read_metrics(tmp_path / "run")[0]["validation_loss"] == pytest.approx(expected["loss"], rel=1e-6)
    robertax.export(tmp_path / "run", out=tmp_path / "model")
    assert open_model(tmp_path / "model").domain == "b"
    card = (tmp_path / "for-b/README.md").read_text()
    assert "| started from | random weights |\n| domains, in order | a, b, c |" in card


def test_gpt_learns_through_the_stages(lifelong, tmp_path):
    first, second = lifelong(tmp_path, "ab", {"model.family": "gpt2", "optimizer.schedule": "inverse-sqrt"})[
        "stages"
    ]
    assert read_metrics(tmp_path / "stages/2-b")[0]["perplexity/a"] == pytest.approx(
        first["average_perplexity"], rel=0.01
    )
    assert math.log(second["perplexities"]["b"]) < math.log(500) - 2


@pytest.mark.parametrize(
    ("names", "overrides", "message"),
    [
        ("acb", {}, "started with --domain a=... --domain b=... --domain c=..."),
        ("ab", {}, "add any new --domain at the end"),
        ("abc", {"lifelong.replay": 0.2}, r"lifelong.replay=0.1 \(not 0.2\)"),
        ("abc", {"growth.layers": 1}, "3-c was started with 2 layers of width 40 for 12 steps, not 3 layers"),
    ],
)
def test_going_on_as_another_run_is_refused(lifelong, three_stages, names, overrides, message):
    before = snapshot(three_stages[0])
    with pytest.raises(robertax.UserError, match=message):
        lifelong(three_stages[0], names, overrides)
    assert snapshot(three_stages[0]) == before


def test_other_text_under_a_finished_name_is_refused(lifelong, three_stages, domains):
    with pytest.raises(robertax.UserError, match="different text for b"):
        lifelong(three_stages[0], "", domain=domains | {"b": domains["c"]})


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({}, {"growth.width": "8,4"}, "stage 3, c: a width of 44 is not a whole number"),
        ({}, {"mesh.tensor": 2}, "mesh.tensor=2 must divide model.heads=5"),
        ({"domain": ["corpus.txt"]}, {}, "must be NAME=DATA"),
        ({"domain": ["../x=corpus.txt"]}, {}, "letters, digits"),
        ({"domain": ["bio=x", "Bio=y"]}, {}, "Bio is named twice"),
        ({"domain": ["bio=missing"]}, {}, "missing"),
        ({"valid": ["z=x"]}, {}, "names no domain: there are a, b, c"),
        ({"known": ["z=x"]}, {}, "needs --init"),
    ],
)
def test_a_mistake_in_any_stage_shows_before_the_first(lifelong, tmp_path, changes, overrides, message):
    with pytest.raises(robertax.UserError, match=message):
        lifelong(tmp_path / "run", "abc", overrides, **changes)
    assert not (tmp_path / "run").exists()
