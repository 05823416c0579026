"""Where a run stands after `done` steps: its rows and tokens, its phase, and its place in each ramp."""

from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache, partial

from data_pipeline.errors import UserError
from robertax.settings import Settings, TrainSettings

_MOST_STEPS = 2**31


def rows_before(train: TrainSettings, done: int) -> int:
    """While the batch grows, each multiple of the first size lasts as long as the others."""
    first = train.smallest_batch
    rises, steps = train.batch_size // first - 1, train.ramp_steps
    return first * (done + sum(max(0, done + -rise * steps // rises) for rise in range(1, rises + 1)))


def size_after(train: TrainSettings, done: int) -> int:
    """Of the next batch."""
    return rows_before(train, done + 1) - rows_before(train, done)


def tokens_before(settings: Settings, done: int) -> int:
    """Rows times their length, so with any padding."""
    short, rows = (rows_before(settings.train, step) for step in (min(done, _short_steps(settings)), done))
    return short * (settings.data.first_length or 0) + (rows - short) * settings.data.length


def steps_for(settings: Settings, tokens: int) -> int:
    """Of the shortest run that trains on that many."""

    def total(steps: int) -> int:
        return tokens_before(replace(settings, train=replace(settings.train, steps=steps)), steps)

    if (steps := bisect_left(range(_MOST_STEPS), tokens, key=total)) == _MOST_STEPS:
        raise UserError(f"train.tokens={tokens:,} takes over 2**31 steps: raise train.batch_size")
    return steps


def ramp_left(settings: Settings, done: int) -> float:
    """The share of a widened model's ramp that is still to go."""
    return max(0.0, 1 - done / max(1, round(settings.growth.ramp * settings.train.steps)))


def masking_rate(settings: Settings, done: int) -> float:
    first, last = settings.masking.rate, settings.masking.final_rate or settings.masking.rate
    return first + (last - first) * min(1, done / max(1, settings.train.steps - 1))


@lru_cache(maxsize=8)
def warmup_steps(settings: Settings) -> int:
    optimizer, steps = settings.optimizer, settings.train.steps
    if optimizer.warmup_tokens is not None:
        tokens: float = optimizer.warmup_tokens
    elif optimizer.warmup_steps is not None:
        return optimizer.warmup_steps
    elif settings.train.tokens:
        tokens = optimizer.warmup * tokens_before(settings, steps)
    else:
        return round(optimizer.warmup * steps)
    return bisect_left(range(_MOST_STEPS), tokens, key=partial(tokens_before, settings))


def require_warmup_fits(settings: Settings) -> None:
    if (warmup := warmup_steps(settings)) > settings.train.steps:
        name = "optimizer.warmup_" + ("steps" if settings.optimizer.warmup_tokens is None else "tokens")
        raise UserError(f"{name} comes to {warmup:,} steps, and the run has only {settings.train.steps:,}")


def phases(settings: Settings) -> list[tuple[int, Settings]]:
    """The step at which each shape of batch ends, and the settings for it."""
    data, train, short, found = settings.data, settings.train, _short_steps(settings), []
    for end in sorted({short, train.ramp_steps, train.steps} - {0}):
        own_data = replace(data, length=data.first_length or 0) if end <= short else data
        own_train = train if end <= train.ramp_steps else replace(train, first_batch_size=None)
        found.append((end, replace(settings, data=own_data, train=own_train)))
    return found


def at_step(settings: Settings, step: int) -> Settings:
    """With the length at which that step was trained and is scored."""
    return next(own for end, own in phases(settings) if step <= end)


def starts_short(settings: Settings) -> bool:
    return _short_steps(settings) > 0


def _short_steps(settings: Settings) -> int:
    data = settings.data
    return round(data.first_share * settings.train.steps) * ((data.first_length or data.length) < data.length)
