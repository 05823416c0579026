"""ELLE's two measures, at every validation of a lifelong run."""

import csv
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from data_pipeline.console import say
from data_pipeline.folders import Json
from robertax.continual.folder import LifelongFolder
from robertax.training.metrics import DOMAIN_METRIC, by_domain, read_records

_HARMED = 1.2


@dataclass(frozen=True)
class Point:
    stage: int
    domain: str  # The one that the stage brings.
    recovery: bool
    layers: int
    width: int
    step: int  # This and the FLOPs count from the start of the first stage, recoveries included.
    flops: float
    average_perplexity: float
    average_increased_perplexity: float | None
    perplexities: dict[str, float]


def average_perplexity(now: Mapping[str, float]) -> float:
    return statistics.geometric_mean(now.values())


def average_increased_perplexity(now: Mapping[str, float], when_learned: Mapping[str, float]) -> float | None:
    """Over the earlier domains: how far each has risen since its own stage ended."""
    return statistics.fmean(now[name] - then for name, then in when_learned.items()) if when_learned else None


def history(folder: LifelongFolder) -> list[Point]:
    """Of the stages that have finished."""
    points, steps, flops = [], 0, 0.0
    when_learned = dict((folder.start.result or {}).get("perplexities", {}))
    for number, domain in enumerate(folder.domains, 1):
        recovery, stage = folder.recovery(number, domain), folder.stage(number, domain)
        if not stage.result:
            break
        for run in (recovery, stage):
            if not run.result:
                continue
            model, settings = run.architecture, run.settings
            cost = model.training_flops(settings.data.length, settings.masking.rate)
            # The log may have failed, but the result has not.
            last = run.result | {DOMAIN_METRIC + name: x for name, x in run.result["perplexities"].items()}
            for record in [r for r in read_records(run.path) if r["step"] < last["step"]] + [last]:
                if (now := by_domain(record)) and None not in now.values():
                    place = (steps + record["step"], flops + cost * record.get("tokens", 0))
                    measures = (average_perplexity(now), average_increased_perplexity(now, when_learned))
                    points.append(
                        Point(
                            number, domain, run is recovery, model.layers, model.width, *place, *measures, now
                        )
                    )
            steps, flops = steps + run.result["step"], flops + cost * run.result["tokens"]
        when_learned[domain] = stage.result["perplexities"][domain]
    return points


def starting_point(folder: LifelongFolder) -> Json | None:
    """The `--init` model, with its perplexity on what it knew."""
    if not (perplexities := (folder.start.result or {}).get("perplexities")):
        return None
    model = folder.start.architecture
    return {"layers": model.layers, "width": model.width, "perplexities": perplexities}


def warn_of_harm(points: Sequence[Point]) -> None:
    """Forgetting is measured from a stage's end, so it would hide a stage that did damage."""
    last = points[-1]
    first = next(point for point in points if point.stage == last.stage and not point.recovery)
    before, after = first.perplexities[last.domain], last.perplexities[last.domain]
    if after > _HARMED * before:
        say(
            f"Warning: the stage raised the perplexity of its own domain, {last.domain}, "
            f"from {before:.4g} to {after:.4g}. It needs more train.steps or a lower "
            "optimizer.learning_rate, above all if it widens the model"
        )


def stage_ends(points: Sequence[Point]) -> list[Point]:
    return list({point.stage: point for point in points}.values())


def rows_of(points: Sequence[Point]) -> list[Json]:
    rows = [asdict(point) for point in points]
    for row in rows:
        row |= {DOMAIN_METRIC + name: value for name, value in row.pop("perplexities").items()}
    return rows


def write_table(path: Path, points: Sequence[Point]) -> None:
    rows = rows_of(points)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[-1]))
        writer.writeheader()
        writer.writerows(rows)
