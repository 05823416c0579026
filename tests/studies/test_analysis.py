"""On curves whose answer is known."""

import math

import numpy as np
import pytest

from robertax.recipes import load_settings
from robertax.studies.analysis import study
from robertax.studies.critical import fit_critical_batch
from robertax.studies.folder import Cell
from robertax.studies.outcomes import Outcome
from robertax.studies.tables import conclusion

SIZES = 2 ** np.arange(5, 13)


@pytest.mark.parametrize("sizes", [SIZES, SIZES[:5], SIZES[4:], [64, 512, 4096]], ids=str)
def test_the_fit_finds_a_known_bend(sizes):
    fit = fit_critical_batch(sizes, 1000 * (1 + 512 / np.array(sizes)))
    assert [fit["critical_batch_size"], *fit["interval"], fit["curve"][0]] == pytest.approx(
        [512] * 3 + [1000]
    )


@pytest.mark.parametrize("noise", [0, 0.03])
def test_a_curve_without_a_bend_gives_a_bound(noise):
    errors = np.exp(noise * np.random.default_rng(0).standard_normal(len(SIZES)))
    falling, flat = fit_critical_batch(SIZES, errors * 1e6 / SIZES), fit_critical_batch(SIZES, errors * 1000)
    assert (falling["verdict"], falling["interval"]) == ("above the range tested", [4096, None])
    assert (flat["verdict"], flat["interval"]) == ("below the range tested", [None, 32])
    assert falling["critical_batch_size"] is flat["critical_batch_size"] is None


def test_two_sizes_or_wild_ones_give_no_answer():
    assert fit_critical_batch([32, 1024], [17_000, 1500])["critical_batch_size"] is None
    assert fit_critical_batch([32, 64, 128], [900, 300, 500])["verdict"] == "not resolved by these runs"


def test_a_bend_is_not_above_sizes_that_missed():
    fit = fit_critical_batch([8, 16, 32], [400, 200, 100], missed=[64, 512])
    assert (fit["verdict"], fit["interval"]) == ("not resolved by these runs", [32, None])


def test_the_interval_holds_the_truth_nineteen_times_in_twenty():
    rng, held = np.random.default_rng(0), []
    for _ in range(300):
        low, high = fit_critical_batch(SIZES, 1000 * (1 + 512 / SIZES) * rng.lognormal(0, 0.1, 8))["interval"]
        held.append(low <= 512 <= high)
    assert 0.91 < np.mean(held) < 0.98


def cell(size, rate=1e-3, seed=0, steps=40_000, status="finished", slower=1, **more):
    """Its loss passes 3 after 1000 * (1 + 512 / size) steps, at a rate of 1e-3."""
    point = {"train.batch_size": size, "optimizer.learning_rate": rate, "seed": seed, **more}
    fixed = {"train.steps": steps, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    pace = 1000 * (1 + 512 / size) * (1 + math.log(rate / 1e-3) ** 2) * slower
    records = [
        {"step": step, "tokens": step * size, "seconds": step, "noise_scale": 700}
        | {"validation_loss": 2 + (pace / (step or 0.1)) ** 0.2}
        for step in range(0, steps + 1, 100)
    ]
    result = {"loss": records[-1]["validation_loss"]} if status == "finished" else {}
    return Cell(str(point), point, Outcome(load_settings("tiny", fixed | point), status, records, result))


def steps_of(found):
    return {row["batch_size"]: row["steps"] for row in found["analyses"][0]["targets"][0]["batches"]}


def test_a_study_takes_the_best_rate_of_each_batch_and_finds_the_bend():
    cells = [cell(size, rate) for size in (64, 256, 1024, 4096) for rate in (5e-4, 1e-3, 2e-3)]
    for targets in ([], [3]):
        found = study(cells, targets)
        assert found["critical_batch_size"] == pytest.approx(512, rel=0.01)
    assert (found["warnings"], found["noise_scale"]) == ([], 700)
    assert {row["learning_rate"] for row in found["analyses"][0]["best"]} == {1e-3}
    assert steps_of(study(cells, [3])) == pytest.approx(
        {64: 9000, 256: 3000, 1024: 1500, 4096: 1125}, rel=0.002
    )


def test_a_run_that_missed_or_diverged_or_is_under_way_never_counts():
    cells = [cell(32, steps=16_900), cell(64, status="diverged"), cell(128), cell(128, seed=1, slower=9)]
    cells += [cell(256), cell(256, seed=1, slower=2), cell(512, status="stopped")]
    found = study(cells, [3])
    assert steps_of(found) == {32: None, 64: None, 128: None, 256: pytest.approx(4500)}
    assert found["critical_batch_size"] is None
    assert "it takes three batch sizes" in conclusion(found, {})
    assert "with batches of 64, every learning rate diverged: add a lower one" in found["warnings"]
    assert "1 of the 7 runs have not ended, and are left out" in found["warnings"]


def test_a_best_rate_at_the_edge_is_flagged():
    rates = {64: (1e-3, 2e-3), 256: (2e-4, 5e-4), 1024: (5e-4, 1e-3, 2e-3)}
    low, high = study([cell(size, rate) for size in rates for rate in rates[size]], [3])["warnings"]
    assert low.startswith("with batches of 64,") and low.endswith("edge: add a lower one")
    assert high.startswith("with batches of 256,") and high.endswith("edge: add a higher one")


def test_a_long_warm_up_and_a_range_without_a_bend_are_flagged():
    sizes = (64, 256, 1024, 4096)
    found = study([cell(size, **{"optimizer.warmup_steps": 600}) for size in sizes], [3])
    assert "with batches of 4096, the loss reached 3 within twice the warm-up" in "".join(found["warnings"])
    found = study([cell(size, slower=1 / size / (1 + 512 / size) * 640) for size in sizes[:3]], [3])
    assert "with batches of 1024, the steps show no bend yet: add larger batches" in found["warnings"]


def test_other_settings_are_analysed_apart():
    names = {"adamw": 2, "muon": 1}
    cells = [cell(size, slower=names[x], **{"optimizer.name": x}) for size in (64, 512, 4096) for x in names]
    adamw, muon = study(cells, [3])["analyses"]
    assert "only three points" in muon["warnings"][-1]
    assert (adamw["settings"], muon["settings"]) == ({"optimizer.name": "adamw"}, {"optimizer.name": "muon"})
    assert [x["targets"][0]["curve"][0] for x in (adamw, muon)] == pytest.approx([2000, 1000], rel=0.01)
