import jax
import numpy as np
import pytest

from data_pipeline.tokenizers import Vocabulary
from robertax.objectives.masking import mask_tokens
from tests.builders import random_batch

# RoBERTa's layout: <mask> is the last id.
VOCABULARY = Vocabulary(size=1000, mask=999, special=(0, 1, 2, 3, 999))


def mask(lengths, length, rate=0.15):
    batch = random_batch(lengths, length, vocabulary=Vocabulary(size=999))
    return batch, jax.device_get(
        mask_tokens(batch["tokens"], batch["lengths"], batch["keys"], VOCABULARY, rate)
    )


def test_full_rows_follow_the_papers_shares():
    batch, masked = mask([512] * 2000, 512)
    assert masked.used.shape == (2000, 77)
    assert set(masked.used.sum(1)) == {76, 77}
    assert masked.used.sum() / (2000 * 510) == pytest.approx(0.15, abs=1e-4)
    shown, targets = (
        np.take_along_axis(masked.inputs, masked.positions, 1)[masked.used],
        masked.targets[masked.used],
    )
    assert np.mean(shown == 999) == pytest.approx(0.8, abs=0.004)
    assert np.mean(shown == targets) == pytest.approx(0.1, abs=0.003)
    assert set(shown[(shown != 999) & (shown != targets)]) == set(range(4, 999))
    assert (masked.inputs != batch["tokens"]).sum() == (shown != targets).sum()
    np.testing.assert_array_equal(masked.targets, np.take_along_axis(batch["tokens"], masked.positions, 1))


def test_every_position_is_as_likely_as_any_other_and_neighbours_are_independent():
    _, masked = mask([64] * 20_000, 64)
    chosen = np.zeros((20_000, 64))
    np.put_along_axis(chosen, masked.positions, masked.used, 1)
    assert np.abs(chosen[:, 1:-1].mean(0) - 0.15).max() < 0.01
    assert np.abs(np.corrcoef(chosen[:, 1:-1].T) - np.eye(62)).max() < 0.05


@pytest.mark.parametrize("rate", [0.15, 1.0])
def test_padding_and_framing_are_never_targets_and_short_rows_keep_the_rate(rate):
    batch, masked = mask([12] * 10_000, 128, rate)
    assert (masked.targets[masked.used] >= 5).all()
    np.testing.assert_array_equal(masked.inputs[:, 11:], batch["tokens"][:, 11:])
    assert masked.used.sum() / 100_000 == pytest.approx(rate, abs=0.002)


def test_a_prompt_is_never_masked_and_does_not_change_what_is():
    batch, plain = mask([31, 20, 5] * 100, 32)
    tokens = np.insert(batch["tokens"], 1, VOCABULARY.size, axis=1)[:, :-1]
    prompted = jax.device_get(mask_tokens(tokens, batch["lengths"] + 1, batch["keys"], VOCABULARY, 0.15))
    np.testing.assert_array_equal(
        prompted.inputs, np.insert(plain.inputs, 1, VOCABULARY.size, axis=1)[:, :-1]
    )
    np.testing.assert_array_equal(prompted.targets[prompted.used], plain.targets[plain.used])
