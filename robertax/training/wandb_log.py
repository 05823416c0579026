"""Mirrors a run's metrics to Weights & Biases, if `log.wandb` names a project."""

from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from data_pipeline.errors import Unavailable, UserError
from data_pipeline.folders import fingerprint
from data_pipeline.storage.paths import in_bucket
from robertax.settings import Settings


def require_wandb(settings: Settings) -> None:
    """Before the text is prepared, which may take hours."""
    # A folder of its logs would be found too, but has no origin.
    if settings.log.wandb and not getattr(find_spec("wandb"), "origin", None):
        raise UserError("log.wandb needs its client: pip install wandb")


def open_wandb(folder: Path, settings: Settings, began: str) -> Any:
    """A run that `began` at the same time in the same folder goes on as the same run there."""
    import wandb

    try:
        run = wandb.init(
            project=settings.log.wandb,
            id=fingerprint([str(folder if in_bucket(folder) else folder.resolve()), began]),
            resume="allow",
            name=folder.name,
            group=folder.parent.name or None,
            config=asdict(settings),
            dir=None if in_bucket(folder) else str(folder),
            # Metrics and settings go, and neither the terminal's text nor the code.
            settings=wandb.Settings(
                console="off", save_code=False, disable_git=True, x_disable_meta=True, quiet=True
            ),
        )
    except wandb.errors.Error as error:
        is_ours = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
        text = f"log.wandb={settings.log.wandb}: {error} (WANDB_MODE=offline logs to the disk)"
        raise (UserError if is_ours else Unavailable)(text) from None
    # Its own step may not go back, as ours does on resuming.
    run.define_metric("*", step_metric="step")
    return run
