"""A sweep's answer: the best rate for each batch, the steps to each loss, and the critical batch size."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from data_pipeline.folders import Json
from robertax.optim.schedule import learning_rate
from robertax.pacing import warmup_steps
from robertax.studies.critical import ABOVE, BELOW, WITHIN, fit_critical_batch
from robertax.studies.folder import Cell
from robertax.studies.outcomes import DIVERGED, FINISHED, LOSS, Arrival, Outcome
from robertax.studies.tables import describe

type Seeds = list[Outcome]  # Runs that differ in nothing else.
# Each value of any other setting in the grid gets an analysis of its own.
_COMPARED = ("train.batch_size", "optimizer.learning_rate", "train.steps", "train.tokens", "seed")
_TARGETS = 6
_NEAR_PEAK = 0.75
_WARM_UPS = 2  # A run that arrives in fewer spent much of its time at a lower rate.


def study(cells: Sequence[Cell], targets: Sequence[float] = ()) -> Json:
    """Its headline is that of the analysis which holds the best loss."""
    ended = [(cell.point, cell.outcome) for cell in cells if cell.outcome and cell.has_ended]
    varied = [key for key in cells[0].point if len({str(point[key]) for point, _ in ended}) > 1]
    apart = [key for key in varied if key not in _COMPARED]
    groups = _grouped(ended, lambda pair: str([pair[0][key] for key in apart])).values()
    analyses: list[Json] = [
        {"settings": {key: group[0][0][key] for key in apart}} | _analyse([run for _, run in group], targets)
        for group in groups
    ]
    chief = min(analyses, key=lambda each: _lowest(each["best"]), default=_analyse([], ()))
    warnings = [
        f"{describe(each['settings'])}: " * bool(apart) + text
        for each in analyses
        for text in each["warnings"]
    ]
    if left := len(cells) - len(ended):
        warnings.append(f"{left} of the {len(cells)} runs have not ended, and are left out")
    return {"runs": list(map(_row, cells)), **chief["headline"], "warnings": warnings, "analyses": analyses}


def _row(cell: Cell) -> Json:
    row: Json = {"run": cell.name, "settings": cell.point, "status": "not started", "loss": None}
    if outcome := cell.outcome:
        row |= {"status": outcome.status, **outcome.result}
        row |= {"seconds": outcome.records[-1]["seconds"]} if outcome.records else {}
    return row


def _analyse(runs: Sequence[Outcome], asked: Sequence[float]) -> Json:
    by_size = _grouped(runs, lambda run: run.settings.train.batch_size)
    tried = {
        size: list(
            _grouped(by_size[size], lambda run: (run.learning_rate, run.settings.train.steps)).values()
        )
        for size in sorted(by_size)
    }
    grid = [_final(seeds) for own in tried.values() for seeds in own]
    best = [
        min((row for row in grid if row["batch_size"] == size), key=lambda row: row["loss"] or math.inf)
        for size in tried
    ]
    targets = [_target(loss, tried) for loss in sorted(set(asked or _levels(tried)), reverse=True)]
    # The bend moves as the loss falls, so the lowest loss that shows it says most about a real run.
    chosen = [each for each in targets if each["verdict"] == WITHIN] or [
        each for each in targets if _reached(each) == max(map(_reached, targets))
    ]
    headline = chosen[-1] if chosen else _target(None, {})
    keys = ("critical_batch_size", "interval", "verdict", "target_loss", "noise_scale")
    return {
        "headline": {key: headline[key] for key in keys},
        "grid": grid,
        "best": best,
        "targets": targets,
        "warnings": _warnings(grid, best, headline),
    }


def _final(seeds: Seeds) -> Json:
    """With one seed that diverged, it has no loss."""
    train, losses = seeds[0].settings.train, [run.loss for run in seeds if run.loss is not None]
    loss = statistics.fmean(losses) if len(losses) == len(seeds) else None
    return {
        "batch_size": train.batch_size,
        "steps": train.steps,
        "learning_rate": seeds[0].learning_rate,
        "loss": loss,
        "spread": statistics.stdev(losses) if loss and losses[1:] else None,
        "perplexity": loss and math.exp(loss),
        "seeds": len(seeds),
        DIVERGED: len(seeds) - len(losses),
    }


def _levels(tried: Mapping[int, list[Seeds]]) -> list[float]:
    """From half way through the worst batch size's best run, to the lowest loss that three sizes reach."""

    def lowest(own: list[Seeds], share: float) -> float:
        def reached(run: Outcome) -> float:
            early = (x[LOSS] for x in run.scores if x["step"] <= share * run.settings.train.steps)
            return min(early, default=math.inf) if run.status == FINISHED else math.inf

        return min(max(map(reached, seeds)) for seeds in own)

    if not (ends := sorted(filter(math.isfinite, (lowest(own, 1) for own in tried.values())))):
        return []
    top = max(filter(math.isfinite, [*ends, *(lowest(own, 0.5) for own in tried.values())]))
    return [math.ceil(1000 * loss) / 1000 for loss in np.linspace(top, ends[:3][-1], _TARGETS)]


