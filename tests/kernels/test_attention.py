import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import io_callback
from jax.sharding import AbstractMesh

from robertax.kernels import cudnn, splash
from robertax.kernels.attention import xla_attention
from robertax.models.parameters import initial_params
from robertax.parallel.chips import Chip
from robertax.parallel.mesh import AXES
from robertax.training import execution, kernel_choice
from tests.builders import make_trainer, random_batch, random_params, relative_error, take_steps

H100 = Chip("gpu", "NVIDIA H100 80GB HBM3", 60 * 2**30, "9.0")
V5E = Chip("tpu", "TPU v5 lite")


def values_and_gradients(attend, length, dtype, causal=False, packed=False):
    """At real tokens, in a full row, a padded one and an empty one."""
    lengths = np.array([length, 37, 0], np.int32)
    real = (np.arange(length) < lengths[:, None])[..., None, None]
    extent = real[..., 0, 0] * (1 + np.arange(length, dtype=np.int32) // 25) if packed else lengths
    *inputs, cotangent = jnp.asarray(np.random.default_rng(0).normal(size=(4, 3, length, 2, 64)), dtype)
    output, backward = jax.vjp(jax.jit(lambda *qkv: attend(*qkv, extent, 0.0, None, 0, causal)), *inputs)
    return output * real, *backward(cotangent * real)


def test_a_sharp_head_gets_its_small_gradient_in_bfloat16():
    key, value, cotangent = jnp.asarray(
        np.random.default_rng(0).normal(size=(3, 1, 128, 1, 64)), jnp.bfloat16
    )
    key *= 8 / jnp.linalg.norm(key, axis=-1, keepdims=True)

    def gradient(attend, dtype):
        inputs = (x.astype(dtype) for x in (1.5 * key, key, value + 2))  # Each token gives itself 99.7%.
        return np.float32(jax.vjp(attend, *inputs)[1](cotangent.astype(dtype))[0])

    found = gradient(lambda *qkv: xla_attention(*qkv, np.array([128]), 0.0, None, 0, False), jnp.bfloat16)
    expected = gradient(jax.nn.dot_product_attention, jnp.float32)
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_matches_jax_own_attention(causal):
    def theirs(query, key, value, lengths, *_):
        return jax.nn.dot_product_attention(
            query, key, value, key_value_seq_lengths=lengths, is_causal=causal
        )

    found, expected = (values_and_gradients(f, 65, jnp.float32, causal) for f in (xla_attention, theirs))
    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("extent", "causal"), [([8, 5], True), ([[1] * 3 + [2] * 5, [1] * 6 + [0] * 2], False)]
)
def test_some_queries_alone_get_what_they_would_among_all_with_the_same_dropout(extent, causal):
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 8, 2, 4), np.float32)
    rest = (key, value, np.array(extent), 0.3, jnp.array([[1, 2], [3, 4]], jnp.uint32), 5, causal)
    picked = np.arange(2)[:, None], (places := np.array([[6, 0, 3], [1, 4, 2]]))
    found = jax.jit(lambda: xla_attention(query[picked], *rest, places))()
    assert relative_error(found, jax.jit(lambda: xla_attention(query, *rest))()[picked]) < 1e-6


@pytest.mark.parametrize(("length", "causal"), [(128, False), (384, False), (512, False), (384, True)])
def test_splash_matches_the_reference(length, causal):
    kernels = (partial(splash.splash_attention, interpret=True), xla_attention)
    assert relative_error(*(values_and_gradients(f, length, jnp.float32, causal) for f in kernels)) < 1e-5


def test_splash_keeps_packed_examples_apart_as_the_reference_does():
    kernels = (partial(splash.splash_attention, interpret=True), xla_attention)
    assert relative_error(*(values_and_gradients(f, 256, jnp.float32, packed=True) for f in kernels)) < 1e-5


