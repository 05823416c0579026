import shutil
import textwrap

import jax.numpy as jnp
import pytest

import robertax
from robertax.continual.learning import StageRunner
from robertax.objectives import LanguageModelling, Sums
from robertax.objectives.trial import is_same_objective
from tests.builders import SMALL, SWEPT, VOCABULARY, pair_batch, read_metrics, snapshot

SCALED = """\
from robertax.objectives import LanguageModelling, Sums

class Mine(LanguageModelling):
    def __call__(self, model, batch):
        tokens, _ = self.predict(model, batch)
        loss, weight = tokens.losses()
{}
"""
# One token of five hundred, which the trial's rows need not have among their targets.
WEIGHING = (
    "return Sums(loss + {} * (tokens.logits[:, 7] * (tokens.targets.ravel() == 7)).sum(), weight, {{}})"
)


class Doubled(LanguageModelling):
    def __call__(self, model, batch):
        loss, weight, _ = super().__call__(model, batch)
        return Sums(2 * loss, weight, {"usual": (loss, weight)})


class Peeking(LanguageModelling):
    def mask(self, batch):
        return super().mask(batch)._replace(inputs=batch["tokens"])


class Rated(LanguageModelling):
    rate = 0.4


def in_file(path, body="return Sums(2 * loss, weight, {})"):
    path.write_text(SCALED.format(textwrap.indent(body, 8 * " ")))
    return {"train.objective": f"{path}:Mine"}


def test_its_loss_gives_the_gradient_and_its_means_are_logged(pretrain, tmp_path):
    still = {"optimizer.learning_rate": 0, "train.steps": 2}
    results = (
        pretrain(tmp_path / "usual", still),
        pretrain(tmp_path / "own", still | {"train.objective": Doubled}),
    )
    usual, own = (read_metrics(tmp_path / name)[-1] for name in ("usual", "own"))
    assert [own["loss"] / 2, own["gradient_norm"] / 2, own["usual"]] == pytest.approx(
        [usual["loss"], usual["gradient_norm"], usual["loss"]], rel=1e-5
    )
    assert results[0] == results[1]


def test_its_masks_are_for_training_alone(pretrain, tmp_path):
    result = pretrain(tmp_path, {"train.objective": Peeking, "train.steps": 40})
    assert read_metrics(tmp_path)[-1]["loss"] < result["loss"] - 2


def test_its_masks_never_see_whether_a_pair_is_random():
    batch, spans = pair_batch(6, 48)
    objective = Peeking(VOCABULARY, False, packed=True, next_sentence=True)
    assert any(is_random for *_, is_random in spans)
    assert VOCABULARY.mask not in objective.masked(batch).inputs.ravel()


def test_a_run_resumes_with_code_that_has_moved_but_not_with_code_that_differs(pretrain, stop_at, tmp_path):
    run, moved = tmp_path / "run", in_file(tmp_path / "moved.py", WEIGHING.format(1))
    stop_at(5, lambda: pretrain(run, in_file(tmp_path / "mine.py", "# Mine.\n" + WEIGHING.format(1))))
    before = snapshot(run)
    for other in ({}, in_file(tmp_path / "mine.py", WEIGHING.format(10))):
        with pytest.raises(robertax.UserError, match=r"different train\.objective.*resume\.accept_changes"):
            pretrain(run, other)
    assert snapshot(run) == before
    changed = shutil.copytree(run, tmp_path / "changed")
    assert pretrain(run, moved) == pytest.approx(pretrain(tmp_path / "whole", moved), rel=1e-5)
    pretrain(changed, {"resume.accept_changes": True})
    assert [(x["step"], x["setting"]) for x in robertax.inspect(changed)["changes"]] == [
        (5, "train.objective")
    ]


def test_after_an_upgrade_the_losses_are_compared():
    before, after = ({"loss": 7.0, "program": name, "usual_program": name} for name in ("old", "new"))
    assert is_same_objective(before, after) and not is_same_objective(before, after | {"loss": 7.01})


