"""The learning rate of each step. It is an argument of the step, so changing it compiles nothing."""

import math
from collections.abc import Callable
from functools import partial

from robertax import pacing
from robertax.settings import Settings

_POWERS = {"off": 0.0, "sqrt": 0.5, "linear": 1.0}


def learning_rate(settings: Settings, done: int) -> float:
    """Of the update that follows `done` steps. On the host, as an optax schedule would stall the device."""
    optimizer, clock = settings.optimizer, _clock(settings)
    now, top, end = clock(done), clock(pacing.warmup_steps(settings)), clock(settings.train.steps)
    if now < top:
        share = now / top
    elif optimizer.schedule == "linear":
        share = (end - now) / (end - top)
    elif optimizer.schedule == "cosine":
        share = (1 + math.cos(math.pi * (now - top) / (end - top))) / 2
    elif optimizer.schedule == "inverse-sqrt":
        share = (max(top, clock(1)) / max(now, clock(1))) ** 0.5
    elif optimizer.schedule == "wsd":
        share = min(1, (end - now) / min(optimizer.cooldown * end, end - top))
    else:
        share = 1
    return peak_rate(settings, pacing.size_after(settings.train, done)) * share


def peak_rate(settings: Settings, batch_size: int) -> float:
    optimizer = settings.optimizer
    growth = batch_size / (optimizer.reference_batch_size or settings.train.batch_size)
    return optimizer.learning_rate * growth ** _POWERS[optimizer.scaling]


def _clock(settings: Settings) -> Callable[[int], int]:
    """The two differ only where the batch or the length changes."""
    return partial(pacing.tokens_before, settings) if settings.train.tokens else int
