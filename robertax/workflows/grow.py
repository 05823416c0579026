"""robertax grow"""

from dataclasses import replace

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.rows import Rows
from data_pipeline.split import split, whole
from data_pipeline.storage.paths import PathLike, as_path
from robertax import pacing
from robertax.continual.prompts import rows_for
from robertax.growth import plan_growth
from robertax.models.model import Model
from robertax.parallel.mesh import make_mesh
from robertax.parallel.startup import on_every_host, start_devices
from robertax.parallel.watchdog import SLOW, phase
from robertax.recipes import Overrides, as_names, override, with_flags
from robertax.settings import Settings
from robertax.training.checkpoints import save_untrained
from robertax.training.run_folder import RunFolder
from robertax.training.state import StateLayout
from robertax.workflows.data import Data, Paths
from robertax.workflows.models import SavedModel, open_model
from robertax.workflows.scoring import kept_rows, score, scoring_settings

# Enough to see a change in the loss, since both models get the same rows and masks.
_SCORED_TOKENS = 4096


@on_every_host
def grow(
    model: PathLike,
    *,
    out: PathLike,
    layers: int | None = None,
    width: int | None = None,
    method: str | None = None,
    data: Paths | None = None,
    text_field: str | None = None,
    overrides: Overrides | None = None,
) -> Json:
    """Grow a model to `layers` and `width`, into the run folder `out`, from which `pretrain --init` goes on.

    The loss before and after is measured on `data`, or else on a run's own validation text.
    """
    overrides = with_flags(overrides, {"growth.method": method, "data.text_field": text_field})
    shape = {
        name: size
        for name, size in {"model.layers": layers, "model.width": width}.items()
        if size is not None
    }
    override(Settings(), overrides | shape)  # A mistake is reported before a download.
    if not shape:
        raise UserError("there is nothing to grow: give --layers, --width or both")
    run, saved = RunFolder(as_path(out)), open_model(model)
    settings = scoring_settings(saved, overrides, also_used=("seed", "growth.method", "growth.noise"))
    if saved.run:  # Its moments are carried.
        settings = override(settings, {"optimizer.name": saved.run.settings.optimizer.name})
    how = settings.growth
    growth = plan_growth(
        saved.architecture, layers=layers, width=width, method=how.method, noise=how.noise, seed=settings.seed
    )
    before, after = growth.before, growth.after
    if not growth.enlarges:
        raise UserError(f"{model} already has {before.layers} layers of width {before.width}")
    # The grown run points to the text of its source, and never to what it was only scored on.
    recorded = (
        replace(
            settings, data=replace(pacing.at_step(saved.run.settings, saved.step).data, first_length=None)
        )
        if saved.run
        else settings
    )
    recorded = override(
        replace(saved, architecture=after).shaping(recorded, {}), {"train.domain": saved.domain}
    )
    recorded = run.with_own_rules(recorded, overrides)
    inputs = {"--init": saved.fingerprint, "domains": saved.domains, "grown": True}
    if run.has_begun and not run.is_grown:
        raise UserError(f"{run.path} already holds a run: choose a new --out")
    run.require_same(recorded, inputs)
    if run.result:
        say(f"{run.path} has already been grown, and its losses are those measured then")
        return _summary(run)
    run.require_writable()
    mesh = make_mesh(settings.mesh, [before, after], start_devices())
    rows = _rows_to_score(saved, settings, as_names(data))

    with run.claim(recorded, after, inputs):
        run.keep_tokenizer(saved.tokenizer)
        small = saved.state(StateLayout(before, settings.optimizer, mesh))
        with phase("growing", SLOW):
            large = StateLayout(after, settings.optimizer, mesh).grown(
                small, growth, carry_moments=growth.exact
            )
        result: Json = {"step": 0, "loss_before": None, "loss_after": None}
        if rows is not None:
            most = settings.validation.max_rows or max(1, _SCORED_TOKENS // settings.data.length)
            sampled = override(settings, {"validation.max_rows": most})
            vocabulary = saved.tokenizer.vocabulary
            for key, architecture, state in [("loss_before", before, small), ("loss_after", after, large)]:
                result[key] = score(architecture, state["params"], vocabulary, rows, sampled, mesh)["loss"]
        save_untrained(run, large, result)
    if after.norm_weights:
        say("The grown model needs a ramp before it can be exported; training runs it in its first steps")
    return _summary(run)


def _rows_to_score(saved: SavedModel, settings: Settings, given: tuple[str, ...]) -> Rows | None:
    domain, data = saved.domain or next(reversed(saved.domains), None), settings.data
    if not given and (kept := kept_rows(saved, domain, settings)) is not None:
        return kept
    try:
        text = Data(given or data.valid or data.train, data)
        stores = text.stores(saved.tokenizer)
        chosen = whole(stores) if given or data.valid else split(stores, [])[1] if stores else []
    except UserError:
        if given:
            raise
        chosen = []  # A run's text may be gone by now.
    if not chosen:
        say("There is no text to measure the loss on; --data gives some")
        return None
    return rows_for(chosen, domain, saved.architecture, saved.tokenizer.vocabulary, settings)


def _summary(run: RunFolder) -> Json:
    model, result = run.architecture, run.result or {}
    return {
        "layers": model.layers,
        "width": model.width,
        "parameters": Model(model).size,
        "needs_ramp": bool(model.norm_weights),
        "loss_before": result["loss_before"],
        "loss_after": result["loss_after"],
        "out": str(run.path),
    }