def test_it_may_import_its_neighbour_and_have_no_weight_on_random_rows(tmp_path):
    (tmp_path / "beside_mine.py").write_text("SHARE = 0")
    own = in_file(tmp_path / "mine.py", "return Sums(SHARE * loss, SHARE * batch['rates'].sum(), {})")
    (tmp_path / "mine.py").write_text("from beside_mine import SHARE\n" + (tmp_path / "mine.py").read_text())
    assert robertax.plan("tiny", target="v5e-8", overrides=own | {"masking.final_rate": 0.1})["fits"]


def test_opening_a_run_never_runs_the_code_that_it_names(pretrain, valid, tmp_path):
    result = pretrain(run := tmp_path / "run", in_file(tmp_path / "mine.py") | {"train.steps": 2})
    (tmp_path / "mine.py").write_text("raise SystemExit")
    assert robertax.evaluate(run, data=valid)["loss"] == pytest.approx(result["loss"], rel=1e-5)
    assert robertax.inspect(run)["status"] == "finished"
    assert pretrain(tmp_path / "next", {"train.steps": 2}, init=run)["step"] == 2


def test_a_sweep_compares_objectives_and_refuses_an_edited_one(corpus, tokenizer_folder, tmp_path):
    def sweep(*seeds):
        grid = {"train.objective": [None, f"{tmp_path}/mine.py:Mine"], "seed": seeds}
        options = {"tokenizer": tokenizer_folder, "overrides": SWEPT | {"train.tokens": 2048}}
        return robertax.sweep("tiny", data=corpus, grid=grid, out=tmp_path / "sweep", **options)

    in_file(tmp_path / "mine.py", "return los")
    with pytest.raises(robertax.UserError, match="NameError"):
        sweep(0)
    assert not (tmp_path / "sweep").exists()
    in_file(tmp_path / "mine.py", "return Sums(-loss, weight, {})")
    usual, reversed = (run["loss"] for run in sweep(0)["runs"])
    assert usual < reversed
    in_file(tmp_path / "mine.py")
    with pytest.raises(robertax.UserError, match=r"different train\.objective"):
        sweep(0, 1)


def test_each_stage_of_a_lifelong_run_has_it_as_it_was_at_the_start(lifelong, tmp_path, monkeypatch):
    own, run = (
        in_file(tmp_path / "mine.py", "return Sums(2 * loss, weight, {'usual': (loss, weight)})"),
        StageRunner.run,
    )
    monkeypatch.setattr(
        StageRunner, "run", lambda *inputs: [run(*inputs), in_file(tmp_path / "mine.py", "pass")]
    )
    lifelong(tmp_path / "run", "ab", own | {"train.steps": 2})
    last = read_metrics(tmp_path / "run/stages/2-b")[-1]
    assert last["loss"] == pytest.approx(2 * last["usual"])
    with pytest.raises(robertax.UserError, match=r"different train\.objective"):
        lifelong(tmp_path / "run", "abc", {"train.steps": 2})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return Sums(los, weight, {})", "mine.py:7: NameError"),
        ("return (", "mine.py.*SyntaxError"),
        ("return loss / weight", "returns Sums"),
        ("return Sums(tokens.logits, weight, {})", "a single number"),
        ("return Sums(loss, weight, {'bare': loss})", "sum, count"),
        ("return Sums(loss, weight, {'noise': (loss, weight)})", "its own noise"),
        ("return Sums(-tokens.logits.mean(), weight, {})", "beyond the vocabulary"),
    ],
)
def test_a_mistake_in_it_is_named_before_anything_is_written(pretrain, tmp_path, body, message):
    with pytest.raises(robertax.UserError, match=message):
        pretrain(tmp_path / "run", in_file(tmp_path / "mine.py", body))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py", "must be FILE.py:CLASS"),
        ("gone.py:Mine", "no file gone.py"),
        ("json:JSONDecoder", "a subclass of"),
        ("nowhere:Mine", "No module named"),
        (type("Local", (LanguageModelling,), {}), "at the top level"),
        (Rated, "its own rate"),
        (Peeking, "gpt2 masks nothing"),
        (jnp.sum, "must be FILE.py:CLASS"),
    ],
)
def test_a_name_that_leads_to_no_objective_is_refused(name, message):
    with pytest.raises(robertax.UserError, match=message):
        robertax.bench("tiny", overrides=SMALL | {"train.objective": name, "model.family": "gpt2"})
