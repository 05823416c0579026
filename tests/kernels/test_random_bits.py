import jax.numpy as jnp
import numpy as np
import pytest

from robertax.kernels.random_bits import dropout

KEYS = np.random.default_rng(0).integers(0, 2**32, (4, 2), np.uint32)


def test_dropout_keeps_its_share_and_the_mean():
    dropped = np.asarray(dropout(jnp.ones((4 * 512, 768)), 0.1, KEYS, 7))
    assert np.mean(dropped == 0) == pytest.approx(0.1, abs=1e-3)
    assert dropped.mean() == pytest.approx(1, abs=1e-3)


def test_rows_streams_tokens_and_features_draw_independently():
    kept = np.stack([dropout(jnp.ones((4, 256, 256)), 0.5, KEYS, stream) > 0 for stream in (5, 6, 7)])
    draws = kept.reshape(12, 256, 256)
    draws = [*draws, np.roll(draws[0], 1, 0), np.roll(draws[0], 1, 1), draws[0].T]
    assert np.abs(np.corrcoef([draw.ravel() for draw in draws]) - np.eye(15)).max() < 0.02
