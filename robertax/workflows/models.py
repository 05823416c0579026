"""Opens what a command is given as MODEL: a run folder, a Hugging Face folder or a hub name."""

import zlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from jax.sharding import Mesh

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.folders import Json, fingerprint, on_disk, read_manifest
from data_pipeline.storage.paths import PathLike
from data_pipeline.tokenizers import Tokenizer
from robertax import pacing
from robertax.continual.folder import LifelongFolder
from robertax.hub.convert import import_model
from robertax.hub.locate import MODEL_FILES, locate
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.optim.optimizer import State
from robertax.parallel.hosts import require_agreement
from robertax.parallel.mesh import make_mesh
from robertax.parallel.startup import start_devices
from robertax.recipes import Overrides, flatten
from robertax.settings import Settings
from robertax.tasks.folders import TaskFolder
from robertax.training.best import BestWeights
from robertax.training.restoring import restore_on_devices, restore_params
from robertax.training.run_folder import RunFolder
from robertax.training.state import StateLayout, place_params

HEAD_NAMES = {
    "language": "a language model",
    "classification": "a classifier",
    "choice": "a model for multiple choice",
    "span": "a model that answers questions",
    "none": "an encoder without a head",
}
# What a fine-tuned model remembers, so that it reads text as it did in training.
_TASK_SETTINGS = (
    *("data.length", "data.text_field", "task.name", "task.pair_field", "task.label_field"),
    *("task.question_tokens", "task.stride", "task.answer_tokens", "task.null_threshold"),
)
_SHAPE = ("family", "layers", "width", "heads", "mlp_width", "vocab_size", "max_length")


@dataclass
class SavedModel:
    architecture: Architecture
    params: Params  # NumPy arrays.
    tokenizer: Tokenizer
    run: RunFolder | None = None
    step: int = 0
    training: Json = field(default_factory=dict)  # What a model card may say.
    lifelong: LifelongFolder | None = None
    domain: str | None = None  # Whose prompt it was exported or trained with.
    recorded_fingerprint: str | None = None  # Stands in for `params` when a run resumes.
    task: Json = field(default_factory=dict)  # The settings of the task that it was fine-tuned on.

    @cached_property
    def fingerprint(self) -> str:
        if self.recorded_fingerprint:
            return self.recorded_fingerprint
        weights = {name: zlib.crc32(value.data) for name, value in self.params.items()}
        model = self.architecture
        return fingerprint(
            [
                weights,
                model.numbers,
                self.tokenizer.fingerprint,
                *model.prompts,
                *model.norm_weights,
                *model.labels,
            ]
        )

    @property
    def domains(self) -> list[str]:
        learned = self.run.inputs.get("domains", []) if self.run else []
        return list(dict.fromkeys([*learned, *self.architecture.prompts]))

    def choose_domain(self, asked: str | None) -> str | None:
        domain, prompts = asked or self.domain, self.architecture.prompts
        if asked not in (None, self.domain, *self.domains):
            known = f"it knows {', '.join(self.domains)}" if self.domains else "only `lifelong` makes them"
            raise UserError(f"the model has no domain {asked}: {known}")
        if self.task and domain != self.domain:
            prompt = f"the prompt of {self.domain}" if self.domain else "no prompt"
            say(f"Warning: the model was fine-tuned with {prompt}")
        elif domain is None and prompts and not self.task:
            say(f"Using no prompt. --domain chooses one of {', '.join(prompts)}")
        elif domain and domain not in prompts:
            say(f"Using no prompt, as the model learned {domain} without one")
        return domain

    def state(self, layout: StateLayout) -> State:
        """On the devices, with the optimizer's moments if this is a run that has them."""
        if not self.run:
            return layout.new(self.params)
        if ((own := self.run.settings.optimizer.name) == "muon") != (layout.optimizer_name == "muon"):
            say(f"The moments start afresh, as those of {self.run.path} are for optimizer.name={own}")
            return layout.new(self.params)
        return restore_on_devices(self.run, layout, self.step)

    def on_devices(self, settings: Settings) -> tuple[Mesh, Params]:
        mesh = make_mesh(settings.mesh, [self.architecture], start_devices())
        return mesh, place_params(self.params, self.architecture, mesh)

    def shaping(self, settings: Settings, overrides: Overrides) -> Settings:
        """The settings with this model's shape, which replaces a recipe's and must agree with an override."""
        shape = {name: getattr(self.architecture, name) for name in _SHAPE}
        for name, value in shape.items():
            asked = getattr(settings.model, name)
            if f"model.{name}" in overrides and asked not in (value, None):
                raise UserError(f"model.{name}={asked} cannot apply: the loaded model has {value}")
        if starts := [name for name in overrides if name.startswith("model.start")]:
            raise UserError(f"{starts[0]} is for a new model, and cannot apply to one that is loaded")
        return replace(settings, model=replace(settings.model, **shape))


