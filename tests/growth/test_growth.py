from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline.errors import UserError
from robertax.growth import grow_optimizer_state, grow_params, plan_growth
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.parallel.mesh import make_mesh
from robertax.settings import MeshSettings, OptimizerSettings
from robertax.training.state import StateLayout
from robertax.training.trainer import Trainer
from tests.builders import VOCABULARY, make_trainer, random_batch, random_params, relative_error, take_steps

BATCH = random_batch([12, 7, 3], 12)
REAL = (np.arange(12) < BATCH["lengths"][:, None]).ravel()
FAMILIES = ["roberta", "gpt2"]


def small(family="roberta", layers=2, heads=3, head_size=8, mlp_width=40):
    return Architecture(100, layers, heads * head_size, heads, mlp_width, max_length=12, family=family)


def logits(architecture, params):
    forward = jax.jit(lambda p: Model(architecture).bind(p)(BATCH["tokens"], BATCH["lengths"]))
    return np.asarray(forward(params))[REAL, :100]


def grown(architecture, params, **options):
    growth = plan_growth(architecture, **options)
    return growth.after, grow_params(params, growth)


additions = st.tuples(st.integers(0, 3), st.integers(0, 5), st.floats(0, 1))


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@pytest.mark.parametrize("family", FAMILIES)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 4), st.sampled_from([4, 8]), st.integers(5, 50)),
    steps=st.tuples(additions, additions),
    seed=st.integers(0, 2**32 - 1),
)
def test_exact_growth_keeps_the_logits_even_twice_and_in_mid_ramp(family, shape, steps, seed):
    model = small(family, *shape)
    params = random_params(Model(model).records, seed)
    for layers, heads, ramp_left in steps:
        model = model.after_ramp(ramp_left)
        before = logits(model, params)
        width = model.width + heads * model.head_size
        model, params = grown(model, params, layers=model.layers + layers, width=width, seed=seed)
        assert {name: x.shape for name, x in params.items()} == {
            name: record.shape for name, record in Model(model).records.items()
        }
        assert relative_error(logits(model, params), before) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_only_uneven_widening_needs_the_ramp(family):
    model = small(family)
    params = random_params(Model(model).records)
    assert not plan_growth(model, layers=7, width=72).after.norm_weights
    larger, values = grown(model, params, width=32)
    assert relative_error(logits(larger, values), logits(model, params)) < 1e-5
    assert relative_error(logits(larger.after_ramp(), values), logits(model, params)) > 1e-2


@pytest.mark.parametrize("family", FAMILIES)
def test_copies_come_apart_and_new_layers_learn_without_dropout(family):
    narrow = make_trainer({"model.family": family})
    growth = plan_growth(narrow.model.architecture, layers=2, width=64)
    start = jax.device_get(grow_params(random_params(narrow.model.records), growth))
    wide = Trainer(Model(growth.after), narrow.objective, narrow.settings, narrow.mesh)
    batches = [random_batch([32] * 16, 32, seed) for seed in range(20)]
    end = take_steps(wide, start, batches, rate=1e-3)[0]["params"]
    for name, axis, layer in [
        ("embeddings.tokens", "width", None),
        ("layers.0.query.weight", "heads", 0),
        ("layers.0.up.weight", "mlp", 0),
        ("layers.1.up.weight", "mlp", 1),
    ]:
        # Each unit against its source, by how far the two have moved. Equal shares would give zero.
        moved = end[name] - start[name]
        apart = np.linalg.norm(moved - moved[:, growth.sources(axis, layer)]) / np.linalg.norm(moved)
        assert apart > 0.05, name
    assert not start["layers.1.down.weight"].any()
    assert np.abs(end["layers.1.down.weight"]).mean() > 1e-3


def test_published_growth_follows_the_papers_rule():
    model = small()
    params, growth = (
        random_params(Model(model).records),
        plan_growth(model, layers=3, width=40, method="elle", noise=0),
    )
    found = grow_params(params, growth)
    assert not growth.after.norm_weights
    for layer, source in enumerate(growth.layer_sources):
        channels, units = growth.sources("width", layer), growth.sources("mlp", layer)
        old = params[f"layers.{source}.down.weight"]
        expected = [[old[i, o] / np.sum(units == i) for o in channels] for i in units]
        np.testing.assert_allclose(found[f"layers.{layer}.down.weight"], expected, rtol=1e-6)
    assert not np.array_equal(growth.sources("mlp", 0), growth.sources("mlp", 1))
    np.testing.assert_array_equal(found["embeddings.tokens"], params["embeddings.tokens"][:, channels])
    np.testing.assert_allclose(
        found["head.norm.weight"], (params["head.norm.weight"] / np.bincount(channels))[channels], rtol=1e-6
    )