def test_a_kernel_that_lets_packed_examples_see_each_other_fails_its_trial():
    def leaky(query, key, value, extent, *rest):
        return xla_attention(query, key, value, jnp.minimum(extent, 1), *rest)

    assert cudnn.find_packing_fault(xla_attention, 0.1, 64, 64) is None
    assert "packed examples apart" in cudnn.find_packing_fault(leaky, 0.1, 64, 64)


def test_splash_stays_close_in_bfloat16():
    found = values_and_gradients(partial(splash.splash_attention, interpret=True), 128, jnp.bfloat16)
    assert relative_error(found, values_and_gradients(xla_attention, 128, jnp.float32)) < 0.02


def test_splash_gives_the_same_step_with_rows_and_heads_sharded(monkeypatch):
    settings = {"data.length": 128, "train.batch_size": 4, "model.heads": 2}
    plain, batch = make_trainer(settings), random_batch([128, 90, 20, 128], 128)
    params = random_params(plain.model.records)
    monkeypatch.setattr(splash, "splash_attention", partial(splash.splash_attention, interpret=True))
    monkeypatch.setattr(
        execution,
        "choose_attention",
        lambda _, mesh, __, *rest: kernel_choice.choose_attention(V5E, mesh, "bfloat16", *rest),
    )
    fused = make_trainer(settings | {"mesh.tensor": 2}, devices=4)
    assert fused.model.execution.attention.description == "splash"
    found, expected = (take_steps(t, params, [batch])[0]["optimizer"]["adam"].mu for t in (fused, plain))
    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("chip", "devices", "precision", "length", "dropout", "description"),
    [
        (V5E, 8, "bfloat16", 512, 0.0, "splash"),
        (V5E, 8, "bfloat16", 512, 0.1, "XLA, as splash has no dropout"),
        (V5E, 8, "bfloat16", 100, 0.0, "XLA, as splash needs a data.length"),
        (H100, 8, "bfloat16", 512, 0.0, "XLA, as cuDNN failed its trial on this GPU: cuDNN is not detected"),
        (H100, 8, "bfloat16", 512, 0.1, "XLA, as cuDNN's dropout would be the same on every GPU"),
        (H100, 1, "bfloat16", 129, 0.0, "XLA, as cuDNN needs an even data.length"),
        (H100, 1, "float32", 512, 0.0, "XLA, as cuDNN needs"),
        (Chip("gpu", "Tesla T4", 2**33, "7.5"), 1, "bfloat16", 512, 0.0, "XLA, as cuDNN needs"),
    ],
)
def test_the_choice_of_kernel_is_explained(chip, devices, precision, length, dropout, description):
    kernel = kernel_choice.choose_attention(
        chip, AbstractMesh((devices, 1, 1), AXES), precision, length, 64, dropout
    )
    assert kernel.description.startswith(description)
    assert (kernel.attend is xla_attention) == description.startswith("XLA")


def imitation_cudnn(fault=None):
    """Dropout from a constant seed and a hidden count of calls, one for each direction, as XLA keeps them."""
    calls = Counter()

    def attend(query, key, value, lengths, rate, _, seed, causal):
        def draw(direction):
            calls[seed, direction] += 2 if fault == "backward runs ahead" and direction == "backward" else 1
            count = 0 if fault == "count stands still" else calls[seed, direction]
            rng = np.random.default_rng([0 if fault == "seed is ignored" else seed, count])
            if fault == "masks move along the rows":  # As on a real GPU, where they move along the heads.
                return np.random.default_rng(seed).integers(0, 2**32, (99, 2), np.uint32)[count:][
                    : len(query)
                ]
            keys = rng.integers(0, 2**32, (len(query), 2), np.uint32)
            return keys[[0] * len(query)] if fault == "rows share" else keys

        def compute(direction, n, *qkv):
            shape = jax.ShapeDtypeStruct((len(query), 2), np.uint32)
            keys = io_callback(partial(draw, direction), shape, ordered=True)
            return jax.vjp(
                lambda *x: xla_attention(*x, n, 0 if fault == "no dropout" else rate, keys, 0, causal), *qkv
            )

        function = jax.custom_vjp(lambda *arrays: compute("forward", *arrays)[0])
        function.defvjp(
            lambda *arrays: (compute("forward", *arrays)[0], arrays),
            lambda arrays, cotangent: (None, *compute("backward", *arrays)[1](cotangent)),
        )
        return function(lengths, query, key, value)

    return attend


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (None, "cuDNN$"),
        ("masks move along the rows", "cuDNN$"),
        ("rows share", "XLA.*repeats its masks"),
        ("no dropout", "XLA.*drops the wrong share"),
        ("count stands still", "XLA.*repeats its masks"),
        ("seed is ignored", "XLA.*repeats its masks"),
        ("backward runs ahead", "XLA.*gradient does not match"),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_dropout_is_used_only_if_it_passes_its_trial(monkeypatch, fault, verdict, causal):
    monkeypatch.setattr(cudnn, "cudnn_attention", imitation_cudnn(fault))
    kernel = kernel_choice.choose_attention(
        H100, AbstractMesh((1, 1, 1), AXES), "bfloat16", 512, 64, 0.1, causal=causal
    )
    assert re.match(verdict, kernel.description)


