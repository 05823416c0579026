"""robertax plan"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.storage.paths import PathLike
from data_pipeline.tokenizers import Vocabulary
from robertax import pacing
from robertax.continual.baselines import STRENGTHS, Distilling
from robertax.continual.prompts import domain_format
from robertax.continual.stages import plan_stages
from robertax.models.architecture import Architecture
from robertax.objectives.own import objective_class
from robertax.objectives.trial import try_objective
from robertax.parallel.chips import ASSUMED_MFU
from robertax.parallel.mesh import AnyMesh, make_mesh, mesh_shape
from robertax.parallel.targets import Target
from robertax.recipes import Overrides, Recipe, load_settings, with_flags
from robertax.settings import LifelongSettings, Settings
from robertax.training.execution import model_for_mesh
from robertax.training.state import StateLayout
from robertax.training.traffic import step_traffic
from robertax.training.trainer import Trainer
from robertax.workflows.start import vocabulary_without_text

_ELLE_DOMAINS, _MOST_STAGES = 5, 100
_ESTIMATES = ("flops", "compute_seconds", "communication_seconds", "step_seconds", "hours", "chip_hours")


class Phase(NamedTuple):
    """A stage of a lifelong run, or the part of pretraining that has one shape of batch."""

    name: str
    model: Architecture
    settings: Settings
    steps: int
    recovery_steps: int = 0
    has_past: bool = False
    mean_batch_size: float | None = None


def plan(
    config: Recipe,
    *,
    target: str,
    tokenizer: PathLike | None = None,
    slices: int = 1,
    mfu: float = ASSUMED_MFU,
    stages: int | None = None,
    overrides: Overrides | None = None,
) -> Json:
    """What a run would take on `slices` of `target`, such as "v5e-256", if it reached `mfu` of their peak.

    A recipe with lifelong settings is planned for five domains, and any recipe for `stages` of them.
    """
    settings = load_settings(config, with_flags(overrides, {"data.tokenizer": tokenizer}))
    hardware = Target.named(target, slices)
    if not 0.001 <= mfu <= 1:
        raise UserError(f"--mfu {mfu:g} must be a share of the peak, from 0.001 to 1, such as 0.4")
    if stages is not None and not 1 <= stages <= _MOST_STAGES:
        raise UserError(f"--stages {stages} must be from 1 to {_MOST_STAGES}")
    if settings.train.init:
        raise UserError("plan opens no model: set train.init=none, and give model.layers and model.width")
    vocabulary = vocabulary_without_text(settings)
    phases = list(phases_of(settings, vocabulary, stages))
    models = [phase.model for phase in phases]
    shape = mesh_shape(settings.mesh, models, hardware.devices, hardware.slices)
    devices = hardware.devices_to_compile_for()
    mesh = make_mesh(settings.mesh, models, devices) if devices else hardware.abstract_mesh(shape)

    entries: list[Json] = []
    for phase in phases:
        trainer = trainer_for(phase, vocabulary, mesh)
        entry = _costs(phase, trainer, hardware, mfu) | _check(trainer, hardware)
        entries.append(entry | {"advice": entry["advice"] or _too_much_traffic(entry)})
    guessed = any(entry["check"] == "lowered" for entry in entries)
    return {
        "target": target,
        "chip": hardware.chip.kind,
        "devices": hardware.devices,
        "slices": hardware.slices,
        "mesh": dict(mesh.shape),
        "precision": trainer.model.execution.precision,
        "batch_size": settings.train.batch_size,
        "check": "lowered" if guessed else "compiled",
        "fits": all(entry["fits"] for entry in entries),
        "bytes_per_device": max(entry["bytes_per_device"] for entry in entries),
        "device_bytes": hardware.chip.memory_bytes,
        "mfu": mfu,
        **{name: sum(entry[name] for entry in entries) for name in ("flops", "hours", "chip_hours")},
        "estimates": [*["bytes_per_device", "fits"] * guessed, "memory", "traffic", *_ESTIMATES],
        "phases": entries,
    }


def phases_of(settings: Settings, vocabulary: Vocabulary, stages: int | None = None) -> Iterator[Phase]:
    model = Architecture.from_settings(settings, vocabulary)
    model.require_room(vocabulary, settings.data.length)
    grows = any(settings.growth.layers + settings.growth.width)
    if not (stages or grows or settings.lifelong != LifelongSettings()):
        begin = 0
        for end, own in pacing.phases(settings):
            name = f"length {own.data.length}" + ", batch ramp" * bool(own.train.first_batch_size)
            rows = pacing.rows_before(settings.train, end) - pacing.rows_before(settings.train, begin)
            yield Phase(name, model, own, end - begin, mean_batch_size=rows / (end - begin))
            begin = end
        return
    domain_format(model, settings)  # It refuses what `lifelong` would.
    domains = [f"domain {number + 1}" for number in range(stages or _ELLE_DOMAINS)]
    for stage in plan_stages(settings, model, vocabulary, (), domains):
        has_past = settings.lifelong.method in STRENGTHS and bool(stage.earlier)
        name, steps = f"stage {stage.number}", stage.settings.train.steps
        yield Phase(name, stage.growth.after, stage.settings, steps, stage.recovery_steps, has_past)


def trainer_for(phase: Phase, vocabulary: Vocabulary, mesh: AnyMesh) -> Trainer:
    settings = phase.settings
    model = model_for_mesh(phase.model, settings, mesh)
    try_objective(kind := objective_class(settings), vocabulary, phase.model, settings)
    objective = kind.for_training(vocabulary, phase.model, settings)
    if not phase.has_past:
        return Trainer(model, objective, settings, mesh)
    former = StateLayout(phase.model, settings.optimizer, mesh).abstract["params"]
    if settings.lifelong.method == "distill":
        return Trainer(model, Distilling(objective, model, 1.0), settings, mesh, {"teacher": former})
    return Trainer(model, objective, settings, mesh, {"anchor": former, "stiffness": former})


def _check(trainer: Trainer, target: Target) -> Json:
    """Compile the step if the mesh has devices, and else lower it. Either way, find its memory."""
    needed, advice = 0, None
    if isinstance(trainer.mesh, Mesh):
        try:
            with trainer.explaining_out_of_memory():
                trainer.step_function()
            needed = trainer.compiled_bytes
        except UserError as error:
            advice = str(error)
    else:
        with jax.sharding.use_abstract_mesh(trainer.mesh):
            # The step of a ramp holds all of the plain one.
            traced = trainer.trace(ramping=bool(trainer.model.architecture.norm_weights))
            traced.lower(lowering_platforms=("tpu" if target.chip.platform == "tpu" else "cuda",))
        if not trainer.may_fit(trainer.microbatch):
            advice = str(trainer.out_of_memory())
    memory = trainer.memory(trainer.microbatch)
    if advice and memory.state + memory.working > (target.chip.memory_bytes or 0):
        advice = "weights and gradients alone fill a device: raise mesh.tensor, or make the model smaller"
    return {
        "check": "compiled" if needed else "lowered",
        "fits": not advice,
        "advice": advice,
        "microbatches": trainer.microbatches,
        "microbatch_size": trainer.microbatch,
        "attention": trainer.model.execution.attention.description,
        "bytes_per_device": needed or sum(memory),
        "memory": memory._asdict(),
    }


def _too_much_traffic(entry: Json) -> str | None:
    """The step gathers before it computes and reduces afterwards, so the two times add up."""
    least = entry["compute_seconds"] + entry["communication_seconds"]
    if least <= entry["step_seconds"]:
        return None
    return (
        f"communication would hold the MFU below {entry['compute_seconds'] / least:.1%}: "
        "use fewer devices or a larger train.batch_size"
    )


def _costs(phase: Phase, trainer: Trainer, target: Target, mfu: float) -> Json:
    model, settings, specs = phase.model, phase.settings, target.chip.specs
    tokens = (phase.mean_batch_size or settings.train.batch_size) * settings.data.length
    steps = phase.steps + phase.recovery_steps
    flops = tokens * model.training_flops(settings.data.length, settings.masking.highest_rate)
    flops *= 4 / 3 if "teacher" in trainer.past else 1  # A forward pass is a third of the work.
    compute = flops / (specs.tflops * 1e12 * target.devices)
    traffic, hours = step_traffic(trainer, target.slices), steps * compute / mfu / 3600
    sending = traffic.within_slice / specs.link_speed + traffic.across_slices / specs.network_speed
    ramp = settings.growth.ramp * (phase.recovery_steps or phase.steps)
    return {
        "name": phase.name,
        "layers": model.layers,
        "width": model.width,
        "parameters": trainer.model.size,
        "length": settings.data.length,
        "steps": phase.steps,
        "recovery_steps": phase.recovery_steps,
        "ramp_steps": max(1, round(ramp)) if model.norm_weights else 0,
        "checkpoint_bytes": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(trainer.layout.abstract)),
        "flops": flops * steps,
        "traffic": {name: round(size) for name, size in traffic._asdict().items()},
        "compute_seconds": compute,
        "communication_seconds": sending / 1e9,
        "step_seconds": compute / mfu,
        "hours": hours,
        "chip_hours": hours * target.devices,
    }
