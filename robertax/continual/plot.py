"""Draws a lifelong run's perplexities through time."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from robertax.continual.forgetting import Point, stage_ends


def draw(path: Path, points: Sequence[Point]) -> None:
    figure_of(points).savefig(path, dpi=110, format="png")


def figure_of(points: Sequence[Point]) -> Figure:
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    # A model of random weights would flatten all the rest.
    shown = points if points[0].average_increased_perplexity is not None else points[1:]
    for domain in points[-1].perplexities:
        own = [point for point in shown if domain in point.perplexities]
        top.plot([p.step for p in own], [p.perplexities[domain] for p in own], ".-", label=domain)
    top.plot([p.step for p in shown], [p.average_perplexity for p in shown], "k--", label="average (AP)")
    plain_log_scale(top)
    top.set_ylabel("Validation perplexity")
    figure.legend(loc="outside right upper", frameon=False)
    later = [
        (p.step, p.average_increased_perplexity) for p in points if p.average_increased_perplexity is not None
    ]
    bottom.plot([step for step, _ in later], [rise for _, rise in later], "k.-")
    bottom.axhline(0, color="0.7", linewidth=0.8)
    shading = " (recovery is shaded)" * any(point.recovery for point in points)
    bottom.set(xlabel=f"Steps{shading}", ylabel="Forgetting (AP+)", xlim=(0, points[-1].step * 1.01))

    ends = stage_ends(points)
    starts = [0, *(end.step for end in ends[:-1])]
    for start, end in zip(starts, ends, strict=True):
        recovered = max((p.step for p in points if p.stage == end.stage and p.recovery), default=start)
        for axes in (top, bottom):
            axes.axvline(start, color="0.7", linewidth=0.8)
            axes.axvspan(start, recovered, color="0.92", linewidth=0)
    for before, end in pairwise(ends):
        if (end.layers, end.width) != (before.layers, before.width):
            top.axvline(before.step, color="0.2", linewidth=1.2, linestyle=":")
            place = (before.step, 1), (3, -11), ("data", "axes fraction"), "offset points"
            top.annotate("▲ grows", *place, fontsize=8)
    labels = top.secondary_xaxis("top")
    middles = [(start + end.step) / 2 for start, end in zip(starts, ends, strict=True)]
    labels.set_xticks(middles, [f"{end.domain}\n{end.layers} x {end.width}" for end in ends])
    labels.tick_params(length=0)
    return figure


def plain_log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 1)))
