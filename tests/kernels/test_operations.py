"""Each kernel beside plain mathematics that JAX differentiates itself."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AbstractMesh

from robertax.kernels import mosaic, operations
from robertax.kernels.fp8 import fp8_product
from robertax.kernels.gelu import xla_gelu
from robertax.kernels.norm import Branch, Norm, xla_norm
from robertax.kernels.products import xla_product
from robertax.kernels.random_bits import dropout
from robertax.kernels.trial import both_ways
from robertax.models.architecture import Architecture
from robertax.parallel.chips import Chip
from robertax.parallel.mesh import AXES
from robertax.parallel.targets import Target
from robertax.training.kernel_choice import choose_operations
from tests.builders import make_trainer, relative_error

H100 = Chip("gpu", "NVIDIA H100 80GB HBM3", 60 * 2**30, "9.0")
ONE_DEVICE = AbstractMesh((1, 1, 1), AXES)
# Four rows of five tokens, so that Mosaic's tiles of four straddle rows.
KEYS, TOKENS = np.random.default_rng(0).integers(0, 2**32, (4, 2), np.uint32), 20


@pytest.fixture
def interpreted(monkeypatch):
    """Two blocks, which take three turns and two."""
    monkeypatch.setattr(mosaic, "_BLOCKS", 2)
    monkeypatch.setattr(plgpu, "kernel", partial(plgpu.kernel, interpret=InterpretGPUParams()))


def normal(*shapes, dtype=jnp.float32):
    rng = np.random.default_rng(1)
    return [jnp.asarray(rng.normal(size=s), dtype if len(s) == 2 else jnp.float32) for s in shapes]


def worst_error(function, reference, inputs, cotangent):
    """Of the output and of each gradient. The reference runs in float32."""
    *wide, wide_cotangent = (x.astype(jnp.float32) for x in (*inputs, cotangent))
    found, expected = both_ways(function, inputs, cotangent), both_ways(reference, wide, wide_cotangent)
    return max(relative_error(*pair) for pair in zip(found, expected, strict=True))


def norm_error(kernel, width, dtype, rate, weights=None):
    def ours(x, product, bias, scale, shift):
        return kernel(x, Norm(scale, shift, weights), Branch(product, bias, jnp.asarray(KEYS), rate, 7), 1e-5)

    def plain(x, product, bias, scale, shift):
        x = x + dropout(product + bias, rate, KEYS, 7)
        average = partial(jnp.average, axis=1, weights=weights, keepdims=True)
        return (x - average(x)) / jnp.sqrt(average((x - average(x)) ** 2) + 1e-5) * scale + shift

    cotangent, x, *others = normal(*[(TOKENS, width)] * 3, *[(width,)] * 3, dtype=dtype)
    return worst_error(ours, plain, [x + 3, *others], cotangent)


def gelu_error(kernel, width, approximate):
    cotangent, *inputs = normal((TOKENS, width), (TOKENS, width), (width,))
    return worst_error(
        lambda x, bias: kernel(x, bias, approximate),
        lambda x, bias: jax.nn.gelu(x + bias, approximate),
        inputs,
        cotangent,
    )


@pytest.mark.parametrize(
    ("dtype", "weights", "tolerance"),
    [("float32", None, 1e-5), ("float32", jnp.array([0.5, 1.5] * 16), 1e-5), ("bfloat16", None, 0.01)],
)
def test_the_norm_and_its_gradients_are_right(dtype, weights, tolerance):
    assert norm_error(xla_norm, 32, dtype, 0.1, weights) < tolerance


@pytest.mark.parametrize(
    ("width", "dtype", "rate", "tolerance"),
    [(640, "float32", 0.0, 1e-5), (704, "float32", 0.1, 1e-5), (768, "bfloat16", 0.1, 0.01)],
)
def test_mosaics_norm_is_right(interpreted, width, dtype, rate, tolerance):
    assert norm_error(mosaic.mosaic_norm, width, dtype, rate) < tolerance


def test_mosaics_norm_gives_way_during_a_ramp():
    assert norm_error(mosaic.mosaic_norm, 64, "float32", 0.1, jnp.array([0.5, 1.5] * 32)) < 1e-5


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("kernel", [xla_gelu, mosaic.mosaic_gelu])
def test_gelu_and_its_gradients_are_right(interpreted, kernel, approximate):
    assert gelu_error(kernel, 384, approximate) < 1e-5


@pytest.mark.parametrize("tokens", [6, 7])
def test_the_product_and_its_gradients_are_right(tokens):
    cotangent, *inputs = normal((tokens, 5), (tokens, 3), (3, 5))
    assert worst_error(xla_product, jnp.matmul, inputs, cotangent) < 1e-6


@pytest.mark.parametrize("size", [1e-8, 1e4])
def test_fp8_stays_close_far_outside_its_own_range(size):
    cotangent, x, weight = normal((256, 48), (256, 512), (512, 48), dtype="bfloat16")
    assert 0.01 < worst_error(fp8_product, jnp.matmul, [x * size, weight], cotangent * size) < 0.08


def test_fp8_keeps_zeros_and_hides_no_overflow():
    x, weight = normal((16, 16), (16, 16), dtype="bfloat16")
    assert not np.any(both_ways(fp8_product, [0 * x, weight], 0 * x))
    assert not np.isfinite(np.float32(fp8_product(x.at[0, 0].set(np.inf), weight))).all()


@pytest.mark.parametrize(
    ("overrides", "kernels"),
    [
        ({"model.width": 640, "train.remat": True}, 9),
        ({"model.width": 704, "model.dropout": 0.1}, 6),
        ({"model.width": 1024, "model.family": "gpt2"}, 2),
        ({"model.width": 128, "mesh.tensor": 2}, 0),
    ],
    ids=str,
)
def test_the_step_lowers_for_eight_h100s_with_mosaic_and_fp8(overrides, kernels):
    tensor = overrides.get("mesh.tensor", 1)
    mesh = Target.named("h100-8").abstract_mesh((2, 4 // tensor, tensor))
    asked = {"train.kernels": "mosaic", "train.products": "fp8", "train.batch_size": 32}
    with jax.sharding.use_abstract_mesh(mesh):
        text = (
            make_trainer(asked | overrides, mesh=mesh).trace().lower(lowering_platforms=("cuda",)).as_text()
        )
    assert text.count("custom_call @mosaic_gpu") == kernels
    assert "xf8E5M2>" in text


@pytest.mark.parametrize(
    ("chip", "precision", "widths", "description"),
    [
        (Chip("cpu", "cpu"), "bfloat16", (768, 3072), "Mosaic needs a Hopper.*fp8 needs a Hopper"),
        (Chip("gpu", "NVIDIA A100", None, "8.0"), "bfloat16", (768, 3072), "Mosaic needs a H.*fp8 needs a H"),
        (H100, "float32", (768, 3072), "Mosaic needs.*bfloat16.*fp8 needs.*bfloat16"),
        (H100, "bfloat16", (96, 384), "Mosaic needs widths.*Products: fp8$"),
        (H100, "bfloat16", (64, 64), "Mosaic failed its trial.*Products: fp8$"),  # No CPU can launch it.
    ],
)
def test_kernels_that_cannot_run_give_way_and_say_why(monkeypatch, chip, precision, widths, description):
    monkeypatch.setattr(operations, "_TRIAL_LENGTH", 16)
    chosen = choose_operations(chip, ONE_DEVICE, precision, shaped(*widths), mosaic=True, fp8=True)
    assert re.search(description, chosen.description)
    assert (chosen.norm, chosen.gelu) == (xla_norm, xla_gelu)
    assert (chosen.product is fp8_product) == description.endswith("$")


def shaped(width, mlp_width):
    return Architecture(100, 1, width, 1, mlp_width, 32, dropout=0.1)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_mosaic_is_used_only_if_it_passes_its_trial(interpreted, monkeypatch, is_faulty):
    monkeypatch.setattr(operations, "_TRIAL_LENGTH", 4)
    if is_faulty:
        monkeypatch.setattr(mosaic, "in_stream", lambda keys, _: keys)
    chosen = choose_operations(H100, ONE_DEVICE, "bfloat16", shaped(64, 128), mosaic=True, fp8=False)
    assert chosen.norm is (xla_norm if is_faulty else mosaic.mosaic_norm)
    assert chosen.description.endswith("does not match the reference" if is_faulty else ": Mosaic")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [640, 704, 768, 1024])
def test_mosaic_and_fp8_pass_their_trials_on_a_hopper_gpu(width):
    trainer = make_trainer({"model.width": width, "train.kernels": "mosaic", "train.products": "fp8"})
    assert trainer.model.execution.operations.description == "Norm and GELU: Mosaic. Products: fp8"
    assert norm_error(mosaic.mosaic_norm, width, "float32", 0.1) < 1e-5
    assert gelu_error(mosaic.mosaic_gelu, 4 * width, False) < 1e-5
