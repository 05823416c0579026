"""What a checkpoint holds beside the arrays: the place in the data, and how the loss has behaved."""

import math
from dataclasses import dataclass, replace

from robertax import pacing
from robertax.settings import Settings
from robertax.training.noise import moving_mean

# The loss is smoothed over this many steps and rows at least, so that one hard batch is no spike.
_SMOOTHED_STEPS, _SMOOTHED_ROWS = 10, 512
# Nats by which it may drift up in a whole run, as when the share of replay or of masks rises.
_DRIFT = 5.0
_ROW_NOISE = 9.0  # Nats by which one row can be easier than the rest. It matters in the first few.
_CALM_SHARE = 0.25  # Of `guard.spike`.


@dataclass(frozen=True)
class Progress:
    """Python's integers do not wrap at 2**31."""

    step: int = 0
    tokens: int = 0
    rows: int = 0  # The number of the next row.
    length: int = 0  # Of the rows whose loss is watched. At another, it starts afresh.
    watched: int = 0  # Steps.
    smoothed: float = 0.0
    level: float = 0.0  # The lowest that the smoothed loss has been.
    calm_step: int = 0  # The last at which it was near that level.
    spike_step: int | None = None  # Since when it has been in a spike.
    spikes: tuple[int, ...] = ()  # The calm step before each.
    signal: float = 0.0  # The smoothed parts of the gradient noise scale.
    noise: float = 0.0

    @property
    def noise_scale(self) -> float | None:
        """An estimate, in rows."""
        return self.noise / self.signal if self.signal > 0 and self.noise > 0 else None

    def hearing(self, signal: float, noise: float) -> Progress:
        """With its step's estimates, which are not finite if its batch had a single part."""
        if not math.isfinite(signal + noise):
            return self
        signal, noise = moving_mean(self.signal, signal, self.step), moving_mean(self.noise, noise, self.step)
        return replace(self, signal=signal, noise=noise)

    def watching(self, loss: float, settings: Settings) -> Progress:
        """With the loss of its step."""
        margin, length = settings.guard.spike or math.inf, settings.data.length
        size = pacing.size_after(settings.train, self.step - 1)
        watched = self.watched * (length == self.length) + 1
        window = max(_SMOOTHED_STEPS, _SMOOTHED_ROWS / size)
        smoothed = self.smoothed + (loss - self.smoothed) / min(watched, window)
        level = smoothed + _ROW_NOISE / math.sqrt(watched * size) * (watched < window)
        if watched > 1:
            level = min(level, self.level + (0 if self.spike_step else _DRIFT / settings.train.steps))
        now = replace(self, length=length, watched=watched, smoothed=smoothed, level=level, spike_step=None)
        if smoothed <= level + _CALM_SHARE * margin:
            return replace(now, calm_step=self.step)
        if smoothed <= level + margin:
            return now
        spikes = tuple(sorted({*self.spikes, self.calm_step}))
        return replace(now, spike_step=self.spike_step or self.step, spikes=spikes)

    def protected(self, saved: list[int]) -> list[int | None]:
        """Of the `saved` steps, the last before each spike, and before a rise that may become one."""
        rises = [*self.spikes, *[self.calm_step] * (self.watched > 0 and self.calm_step < self.step)]
        return [last_before(calm, saved) for calm in rises]


def last_before(calm_step: int, saved: list[int]) -> int | None:
    """The loss of a step judges the weights of the one before."""
    return max((step for step in saved if step < calm_step), default=None)
