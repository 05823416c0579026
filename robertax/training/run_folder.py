"""A run's folder: what it was started with, what has changed since, and how each start ended."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, asdict, fields

from data_pipeline.console import say
from data_pipeline.entries import require_entries
from data_pipeline.errors import Unavailable, UserError
from data_pipeline.folders import MANIFEST, Json, write_manifest
from data_pipeline.storage.locks import now
from data_pipeline.tokenizers import Tokenizer
from robertax import pacing
from robertax.errors import DIVERGED, Ending, describe
from robertax.models.architecture import Architecture
from robertax.objectives.trial import is_same_objective
from robertax.parallel.hosts import host_count, is_leader, on_leader, require_agreement
from robertax.recipes import DECLARED, Overrides, flatten, override
from robertax.settings import Settings
from robertax.training.best import BEST
from robertax.training.folder import Folder
from robertax.training.shelf import Shelf

OBJECTIVE = "train.objective"  # The one input that may change on request.
# By the type of a field's default. Those without one are sizes.
_SAVED_AS = {tuple: list | tuple, float: int | float, type(MISSING): int}
_ARCHITECTURE = {
    field.name + "?" * (field.default is not MISSING): _SAVED_AS.get(type(field.default), type(field.default))
    for field in fields(Architecture)
}


class RunFolder(Folder):
    kind = "run"
    resuming = "repeat its command to resume it"

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.path)

    @property
    def settings(self) -> Settings:
        # Runs before format 3 do not name their rules.
        return override(Settings(), {"data.text_rules": 1} | flatten(self._manifest["settings"]))

    def with_own_rules(self, settings: Settings, overrides: Overrides) -> Settings:
        """Its text must give the rows that it gave when the run began."""
        if not self.has_begun or "data.text_rules" in overrides:
            return settings
        return override(settings, {"data.text_rules": self.settings.data.text_rules})

    @property
    def architecture(self) -> Architecture:
        """As it was at step 0, before any ramp."""
        saved: Json = self._manifest["architecture"]
        require_entries(self.path / MANIFEST, saved, _ARCHITECTURE, "architecture.")
        tuples: Json = {name: tuple(value) for name, value in saved.items() if isinstance(value, list)}
        return Architecture(**saved | tuples)

    @property
    def inputs(self) -> Json:
        """Fingerprints of the data, the tokenizer and the model that the run started from."""
        return self._manifest["inputs"]

    @property
    def is_grown(self) -> bool:
        return "grown" in self._manifest.get("inputs", {})

    @property
    def has_begun(self) -> bool:
        """Until it has saved weights, a run has nothing to lose, and may start over as another."""
        if self.result or not self._manifest:
            return bool(self.result)
        return self.has_saved or on_leader(lambda: bool(self.shelf.steps()) or (self.path / BEST).exists())

    @property
    def has_saved(self) -> bool:
        """If so, a folder without checkpoints is half a copy, or on a disk that is not mounted."""
        return on_leader(lambda: self._manifest.get("has_saved", False))

    @property
    def starts(self) -> list[Json]:
        """Each time that it began to train, with its `ending` unless it was killed."""
        return self._manifest.get("starts", [])

    @property
    def divergence(self) -> str | None:
        """What went wrong, if its last start ended so."""
        last = self.starts[-1] if self.starts else {}
        return last["ending"].split(": ")[1] if last.get("exit_code") == DIVERGED else None

    @property
    def has_ended(self) -> bool:
        return bool(self.result or self.divergence)

    @property
    def changes(self) -> list[Json]:
        """Each setting that was changed on request, from `before` to `after` at `step`."""
        return self._manifest.get("changes", [])

    @property
    def original_batch_size(self) -> int:
        sizes = (change["before"] for change in self.changes if change["setting"] == "train.batch_size")
        return next(sizes, self.settings.train.batch_size)

    def skipped_rows(self, step: int) -> int:
        """That the last rollback passes over after the checkpoint of `step`."""
        return self._manifest.get("skipped_rows", {}).get(str(step), 0)

    def steps(self) -> list[int]:
        return on_leader(self.shelf.steps)

    def last_step(self) -> int | None:
        return max(self.steps(), default=None)

    def keep_tokenizer(self, tokenizer: Tokenizer) -> None:
        on_leader(lambda: tokenizer.save(self.path))

    def tokenizer(self) -> Tokenizer:
        found = Tokenizer.load(self.path)
        if self.inputs.get("--tokenizer", found.fingerprint) != found.fingerprint:
            raise UserError(f"{self.path / 'tokenizer.json'} has changed since the run began: put it back")
        return found

    def require_same(
        self, settings: Settings, inputs: Json | None = None, sources: Json | None = None
    ) -> None:
        """Refuse to go on as a different run. `sources` has a digest of each file or store of the data."""
        if not self.has_begun:
            return
        changed = self.changed(settings)
        others = different_inputs(self.inputs, inputs or {})
        is_adjustable = set(others) <= {OBJECTIVE} and all(map(self._is_adjustable, [*changed, *others]))
        if is_adjustable and (not (changed or others) or settings.resume.accept_changes):
            return
        listed = [f"{name}={before} (not {after})" for name, (before, after) in changed.items()]
        listed += [f"different {name}" for name in others]
        cure = (
            "add resume.accept_changes=true to go on with the change"
            if is_adjustable
            else "choose a new --out"
        )
        if not is_adjustable and self.architecture.head == "language":
            cure += f" (with --init {self.path} to go on from its weights)"
        culprit = _culprit(self._manifest.get("sources"), sources) if others else ""
        raise UserError(
            f"{self.path} was started with {', '.join(listed)}{culprit}: {self.resuming}, or {cure}"
        )

    @contextmanager
    def claim(
        self, settings: Settings, architecture: Architecture, inputs: Json, sources: Json | None = None
    ) -> Iterator[None]:
        described = {"settings": asdict(settings), "architecture": asdict(architecture), "inputs": inputs}
        require_agreement("their settings or data: give each the same recipe and files", lambda: described)
        with self.locked():
            self.require_same(settings, inputs, sources)
            history = self._adjust(settings, inputs) if self.has_begun else {"changes": []}
            self._record(**described, **history, **({"sources": sources} if sources else {}))
            yield

    def note_start(self, step: int, devices: int) -> None:
        start = {"time": now(), "step": step, "hosts": host_count(), "devices": devices}
        self._record(starts=[*self.starts, start])

    def note_save(self) -> None:
        if not self.has_saved:
            self._record(has_saved=True)

    def note_ending(self, ending: Ending) -> None:
        """Without the other hosts, and only if the storage allows: either may be what has failed."""
        self.starts[-1] |= {"exit_code": ending[0], "ending": describe(ending)}
        if is_leader():
            with suppress(OSError, Unavailable, UserError):
                write_manifest(self.path, **self._manifest)

    def changed(self, settings: Settings) -> dict[str, tuple]:
        before, after = flatten(asdict(self.settings)), flatten(asdict(settings))
        return {
            name: (before[name], after[name])
            for name, field in DECLARED.items()
            if before[name] != after[name] and not field.metadata["free"]
        }

    def _is_adjustable(self, name: str) -> bool:
        model, settings = self.architecture, self.settings
        # Ramps and a first length are shares of the steps, so the run would jump in or out of them.
        has_shares = model.norm_weights or pacing.starts_short(settings) or settings.train.ramp_steps
        # The tokens so far are worked out from the batch size.
        counts_rows = settings.train.ramp_steps or settings.train.tokens or settings.optimizer.warmup_tokens
        is_bound = {
            "train.steps": has_shares,
            "train.tokens": has_shares or not settings.train.tokens,
            "optimizer.warmup_tokens": not counts_rows,
            "train.batch_size": counts_rows,
        }
        is_fixed = self.result or model.head != "language" or is_bound.get(name)
        return (name == OBJECTIVE or DECLARED[name].metadata["adjustable"]) and not is_fixed

    def _adjust(self, settings: Settings, inputs: Json) -> Json:
        """Rolls back if that is newly asked for. Returns the manifest's record of all changes."""
        changed, asked, before = self.changed(settings), settings.resume, self.settings.resume
        if OBJECTIVE in different_inputs(self.inputs, inputs):
            changed[OBJECTIVE] = (self.settings.train.objective, settings.train.objective)
        step, back, record = self.last_step(), asked.from_step, {}
        # The very same command rolls back only once, so that it can be repeated after a preemption.
        is_new = changed or (back, asked.skip_steps) != (before.from_step, before.skip_steps)
        back = back if is_new and step and not self.result else None
        if (taken := back or step or 0) > settings.train.steps:
            raise UserError(
                f"train.steps={settings.train.steps} is less than the {taken:,} that the run has taken"
            )
        if back:
            on_leader(lambda: self._roll_back(back))
            changed["resume.from_step"] = (step, back)
            changed |= {"resume.skip_steps": (0, asked.skip_steps)} if asked.skip_steps else {}
            record["skipped_rows"] = {str(back): asked.skip_steps * settings.train.batch_size}
        changes = [
            {"step": taken, "setting": name, "before": a, "after": b} for name, (a, b) in changed.items()
        ]
        for change in changes:
            say("Changing {setting} from {before} to {after}".format(**change))
        return record | {"changes": self.changes + changes}

    def _roll_back(self, step: int) -> None:
        if step not in (steps := self.steps()):
            raise UserError(f"resume.from_step={step} is no checkpoint of {self.path}: it has {steps}")
        if fault := self.shelf.examine(step)[1]:
            raise UserError(f"resume.from_step={step} cannot be read ({fault}): there are {steps}")
        if moved := self.shelf.set_aside(step, "abandoned"):
            say(f"The checkpoints after step {step:,} are now {', '.join(moved)}")


def different_inputs(before: Json, after: Json) -> list[str]:
    return [
        name
        for name, value in after.items()
        if not (is_same_objective if name == OBJECTIVE else operator.eq)(before.get(name), value)
    ]


def _culprit(before: Json | None, after: Json | None) -> str:
    if not before or not after:
        return ""
    new = [
        f"{name} {'has changed' if name in before else 'is new'}"
        for name in after
        if after[name] not in before.values()
    ]
    gone = [f"{name} is missing" for name in before if before[name] not in after.values()]
    return f" ({(new + gone)[0]})" if new or gone else ""
