"""robertax lifelong"""

from dataclasses import asdict, replace

from jax.sharding import Mesh

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.storage.files import replacing
from data_pipeline.storage.paths import PathLike, as_path
from robertax import pacing
from robertax.continual.folder import LifelongFolder
from robertax.continual.forgetting import history, stage_ends, starting_point, warn_of_harm, write_table
from robertax.continual.learning import StageRunner
from robertax.continual.plot import draw
from robertax.continual.prompts import domain_format
from robertax.continual.stages import Stage, plan_stages
from robertax.models.architecture import Architecture
from robertax.objectives.own import objective_class
from robertax.objectives.trial import try_objective
from robertax.parallel.hosts import on_leader
from robertax.parallel.startup import on_every_host
from robertax.recipes import Overrides, Recipe, load_settings, with_flags
from robertax.settings import Settings
from robertax.training.checkpoints import save_untrained
from robertax.training.state import StateLayout
from robertax.training.wandb_log import require_wandb
from robertax.workflows.domains import Named, check_finished, name_domains, prepare_domain
from robertax.workflows.models import SavedModel
from robertax.workflows.scoring import score
from robertax.workflows.start import (
    UNKNOWN_VOCABULARY,
    checked_mesh,
    choose_tokenizer,
    starting_architecture,
    starting_model,
)

_TABLE, _PLOT = "perplexity.csv", "perplexity.png"


@on_every_host
def lifelong(
    config: Recipe,
    *,
    domain: Named,
    out: PathLike,
    valid: Named | None = None,
    known: Named | None = None,
    tokenizer: PathLike | None = None,
    init: PathLike | None = None,
    text_field: str | None = None,
    overrides: Overrides | None = None,
) -> Json:
    """Pretrain on one domain after another, into the folder `out`. Only the stages that are missing run.

    `domain` is like {"news": "corpora/news", "bio": "corpora/bio"}, and so are `valid` and `known`, which is
    text that stands in for what the `init` model has already learned.
    """
    flags = {"data.text_field": text_field, "data.tokenizer": tokenizer, "train.init": init}
    overrides = with_flags(overrides, flags)
    settings = load_settings(config, overrides)
    if settings.data.train or settings.data.valid or settings.train.domain:
        raise UserError("data.train, data.valid and train.domain do not apply here: give --domain NAME=DATA")
    cures = {
        "resume.skip_steps=0": settings.resume.skip_steps,
        "data.weights=none": settings.data.weights,
        "data.first_length=none": pacing.starts_short(settings),
        "train.first_batch_size=none": settings.train.first_batch_size,
        "data.format=full-sentences": settings.data.format != "full-sentences",
    }
    if needed := [cure for cure, is_needed in cures.items() if is_needed]:
        raise UserError(
            f"lifelong trains on plain rows in one shape, a domain at a time: add {' '.join(needed)}"
        )
    if settings.train.objective and settings.lifelong.method == "distill":
        raise UserError("lifelong.method=distill is an objective itself, and takes no train.objective")
    require_wandb(settings)
    old, new = name_domains(known, domain, valid)
    if old and settings.train.init is None:
        raise UserError("--known stands in for what a model already knows, so it needs --init")
    run, everything = LifelongFolder(as_path(out)), [*old, *new]
    if not run.result:
        run.require_writable()
    settings = run.with_own_rules(settings, overrides)
    names = [each.name for each in old], [each.name for each in new]
    run.require_order(*names)
    finished = names[0] if run.start.result else []
    finished = finished + [name for number, name in enumerate(names[1], 1) if run.stage(number, name).result]
    for each in everything:
        if each.name not in finished:
            each.open(settings.data)
    start = starting_model(settings, run)
    settings = start.shaping(settings, overrides) if start else settings
    run.require_same(settings)
    objective = objective_class(settings)
    shape = starting_architecture(settings, start, UNKNOWN_VOCABULARY)
    format = domain_format(shape, settings)
    shapes = [stage.growth.after for stage in plan_stages(settings, shape, UNKNOWN_VOCABULARY, *names)]
    mesh = checked_mesh(settings, [shape, *shapes])

    # Of the first domain alone, so that a run is the same whether the others come now or later.
    encoder = choose_tokenizer(settings, run, start, new[0].text and new[0].text[0])
    architecture = starting_architecture(settings, start, encoder.vocabulary)
    stages = plan_stages(settings, architecture, encoder.vocabulary, *names)
    inputs = {
        "--tokenizer": encoder.fingerprint,
        "--init": start.fingerprint if start else None,
        "train.objective": try_objective(objective, encoder, architecture, settings),
    }
    run.require_same(settings, inputs)
    for stage in stages:
        _require_same_plan(run, stage)
    for each in everything:
        if each.name in finished:
            check_finished(each, run, encoder, settings.data)
    if finished:
        say(f"Already learned, and not read again: {', '.join(finished)}")
    is_reported = on_leader(lambda: all((run.path / name).exists() for name in (_TABLE, _PLOT)))
    if len(finished) == len(everything) and (changed := run.changed(settings)):
        raise UserError(
            f"{run.path} has finished, so {', '.join(changed)} can change only for a new --domain"
        )
    if run.result and len(finished) == len(everything) and is_reported:
        return _with_files(run.result, run)

    with run.claim(settings, architecture, inputs):
        run.require_order(*names)
        run.list_domains(*names)
        if not run.has_begun:
            run.keep_tokenizer(encoder)
        rows = {
            each.name: prepare_domain(
                each, [d.name for d in everything[:place]], run, encoder, settings, format
            )
            for place, each in enumerate(everything)
            if each.name not in finished
        }
        if start and not run.start.result:
            _keep_start(run, replace(start, architecture=architecture), settings, mesh)
        previous = run.start if start else None
        for stage in stages:
            if stage.domain not in finished:
                is_last = stage is stages[-1]
                StageRunner(run, stage, previous, encoder, objective, mesh).run(rows[stage.domain], is_last)
                if not is_last:
                    on_leader(lambda: _report(run))
            previous = run.stage(stage.number, stage.domain)
        run.finish(result := on_leader(lambda: _report(run)))
    return _with_files(result, run)


