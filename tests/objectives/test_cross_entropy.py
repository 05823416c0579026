import jax.numpy as jnp
import numpy as np
import optax
import pytest

from robertax.kernels.trial import both_ways
from robertax.objectives.objective import cross_entropy
from tests.builders import relative_error


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.01)])
def test_the_loss_and_its_gradient_match_optax_on_large_logits(dtype, tolerance):
    rng = np.random.default_rng(0)
    logits, targets = jnp.asarray(rng.normal(100, 3, (6, 40)), dtype), rng.integers(0, 40, 6)
    weights = rng.random(6, np.float32)
    found = both_ways(lambda x: cross_entropy(x, targets.reshape(2, 3)), [logits], weights)
    expected = both_ways(
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x, targets), [np.float32(logits)], weights
    )
    assert max(map(relative_error, found, expected, strict=True)) < tolerance
