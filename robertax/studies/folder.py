"""A sweep's folder: an ordinary run for each point of its grids. Several jobs may fill it at once."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from typing import NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.storage.locks import holder_of
from robertax.grid import name_of
from robertax.recipes import DECLARED, flatten
from robertax.settings import Settings
from robertax.studies.outcomes import DIVERGED, FINISHED, Outcome, outcome_of
from robertax.training.folder import Folder
from robertax.training.run_folder import RunFolder, different_inputs

# Only runs that differ in one of these are meant to differ in their inputs.
_INPUTS = (
    *(f"data.{name}" for name in ("train", "valid", "tokenizer", "text_", "documents")),
    *("model.vocab_size", "model.family", "train.init", "train.objective"),
)


class Cell(NamedTuple):
    name: str
    point: Json
    outcome: Outcome | None  # None until it has started.

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None and self.outcome.status in (FINISHED, DIVERGED)


class SweepFolder(Folder):
    kind = "sweep"

    @property
    def shared(self) -> Json:
        """The settings of its first run. All runs have them, but for those in a grid.

        Until a run matters there are none, and the sweep may start over as another.
        """
        return self._manifest["settings"] if any(_matters(self.run(name)) for name in self._points) else {}

    @property
    def targets(self) -> list[float]:
        """The losses that the last command asked about."""
        return self._manifest.get("targets", [])

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def cells(self) -> list[Cell]:
        """All that have started, and those of the last grid that have not. For one host to read."""
        runs = {name: self.run(name) for name in self._points}
        planned = set(self._manifest.get("planned", []))
        return [
            Cell(name, self._points[name], outcome_of(run) if run.starts else None)
            for name, run in runs.items()
            if run.starts or name in planned
        ]

    def names_for(self, runs: Sequence[Settings], keys: Sequence[str]) -> list[str]:
        """A run that is here keeps its name, whichever `keys` the grid had then."""
        return self._merged(runs, keys)[0]

    def enrol(
        self,
        runs: Sequence[Settings],
        keys: Sequence[str],
        inputs: Json,
        targets: Sequence[float] | None = None,
    ) -> list[str]:
        """Lists runs that belong here, and returns their names. `inputs` are the first one's.

        With `targets`, they are a command's whole grid.
        """
        with self.locked("wait"):
            (names, points), shared = self._merged(runs, keys), self.shared
            known, own = self._manifest["inputs"] if shared else {}, points[names[0]]
            for name, before in known.items():
                is_alike = all(points[name][key] == own[key] for key in own if key.startswith(_INPUTS))
                others = different_inputs(before, inputs)
                if others and is_alike and _matters(self.run(name), is_ours=name == names[0]):
                    self._refuse([f"different {key}" for key in others])
            plan = {} if targets is None else {"planned": names, "targets": list(targets)}
            self._record(
                settings=shared or _plain(runs[0]), points=points, inputs=known | {names[0]: inputs}, **plan
            )
        return names

    @property
    def _points(self) -> dict[str, Json]:
        return self._manifest.get("points", {})

    def _merged(self, runs: Sequence[Settings], keys: Sequence[str]) -> tuple[list[str], dict[str, Json]]:
        values, shared = list(map(_plain, runs)), self.shared
        known = self._points if shared else {}
        # A later release has more settings.
        shared = _plain(Settings()) | (shared or values[0])
        keys = list(dict.fromkeys([*next(iter(known.values()), {}), *keys]))
        loose = {*keys, *(name for name, field in DECLARED.items() if field.metadata["free"])}
        # Each of these follows from another setting.
        loose |= {"train.steps"} if "train.tokens" in keys or shared["train.tokens"] else set()
        loose |= {"optimizer.reference_batch_size"} if "optimizer.scaling" in keys else set()
        self._refuse(
            [
                f"{key}={shared[key]} (not {x})"
                for key, x in values[0].items()
                if key not in loose and shared[key] != x
            ]
        )

        points = {name: {key: point.get(key, shared[key]) for key in keys} for name, point in known.items()}
        named, names = {str(point): name for name, point in points.items()}, []
        for own in values:
            point = {key: own[key] for key in keys}
            if str(point) not in named:
                options = (name_of(point) + f"-{number}" * (number > 1) for number in count(1))
                named[str(point)] = name = next(name for name in options if name not in points)
                points[name] = point
            names.append(named[str(point)])
        return names, points

    def _refuse(self, differences: Sequence[str]) -> None:
        if differences:
            raise UserError(
                f"{self.path} was started with {', '.join(differences)}: "
                "keep that, put a setting's values in a --grid, or choose a new --out"
            )


def _matters(run: RunFolder, is_ours: bool = False) -> bool:
    """Whether it has something to lose, or a job is at work on it."""
    return bool(run.has_begun or run.divergence or (not is_ours and holder_of(run.path)))


def _plain(settings: Settings) -> Json:
    """As the manifest gives it back."""
    return json.loads(json.dumps(flatten(asdict(settings))))
