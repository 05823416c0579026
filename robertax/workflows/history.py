"""How far a run has come and what has befallen it, for `inspect`. It changes no file."""

from collections.abc import Sequence
from pathlib import Path

from data_pipeline.folders import Json
from data_pipeline.storage.locks import holder_of
from robertax.training.folder import Folder
from robertax.training.metrics import VALIDATION, read_records
from robertax.training.run_folder import RunFolder


def history(folder: Folder, runs: Sequence[RunFolder]) -> Json:
    """`runs` are those in the folder, or the folder itself. The last is the one that is furthest on."""
    holder, run = holder_of(folder.path), runs[-1]
    for each in {folder, run}:  # A job notes how it ended, and then lets go.
        each.read_again()
    records, steps = read_records(run.path), run.steps()
    logged = records[-1]["step"] if records else 0
    facts: Json = {
        "status": f"running, in {holder}" if holder else _status(folder, run),
        "step": max(steps, default=logged if run.result else 0),
        "logged_step": logged,
    }
    facts["steps"] = run.settings.train.steps
    for name in ("loss", VALIDATION + "loss", "tokens_per_second", "seconds_left"):
        if not run.result and (values := [r[name] for r in records if r.get(name) is not None]):
            facts["training_loss" if name == "loss" else name] = values[-1]
    if steps or not run.result:  # A fine-tuning run keeps none once it has finished.
        facts |= {"checkpoints": steps, "last_good_checkpoint": None, "damaged": {}}
    for step in steps[::-1]:
        progress, fault = run.shelf.examine(step)
        if not fault:
            facts |= {"last_good_checkpoint": step, "spikes_after": progress.get("spikes", [])}
            break
        if step not in run.steps():  # The job has pruned it meanwhile.
            return history(folder, runs)
        facts["damaged"][str(step)] = fault
    # A start that follows a finished phase is no restart.
    facts["restarts"] = sum(start.get("exit_code") != 0 for each in runs for start in each.starts[:-1])
    facts["starts"] = [_named(start, each.path, folder) for each in runs for start in each.starts]
    changes = [_named(change, each.path, folder) for each in runs for change in each.changes]
    # A change between two stages is in neither.
    seen = [(change["setting"], change["after"]) for change in changes]
    between = folder.changes if isinstance(folder, RunFolder) else []
    facts["changes"] = changes + [c for c in between if (c["setting"], c["after"]) not in seen]
    return facts


def _status(folder: Folder, run: RunFolder) -> str:
    if folder.result:
        return "finished"
    last: Json = run.starts[-1] if run.starts else {"exit_code": 0}
    if "exit_code" not in last:
        return "killed without notice: repeat the command to resume"
    return last["ending"] if last["exit_code"] else "stopped: repeat the command to go on"


def _named(event: Json, run: Path, folder: Folder) -> Json:
    return event if run == folder.path else {"run": run.name} | event