def _require_same_plan(run: LifelongFolder, stage: Stage) -> None:
    def describe(model: Architecture, steps: int) -> str:
        return f"{model.layers} layers of width {model.width} for {steps:,} steps"

    for folder, steps in [(run.recovery, stage.recovery_steps), (run.stage, stage.settings.train.steps)]:
        if (begun := folder(stage.number, stage.domain)).has_begun:
            then, now = (
                describe(begun.architecture, begun.settings.train.steps),
                describe(stage.growth.after, steps),
            )
            if then != now:
                raise UserError(
                    f"{begun.path} was started with {then}, not {now}: only the later entries of "
                    "growth.layers, growth.width and lifelong.stage_lengths may change"
                )


def _keep_start(run: LifelongFolder, start: SavedModel, settings: Settings, mesh: Mesh) -> None:
    """Copy the `--init` model into the run, and measure it on what it knows."""
    model, vocabulary, folder = start.architecture, start.tokenizer.vocabulary, run.start
    if not run.known:
        say("Nothing guards or measures what the --init model knows: --known NAME=DATA would")
    with folder.claim(settings, model, {"--init": True, "domains": run.known}):
        folder.keep_tokenizer(start.tokenizer)
        # After a kill that followed its save, the copy is all that there is.
        source = replace(start, run=folder, step=0) if folder.has_begun else start
        state, perplexities = source.state(StateLayout(model, settings.optimizer, mesh)), {}
        for name in run.known:
            rows = run.rows(name, "validation", model, vocabulary)
            perplexities[name] = score(model, state["params"], vocabulary, rows, settings, mesh)["perplexity"]
        save_untrained(folder, state, {"step": 0, "perplexities": perplexities})


def _report(run: LifelongFolder) -> Json:
    warn_of_harm(points := history(run))
    for name, write in [(_TABLE, write_table), (_PLOT, draw)]:
        with replacing(run.path / name) as draft:
            write(draft, points)
    ends = map(asdict, stage_ends(points))
    return {"stages": [{key: value for key, value in end.items() if key != "recovery"} for end in ends]}


def _with_files(result: Json, run: LifelongFolder) -> Json:
    start = {"start": point} if (point := starting_point(run)) else {}
    return start | result | {"table": str(run.path / _TABLE), "plot": str(run.path / _PLOT)}