@pytest.mark.parametrize(("family", "old", "new"), [("roberta", 0.01, 0.01 * 2**0.5), ("gpt2", 0, 0.01)])
def test_published_noise_goes_on_new_inputs_and_for_bert_on_everything(family, old, new):
    model = small(family, mlp_width=200)
    params = random_params(Model(model).records)
    noisy, quiet = (grown(model, params, width=48, method="elle", noise=noise)[1] for noise in (0.01, 0))
    noise = noisy["layers.0.up.weight"] - quiet["layers.0.up.weight"]
    assert (noise[:24].std(), noise[24:].std()) == pytest.approx((old, new), rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_over_the_papers_stages_each_layer_is_copied_once_next_to_itself(seed):
    model, origins = small(layers=6), list(range(6))
    for layers in (8, 10, 11, 12, 24):
        growth = plan_growth(model, layers=layers, method="elle", seed=seed)
        model, origins = growth.after, [origins[source] for source in growth.layer_sources]
        if layers >= 12:
            assert origins == np.repeat(range(6), layers // 6).tolist()


@pytest.mark.parametrize(
    "optimizer",
    [optax.adamw(0.1), optax.sgd(0.1, 0.9), optax.lion(0.1), optax.adafactor(0.1, min_dim_size_to_factor=8)],
)
def test_any_optimizers_state_is_carried(optimizer):
    model = small()
    params = random_params(Model(model).records)
    state = optimizer.update(random_params(Model(model).records, 1), optimizer.init(params), params)[1]
    growth = plan_growth(model, layers=3, width=32)
    larger = grow_params(params, growth)
    carried = grow_optimizer_state(state, growth, optimizer.init(larger))
    optimizer.update(larger, carried, larger)
    old, compared = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}, 0
    for path, value in jax.tree.leaves_with_path(carried):
        place = jax.tree_util.keystr(path)
        if "layers.2." in place or not value.shape:
            source = old[place.replace("layers.2.", "layers.1.")]
            np.testing.assert_array_equal(value[tuple(map(slice, source.shape))], source)
            assert np.isin(value, source).all()
            compared += 1
    assert compared >= 16


def test_sharded_growth_equals_that_on_one_device_and_no_device_holds_a_whole_matrix():
    model = small(heads=4, mlp_width=64)
    growth, params = plan_growth(model, layers=3, width=48), random_params(Model(model).records)
    mesh = make_mesh(MeshSettings(tensor=2), [model, growth.after], jax.devices())
    before, after = (StateLayout(shape, OptimizerSettings(), mesh) for shape in (model, growth.after))
    state = before.new(params)
    with jax.transfer_guard_device_to_host("disallow"):
        state = after.grown(state, growth, carry_moments=True)
    assert relative_error(state["params"], grow_params(params, growth)) < 1e-6
    for value, sharding in zip(jax.tree.leaves(state), jax.tree.leaves(after.shardings), strict=True):
        assert value.sharding.is_equivalent_to(sharding, value.ndim)
        assert value.ndim < 2 or value.addressable_shards[0].data.size <= value.size / 4


@pytest.mark.parametrize("spare_rows", [0, 28])
def test_a_new_prompt_starts_as_the_one_before_it(spare_rows):
    model = replace(small(), vocab_size=100 + spare_rows)
    params = random_params(Model(model).records)
    for row, domain in [(100, "news"), (101, "bio")]:
        growth = plan_growth(model).with_prompt(domain, VOCABULARY)
        model, params = growth.after, grow_params(params, growth)
        assert model.prompt_id(domain, VOCABULARY) == row
        np.testing.assert_array_equal(params["embeddings.tokens"][row], params["embeddings.tokens"][0])
        params["embeddings.tokens"] = params["embeddings.tokens"].at[(0, row), :].add(1)
    assert model.vocab_size == max(102, 100 + spare_rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"layers": 1}, "cannot shrink"), ({"width": 30}, "try 24 or 32"), ({"method": "msg"}, "exact or elle")],
)
def test_growth_that_cannot_be_done_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        plan_growth(small(), **options)
