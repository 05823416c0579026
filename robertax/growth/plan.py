"""Decides which old layer, channel, head and MLP unit each one of a larger model copies."""

from dataclasses import dataclass, replace

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.tokenizers import Vocabulary
from robertax.models.architecture import Architecture
from robertax.settings import GrowthSettings

# Streams of random numbers, beside the seed.
_LAYERS, _CHANNELS, _HEADS, _UNITS = range(4)


@dataclass(frozen=True)
class Growth:
    before: Architecture
    after: Architecture
    exact: bool
    noise: float
    seed: int
    layer_sources: tuple[int, ...]
    new_token: tuple[int, int] | None = None  # A row of the token table, and the row that it copies.

    @property
    def enlarges(self) -> bool:
        return (self.before.layers, self.before.width) != (self.after.layers, self.after.width)

    def sources(self, axis: str, layer: int | None) -> np.ndarray | None:
        """The old index behind each index of a named axis. None if the axis stays as it is."""
        before, after = self.before, self.after
        if axis == "vocab" and self.new_token:
            rows = np.arange(after.vocab_size)
            rows[self.new_token[0]] = self.new_token[1]
            return rows
        if before.width == after.width or axis not in ("width", "heads", "mlp"):
            return None
        if axis == "mlp":
            return self._choose(before.mlp_width, after.mlp_width, _UNITS, layer)
        if axis == "width" and not self.exact:
            return self._choose(before.width, after.width, _CHANNELS, None)
        # With one choice for channels and heads, an optimizer's vector of either is grown alike.
        heads = self._choose(before.heads, after.heads, _HEADS, None if self.exact else layer)
        return (heads[:, None] * before.head_size + np.arange(before.head_size)).ravel()

    def with_prompt(self, domain: str, vocabulary: Vocabulary) -> Growth:
        """Also add a domain's prompt. It starts as the one before it, or else as the start token."""
        if domain in self.after.prompts:
            return self
        row = vocabulary.size + len(self.after.prompts)
        source = row - 1 if self.after.prompts else vocabulary.start
        return replace(self, after=self.after.with_prompt(domain, vocabulary), new_token=(row, source))

    def _choose(self, old: int, new: int, stream: int, layer: int | None) -> np.ndarray:
        rng = np.random.default_rng([self.seed, stream, layer or 0])
        # Copying all equally often, where the sizes allow it, leaves LayerNorm's statistics as they were.
        copies = (
            np.resize(rng.permutation(old), new - old) if self.exact else rng.integers(old, size=new - old)
        )
        return np.concatenate([np.arange(old), copies])


def plan_growth(
    model: Architecture,
    *,
    layers: int | None = None,
    width: int | None = None,
    method: str = GrowthSettings.method,
    noise: float = GrowthSettings.noise,
    seed: int = 0,
) -> Growth:
    """Growth to `layers` and `width`. Heads keep their size, and the MLP its ratio to the width."""
    layers, width = model.layers if layers is None else layers, model.width if width is None else width
    if method not in ("exact", "elle"):
        raise UserError(f"there is no growth method {method}: use exact or elle")
    if layers < model.layers or width < model.width:
        raise UserError(
            f"a model of {model.layers} layers of width {model.width} cannot shrink to {layers} of {width}"
        )
    if spare := width % model.head_size:
        raise UserError(
            f"a width of {width} is not a whole number of this model's heads of {model.head_size}: "
            f"try {width - spare} or {width - spare + model.head_size}"
        )
    layer_sources, copied = _choose_layers(model, layers, np.random.default_rng([seed, _LAYERS]))
    after = replace(
        model,
        layers=layers,
        width=width,
        heads=width // model.head_size,
        mlp_width=model.mlp_width * width // model.width,
        copied_layers=copied,
    )
    growth = Growth(model, after, method == "exact", noise, seed, layer_sources)
    return replace(growth, after=replace(after, norm_weights=_norm_weights(growth)))


def _choose_layers(
    model: Architecture, layers: int, rng: np.random.Generator
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each layer's source, and the layers that have had their turn. A copy follows its source."""
    sources, copied = list(range(model.layers)), np.isin(range(model.layers), model.copied_layers)
    while len(sources) < layers:
        chosen = rng.choice(np.flatnonzero(~copied))
        sources.insert(chosen, sources[chosen])
        copied[chosen] = True
        copied = np.insert(copied, chosen, True)
        copied &= not copied.all()
    return tuple(sources), tuple(np.flatnonzero(copied).tolist())


def _norm_weights(growth: Growth) -> tuple[float, ...]:
    """A channel's copies share its weight, so that LayerNorm's mean and variance do not change."""
    if (sources := growth.sources("width", None)) is None:
        return growth.before.norm_weights
    weights = np.array(growth.before.norm_weights or np.ones(growth.before.width))
    weights = (weights / np.bincount(sources) if growth.exact else weights)[sources]
    return (
        ()
        if np.allclose(weights, weights[0], rtol=1e-9, atol=0)
        else tuple((weights / weights.mean()).tolist())
    )