@pytest.mark.parametrize(
    ("devices", "overrides", "call"),
    [
        (1, {"model.attention_dropout": 0.1}, "fmhaSoftmaxDropout"),
        (1, {"model.attention_dropout": 0.1, "data.format": "segment-pair"}, "fmhaScaleBiasSoftmaxDropout"),
        (8, {}, "fmhaSoftmax"),
        (8, {"mesh.tensor": 2}, "fmhaSoftmax"),
    ],
)
def test_the_step_lowers_for_cuda_with_cudnn_and_a_seed_for_each_layer(monkeypatch, devices, overrides, call):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    for trial in ("find_fault", "find_packing_fault"):
        monkeypatch.setattr(cudnn, trial, lambda *_: None)
    monkeypatch.setattr(execution, "chip_of", lambda _: H100)
    trainer = make_trainer({"model.layers": 3, **overrides}, devices)
    text = trainer.trace().lower(lowering_platforms=("cuda",)).as_text()
    forward, backward = (
        re.findall(rf"cudnn\${name}\W.*?seed\\22: (\d+)", text) for name in (call, f"{call}Backward")
    )
    assert len(set(forward)) == 3
    assert sorted(forward) == sorted(backward)


def test_with_remat_cudnn_runs_only_without_dropout(monkeypatch):
    monkeypatch.setattr(cudnn, "cudnn_attention", imitation_cudnn())
    choose = partial(
        kernel_choice.choose_attention, H100, AbstractMesh((1, 1, 1), AXES), "bfloat16", 512, 64, remat=True
    )
    assert (choose(0.0).description, choose(0.1).attend) == ("cuDNN", xla_attention)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_a_step_with_cudnn_matches_one_in_float32_on_a_gpu(family):
    settings = {"model.family": family, "model.width": 256, "data.length": 128}
    batch = random_batch([128, 90, 20, 0] * 4, 128)
    fast, exact = make_trainer(settings), make_trainer(settings | {"train.precision": "float32"})
    assert fast.model.execution.attention.description == "cuDNN"
    params = initial_params(fast.model.records, 0)
    found, expected = (take_steps(t, params, [batch])[0]["optimizer"]["adam"].mu for t in (fast, exact))
    assert relative_error(found, expected) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("length", [62, 130, 512])
@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_matches_the_reference_on_a_gpu(length, causal):
    found, expected = (
        values_and_gradients(f, length, jnp.bfloat16, causal) for f in (cudnn.cudnn_attention, xla_attention)
    )
    assert relative_error(found, expected) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_dropout_passes_its_trial_on_a_gpu(causal):
    assert cudnn.find_fault(cudnn.cudnn_attention, 0.1, causal) is None


@pytest.mark.gpu
@pytest.mark.parametrize("length", [64, 128, 192, 512])
def test_cudnn_keeps_packed_examples_apart_on_a_gpu(length):
    assert cudnn.find_packing_fault(cudnn.cudnn_attention, 0.1, length, 64) is None