def _target(loss: float | None, tried: Mapping[int, list[Seeds]]) -> Json:
    """A rate counts only if every seed got there."""
    rows, scales = [], []
    for size, own in tried.items():
        found: list[tuple[Outcome, Arrival]] = []
        for seeds in own:
            arrivals = [arrival for run in seeds if loss is not None and (arrival := run.arrival(loss))]
            if len(arrivals) == len(seeds):
                found.append((seeds[0], _mean(arrivals)))
        row: Json = {"batch_size": size, "learning_rate": None, **dict.fromkeys(Arrival._fields)}
        if found:
            run, arrival = min(found, key=lambda pair: pair[1].steps)
            last = learning_rate(run.settings, max(0, math.ceil(arrival.steps) - 1))
            row |= {"learning_rate": run.learning_rate, **arrival._asdict()}
            row["near_peak"] = last >= _NEAR_PEAK * run.learning_rate
            row["past_warmup"] = arrival.steps >= _WARM_UPS * warmup_steps(run.settings)
            scales += [arrival.noise_scale] if arrival.noise_scale else []
        rows.append(row)
    fitted = [row for row in rows if row["steps"]]
    missed = [row["batch_size"] for row in rows if row["steps"] is None]
    fit = fit_critical_batch([row["batch_size"] for row in fitted], [row["steps"] for row in fitted], missed)
    noise_scale = statistics.median(scales) if scales else None
    return {"target_loss": loss, **fit, "noise_scale": noise_scale, "batches": rows}


def _mean(arrivals: Sequence[Arrival]) -> Arrival:
    steps, tokens, seconds, scales = zip(*arrivals, strict=True)
    mean = statistics.fmean
    return Arrival(mean(steps), mean(tokens), mean(seconds), mean(scales) if all(scales) else None)


def _warnings(grid: Sequence[Json], best: Sequence[Json], headline: Json) -> list[str]:
    sizes: dict[str, dict[int, None]] = defaultdict(dict)
    fastest = [row for row in headline["batches"] if row["steps"]] if best[1:] else []
    finals = {row["batch_size"]: row["learning_rate"] for row in best}
    for row in [*(row for row in best if row["loss"]), *fastest]:
        is_best = row["learning_rate"] == finals[row["batch_size"]]
        rate = "the best learning rate" if is_best else f"the fastest rate to {headline['target_loss']}"
        rates = {each["learning_rate"] for each in grid if each["batch_size"] == row["batch_size"]}
        if len(rates) == 1 and best[1:]:
            sizes["only one learning rate was tried, and a better one may exist"][row["batch_size"]] = None
        for edge, word, cure in [(min, "lowest", "lower"), (max, "highest", "higher")]:
            if len(rates) > 1 and row["learning_rate"] == edge(rates):
                text = f"{rate} is the {word} tried, at the grid's edge: add a {cure} one"
                sizes[text][row["batch_size"]] = None
        if not row.get("past_warmup", True):
            text = (
                f"the loss reached {headline['target_loss']} within twice the warm-up, which therefore "
                "shapes the fit: shorten it, or aim for a lower loss"
            )
            sizes[text][row["batch_size"]] = None
        elif not row.get("near_peak", True):
            text = (
                f"the loss reached {headline['target_loss']} with the rate far from its peak, so the "
                "schedule shapes the fit: aim for a higher loss, or keep the rate up longer in a new --out"
            )
            sizes[text][row["batch_size"]] = None
    for row in best:
        if not row["loss"]:
            sizes["every learning rate diverged: add a lower one"][row["batch_size"]] = None
    for row in headline["batches"] if best[1:] else []:
        if row["steps"] is None:
            text = f"the loss never reached {headline['target_loss']}, so the fit leaves them out"
            sizes[text][row["batch_size"]] = None
    for verdict, edge, cure in [(ABOVE, max, "larger"), (BELOW, min, "smaller")]:
        if headline["verdict"] == verdict:
            sizes[f"the steps show no bend yet: add {cure} batches"][edge(finals)] = None
    if headline["critical_batch_size"] and len(fastest) == 3:
        text = "the fit has only three points, and its interval may be narrow by chance: add more sizes"
        sizes[text] = dict.fromkeys(row["batch_size"] for row in fastest)
    return [f"with batches of {', '.join(map(str, sorted(own)))}, {text}" for text, own in sizes.items()]


def _reached(target: Json) -> int:
    return sum(bool(row["steps"]) for row in target["batches"])


def _lowest(rows: Sequence[Json]) -> float:
    return min(row["loss"] or math.inf for row in rows)


def _grouped[Item](items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
