"""What each stage of a lifelong run will do, worked out from the settings alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.tokenizers import Vocabulary
from robertax import pacing
from robertax.growth import Growth, plan_growth
from robertax.models.architecture import Architecture
from robertax.recipes import override
from robertax.settings import Settings


@dataclass(frozen=True)
class Stage:
    number: int
    domain: str
    earlier: tuple[str, ...]  # The domains that the model has already learned.
    growth: Growth
    settings: Settings  # With this stage's own shape and steps.
    recovery_steps: int

    @property
    def carries_moments(self) -> bool:
        return self.settings.lifelong.method == "elle" and self.growth.exact

    @property
    def replay_shares(self) -> tuple[float, float]:
        """At the first step and at the last."""
        lifelong = self.settings.lifelong
        if lifelong.method not in ("elle", "replay", "distill") or not self.earlier:
            return 0.0, 0.0
        if lifelong.final_replay is not None:
            return lifelong.replay, lifelong.final_replay
        # What is replayed last, at a low learning rate, is not forgotten again.
        rising = max(lifelong.replay, min(0.5, 5 * lifelong.replay))
        return lifelong.replay, rising if self.carries_moments else lifelong.replay

    def seed_for(self, use: str) -> int:
        return _seed(self.settings, self.number, use)


def plan_stages(
    settings: Settings,
    start: Architecture,
    vocabulary: Vocabulary,
    known: Sequence[str],
    domains: Sequence[str],
) -> list[Stage]:
    """`known` domains are those of the `--init` model, which takes the place of a recipe's first stage."""
    lifelong, is_elle = settings.lifelong, settings.lifelong.method == "elle"
    stages, model = [], start
    for number, domain in enumerate(domains, 1):
        place = number if settings.train.init else number - 1
        layers, width = model.layers, model.width
        if is_elle and place:
            layers += _entry(settings.growth.layers, place - 1)
            width += _entry(settings.growth.width, place - 1)
        steps = max(1, round(settings.train.steps * _entry(lifelong.stage_lengths, place)))
        try:
            own = override(settings, {"model.layers": layers, "model.width": width, "train.steps": steps})
            growth = plan_growth(
                model,
                layers=layers,
                width=width,
                method=settings.growth.method,
                noise=settings.growth.noise,
                seed=_seed(settings, number, "growth"),
            )
        except UserError as error:
            raise UserError(
                f"stage {number}, {domain}: {error} (see growth.layers and growth.width)"
            ) from None
        pacing.require_warmup_fits(own)
        if is_elle and lifelong.prompts:
            growth = growth.with_prompt(domain, vocabulary)
        earlier = (*known, *domains[: number - 1])
        recovers = not growth.exact if lifelong.recovery is None else lifelong.recovery
        recovery = (
            max(1, round(lifelong.recovery_length * steps)) if recovers and growth.enlarges and earlier else 0
        )
        own = replace(
            own, model=replace(own.model, heads=growth.after.heads, mlp_width=growth.after.mlp_width)
        )
        stages.append(Stage(number, domain, earlier, growth, own, recovery))
        model = growth.after.after_ramp()
    return stages


def _entry[Entry](entries: Sequence[Entry], place: int) -> Entry:
    return entries[min(place, len(entries) - 1)]


def _seed(settings: Settings, stage: int, use: str) -> int:
    return int(np.random.SeedSequence([settings.seed, stage, *use.encode()]).generate_state(1)[0])
