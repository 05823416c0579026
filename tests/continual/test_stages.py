import pytest

from robertax.continual.stages import plan_stages
from robertax.models.architecture import Architecture
from robertax.recipes import load_settings
from tests.builders import VOCABULARY

SMALL_SHAPES = [(6, 384, 6), (8, 512, 8), (10, 640, 10), (11, 704, 11), (12, 768, 12)]
LARGE_SHAPES = [(12, 768, 12), (15, 960, 15), (18, 1024, 16), (21, 1024, 16), (24, 1024, 16)]


def plan(recipe, overrides, domains="abcde"):
    settings = load_settings(recipe, overrides)
    return plan_stages(settings, Architecture.from_settings(settings, VOCABULARY), VOCABULARY, [], domains)


def shapes(stages):
    return [(s.growth.after.layers, s.growth.after.width, s.growth.after.heads) for s in stages]


@pytest.mark.parametrize(
    ("recipe", "expected", "recovery"),
    [
        ("lifelong_bert_small", SMALL_SHAPES, 5000),
        ("lifelong_gpt", SMALL_SHAPES, 5000),
        ("lifelong_bert_large", LARGE_SHAPES, 1000),
    ],
)
def test_the_recipes_have_the_papers_stages_and_then_stop_growing(recipe, expected, recovery):
    stages = plan(recipe, {"growth.method": "elle"}, "abcdef")
    assert shapes(stages) == [*expected, expected[-1]]
    assert [s.settings.train.steps for s in stages] == [62_500] + [20_000] * 5
    assert [s.recovery_steps for s in stages] == [0] + [recovery] * 4 + [0]
    assert [s.replay_shares for s in stages] == [(0, 0)] + [(0.1, 0.1)] * 5
    assert not any(s.carries_moments or s.growth.after.norm_weights for s in stages)


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ({}, (8, 512, 0.01, 5000, 2)),
        ({"growth.layers": 0}, (6, 512, 0.01, 5000, 2)),
        ({"growth.width": 0}, (8, 384, 0.01, 5000, 2)),
        ({"growth.noise": 0}, (8, 512, 0, 5000, 2)),
        ({"lifelong.recovery": False}, (8, 512, 0.01, 0, 2)),
        ({"lifelong.prompts": False}, (8, 512, 0.01, 5000, 0)),
        ({"growth.method": "exact"}, (8, 512, 0.01, 0, 2)),
        ({"lifelong.method": "replay"}, (6, 384, 0.01, 0, 0)),
    ],
)
def test_each_part_of_elle_switches_off_alone(switch, expected):
    stage = plan("lifelong_bert_small", {"growth.method": "elle"} | switch)[1]
    model = stage.growth.after
    assert (
        model.layers,
        model.width,
        stage.growth.noise,
        stage.recovery_steps,
        len(model.prompts),
    ) == expected