def open_model(name: PathLike, any_head: bool = False) -> SavedModel:
    """Unless `any_head` will do, it must be a language model."""
    folder = locate(name, MODEL_FILES)
    kind = read_manifest(folder).get("kind")
    if kind == "lifelong":
        lifelong = LifelongFolder(folder)
        if not lifelong.has_begun:
            raise UserError(f"{folder} has no checkpoint yet")
        saved = replace(_open_run(lifelong.begun()[-1][1].path), lifelong=lifelong)
        saved.training = _origin(lifelong) | {"domains, in order": ", ".join(saved.domains)}
        saved.training |= _card_settings(lifelong.settings, "lifelong.method", "growth.method")
        if lifelong.result:
            saved.training["average perplexity"] = round(
                lifelong.result["stages"][-1]["average_perplexity"], 2
            )
        else:
            say(f"{folder} has stages left to run")
    elif kind == "suite":
        raise UserError(f"{folder} holds a model for each task: name the task's folder in it")
    elif kind == "sweep":
        raise UserError(f"{folder} is a sweep: name a run in it")
    elif kind in ("run", "finetune"):
        saved = _open_run(TaskFolder(folder).chosen() if kind == "finetune" else folder)
    elif folder.parent.name == "checkpoints" and read_manifest(run := folder.parents[1]):
        raise UserError(f"{folder} is a checkpoint: name its run, {run}, which stands for its newest")
    else:
        copy = on_disk(folder, MODEL_FILES)
        architecture, params, domain, task = import_model(copy)
        saved = SavedModel(architecture, params, Tokenizer.load(copy), domain=domain, task=task)
    require_agreement(f"what {name} holds", lambda: saved.fingerprint)
    architecture, vocabulary = saved.architecture, saved.tokenizer.vocabulary
    if architecture.head != "language" and not any_head:
        raise UserError(
            f"{name} is {HEAD_NAMES[architecture.head]}, and a language model with its head is needed"
        )
    if architecture.family != "roberta":  # Only its positions depend on the id, which GPT-2's config lacks.
        saved.architecture = replace(architecture, pad_id=vocabulary.pad)
    saved.architecture.require_room(vocabulary, 0)
    if saved.architecture.pad_id != vocabulary.pad:
        pad = saved.tokenizer.names.pad
        raise UserError(f"{folder}: pad_token_id is {architecture.pad_id}, but {pad} is {vocabulary.pad}")
    return saved


def _open_run(folder: Path) -> SavedModel:
    run = RunFolder(folder)
    settings, training = run.settings, {}
    if run.architecture.head != "language":
        return _open_tuned(run)
    params, progress = restore_params(run, Model(run.architecture).records)
    if progress.step:
        training = {"step": progress.step, "tokens": progress.tokens} | _origin(run)
        if run.result and run.result["step"] == progress.step:
            unit = "nats" if run.architecture.is_causal else "nats, 15% masking"
            training[f"validation loss ({unit})"] = round(run.result["loss"], 4)
        else:
            say(f"{folder} has not finished: using step {progress.step:,} of {settings.train.steps:,}")
        training |= _card_settings(settings)
    architecture = run.architecture.after_ramp(pacing.ramp_left(settings, progress.step))
    return SavedModel(
        architecture,
        params,
        run.tokenizer(),
        run,
        progress.step,
        training,
        domain=settings.train.domain,
    )


def _open_tuned(run: RunFolder) -> SavedModel:
    best, settings = BestWeights(run.path), run.settings
    if run.result and "diverged" in run.result:
        raise UserError(f"{run.path} diverged: {run.result['diverged']}")
    if not best.record():
        raise UserError(f"{run.path} has no {best.path.name}: it is written after the first epoch")
    params, record = best.load()
    if not run.result:
        say(f"{run.path} has not finished: using its best step so far, {record['step']:,}")
    scores = {f"dev {name}": round(x, 2) for name, x in record["score"].items() if isinstance(x, float)}
    training = {"task": settings.task.name, "step": record["step"]} | scores | _card_settings(settings)
    task = {name: value for name, value in flatten(asdict(settings)).items() if name in _TASK_SETTINGS}
    model, tokenizer = run.architecture.after_ramp(), Tokenizer.load(run.path)
    return SavedModel(
        model,
        params,
        tokenizer,
        run,
        record["step"],
        training,
        domain=settings.train.domain,
        task=task,
    )


def _origin(run: RunFolder) -> Json:
    return {"started from": "a model" if run.inputs["--init"] else "random weights"}


def _card_settings(settings: Settings, *also: str) -> Json:
    masked = ("data.format", "masking.") if settings.model.family != "gpt2" and not settings.task.name else ()
    phases = ("data.first_",) if pacing.starts_short(settings) else ()
    also += ("train.first_batch_size", "train.batch_ramp") if settings.train.ramp_steps else ()
    shown = ("seed", "data.length", *phases, "train.steps", "train.batch_size", "optimizer.", *masked, *also)
    optimizer, values = settings.optimizer, flatten(asdict(settings))
    is_idle = {
        "optimizer.momentum": optimizer.name != "muon",
        "optimizer.cooldown": optimizer.schedule != "wsd",
        "optimizer.scaling": optimizer.scaling == "off",
        "optimizer.warmup": optimizer.warmup_steps is not None or optimizer.warmup_tokens is not None,
    }
    own = (
        {"objective": "custom, so it may ignore masking.*"}
        if settings.train.objective and not settings.task.name
        else {}
    )
    return own | {
        name: value
        for name, value in values.items()
        if name.startswith(shown) and value is not None and not is_idle.get(name)
    }
