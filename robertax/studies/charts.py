"""The report's figures of training curves and of sweeps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from data_pipeline.folders import Json
from robertax.studies.outcomes import LOSS
from robertax.studies.tables import printable, text_of

type Traces = Mapping[str, Sequence[Json]]  # Each run's records, by its label.
_MOST_POINTS, _MOST_LABELS, _LONGEST_LABEL = 400, 24, 60
_CLOCKS = {"step": "Steps", "tokens": "Tokens", "seconds": "Seconds of training"}
_WIDTH = 10.8


def loss_curves(traces: Traces) -> Figure:
    figure, panels = _panels(traces, len(_CLOCKS), sharey=True)
    for axes, (clock, label) in zip(panels, _CLOCKS.items(), strict=True):
        for colour, records in zip(_colours(len(traces)), traces.values(), strict=True):
            axes.plot(*_series(records, clock, "loss"), color=colour, alpha=0.25, linewidth=0.8)
            axes.plot(*_series(records, clock, LOSS), ".-", color=colour, markersize=4)
        _set_clock(axes, traces, clock, label)
    panels[0].set_ylabel("Loss, in nats")
    # A run that exploded would flatten all the rest.
    if starts := [records[0][LOSS] for records in traces.values() if records[0].get(LOSS)]:
        low, high = panels[0].get_ylim()
        least = panels[0].dataLim.ymin
        if high > (ceiling := 1.1 * max(starts)) > least:
            panels[0].set_ylim(max(low, least - 0.05 * (ceiling - least)), ceiling)
    return figure


def metric_curves(traces: Traces, labels: Mapping[str, str]) -> Figure:
    """A panel for each of those metrics that any run has."""
    found = [name for name in labels if any(_series(records, "step", name)[0] for records in traces.values())]
    figure, panels = _panels(traces, max(1, len(found)))
    for axes, name in zip(panels, found, strict=False):
        for colour, records in zip(_colours(len(traces)), traces.values(), strict=True):
            steps, values = _series(records, "step", name)
            axes.plot(steps, values, ".-" if len(steps) < 10 else "-", color=colour, linewidth=1.1)
        _set_clock(axes, traces, "step", "Steps")
        axes.set_ylabel(labels[name])
        if name == "noise_scale":
            axes.set_yscale("log")
        elif not name.startswith("validation"):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        _plain(axes.yaxis)
    return figure


def heat_map(analysis: Json) -> Figure:
    sizes, rates = (sorted({row[key] for row in analysis["grid"]}) for key in ("batch_size", "learning_rate"))
    losses = np.full((len(rates), len(sizes)), np.nan)
    places = [(rates.index(row["learning_rate"]), sizes.index(row["batch_size"])) for row in analysis["grid"]]
    for place, row in zip(places, analysis["grid"], strict=True):
        losses[place] = np.fmin(losses[place], row["loss"] or np.nan)
    shape = min(_WIDTH, 2.6 + 0.9 * len(sizes)), min(_WIDTH, 1.2 + 0.42 * len(rates))
    figure = Figure(shape, layout="constrained")
    axes, palette = figure.subplots(), colormaps["viridis_r"]
    image = axes.imshow(losses, palette, origin="lower", aspect="auto")
    for y, x in dict.fromkeys(places):
        has_loss = math.isfinite(loss := losses[y, x])
        colour = (
            "#b3261e" if not has_loss else "white" if sum(palette(image.norm(loss))[:3]) < 1.4 else "black"
        )
        axes.text(x, y, f"{loss:.3f}" if has_loss else "diverged", ha="center", va="center", color=colour)
    for row in analysis["best"]:
        corner = sizes.index(row["batch_size"]) - 0.47, rates.index(row["learning_rate"]) - 0.45
        axes.add_patch(
            Rectangle(corner, 0.94, 0.9, fill=False, color="#e4322b", lw=2, visible=bool(row["loss"]))
        )
    axes.set_xticks(range(len(sizes)), map(text_of, sizes))
    axes.set_yticks(range(len(rates)), map(text_of, rates))
    axes.set(xlabel="Batch size, in rows", ylabel="Peak learning rate")
    figure.colorbar(image, label="Final loss")
    return figure


def fit_curves(analysis: Json) -> Figure:
    figure, targets = Figure((_WIDTH, 3.9), layout="constrained"), analysis["targets"]
    by_steps, by_tokens, by_loss = figure.subplots(1, 3)
    colours = colormaps["viridis"](np.linspace(0.85, 0, len(targets)))
    for colour, target in zip(colours, targets, strict=True):
        rows = [row for row in target["batches"] if row["steps"]]
        sizes, steps, tokens = ([row[key] for row in rows] for key in ("batch_size", "steps", "tokens"))
        by_steps.plot(sizes, steps, "o", color=colour, markersize=4, label=f"loss {target['target_loss']}")
        by_tokens.plot(sizes, tokens, "o", color=colour, markersize=4)
        if target["curve"]:
            (least, critical), between = target["curve"], np.geomspace(sizes[0], sizes[-1])
            fitted, length = least * (1 + critical / between), tokens[0] / (steps[0] * sizes[0])
            by_steps.plot(between, fitted, color=colour, linewidth=1)
            by_tokens.plot(between, fitted * between * length, color=colour, linewidth=1)
        _mark_bend(by_loss, target, colour)
    every = [row["batch_size"] for row in analysis["best"]]
    for axes, label in [(by_steps, "Steps to reach the loss"), (by_tokens, "Tokens to reach the loss")]:
        axes.set(xscale="log", yscale="log", xlabel="Batch size, in rows", ylabel=label)
        axes.set_xticks(every, map(text_of, every))
        axes.set_xticks([], minor=True)
    scales = [(target["target_loss"], target["noise_scale"] or np.nan) for target in targets]
    by_loss.plot(*zip(*scales, strict=True), "x--", color="0.35", linewidth=1, label="noise scale (estimate)")
    by_loss.plot([], [], "^", color="0.35", label="only a bound")
    by_loss.axhspan(every[0], every[-1], color="0.94", zorder=0, label="sizes tested")
    by_loss.set(yscale="log", xlabel="Target loss", ylabel="Critical batch size, with its 95% interval")
    by_loss.invert_xaxis()
    for axes in figure.axes:
        _plain(axes.yaxis)
    figure.legend(loc="outside lower center", ncols=9, columnspacing=1, handletextpad=0.2)
    return figure


def _mark_bend(axes: Axes, target: Json, colour: Any) -> None:
    """A bound is a triangle that points to where the bend may lie."""
    loss, size, (low, high) = target["target_loss"], target["critical_batch_size"], target["interval"]
    if size:
        axes.errorbar(loss, size, [[size - low], [high - size]], fmt="o", color=colour, capsize=3)
    elif low or high:
        axes.plot(loss, low or high, "^" if low else "v", color=colour)


def _panels(traces: Traces, count: int, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    labels = [printable(label) for label in traces][:_MOST_LABELS]
    labels = [x if len(x) <= _LONGEST_LABEL else "…" + x[1 - _LONGEST_LABEL :] for x in labels]
    columns = max(1, 150 // (max(map(len, labels)) + 8))
    height = 3.3 + 0.2 * math.ceil(len(labels) / columns)
    figure = Figure((min(_WIDTH, 2 + 4.4 * count), height), layout="constrained")
    swatches = [Rectangle((0, 0), 1, 1, color=colour) for colour in _colours(len(traces))[: len(labels)]]
    columns = max(1, round(columns * figure.get_figwidth() / _WIDTH - 0.49))
    figure.legend(swatches, labels, loc="outside lower center", ncols=columns, handlelength=1)
    return figure, list(figure.subplots(1, count, sharey=sharey, squeeze=False)[0])


def _colours(count: int) -> list[Any]:
    return list(
        colormaps["tab10"](range(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))
    )


def _series(records: Sequence[Json], clock: str, name: str) -> tuple[list[float], list[float]]:
    """Without step 0, which is far above the rest. Many points are averaged into fewer."""
    points: list[Any] = [
        (record[clock], record[name]) for record in records if record["step"] and record.get(name) is not None
    ]
    if len(points) > _MOST_POINTS:
        parts: list[np.ndarray] = np.array_split(np.array(points), _MOST_POINTS)
        points = [part.mean(0) for part in parts]
    return [x for x, _ in points], [y for _, y in points]


def _set_clock(axes: Axes, traces: Traces, clock: str, label: str) -> None:
    ends = [end for records in traces.values() if (end := records[-1][clock])]
    axes.set(xlabel=label, xscale="log" if ends and max(ends) >= 8 * min(ends) else "linear")
    _plain(axes.xaxis)


def _plain(axis: Axis) -> None:
    def short(value: float, _: object) -> str:
        units = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3, "": 1}
        unit = next((name for name, size in units.items() if abs(value) >= size), "")
        return f"{value / units[unit]:.4g}{unit}"

    low, high = sorted(axis.get_view_interval())
    is_log = axis.get_scale() == "log" and high > 4 * low
    axis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)) if is_log else MaxNLocator(5)
    )
    axis.set_major_formatter(FuncFormatter(short))
    axis.set_minor_formatter(NullFormatter())
    axis.grid(color="0.92")
    axis.axes.set_axisbelow(True)
