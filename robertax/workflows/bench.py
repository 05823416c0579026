"""robertax bench"""

import statistics
import time
from contextlib import closing
from itertools import islice

import jax

from data_pipeline.console import say
from data_pipeline.folders import Json
from data_pipeline.order import Shuffled
from data_pipeline.rows import RandomRows
from data_pipeline.storage.paths import PathLike
from robertax.models.architecture import Architecture
from robertax.models.parameters import initial_params
from robertax.objectives.own import objective_class
from robertax.objectives.trial import try_objective
from robertax.parallel.hosts import gather
from robertax.parallel.mesh import make_mesh
from robertax.parallel.startup import on_every_host, start_devices
from robertax.parallel.watchdog import phase, tick
from robertax.recipes import Overrides, Recipe, load_settings, override, with_flags
from robertax.training.execution import model_for_mesh
from robertax.training.feed import feed
from robertax.training.trainer import Trainer
from robertax.workflows.start import vocabulary_without_text

TIMINGS = 5
_SHORTEST_TIMING_SECONDS = 0.4
_MOST_MICROBATCHES = {"cpu": 2, "gpu": 16, "tpu": 16}


@on_every_host
def bench(config: Recipe, *, tokenizer: PathLike | None = None, overrides: Overrides | None = None) -> Json:
    """Time the training step and its feed on rows of random ids: the median of five timings.

    A recipe's batch that would take minutes is cut to a few microbatches, unless it is overridden.
    """
    overrides = with_flags(overrides, {"data.tokenizer": tokenizer})
    settings = override(load_settings(config, overrides), {"train.first_batch_size": None})
    vocabulary = vocabulary_without_text(settings)
    architecture = Architecture.from_settings(settings, vocabulary)
    architecture.require_room(vocabulary, settings.data.length)
    mesh = make_mesh(settings.mesh, [architecture], start_devices())
    model = model_for_mesh(architecture, settings, mesh)
    try_objective(kind := objective_class(settings), vocabulary, architecture, settings)
    objective = kind.for_training(vocabulary, architecture, settings)
    trainer = Trainer(model, objective, settings, mesh)
    most = _MOST_MICROBATCHES.get(trainer.chip.platform, 2)
    if trainer.microbatches > most and "train.batch_size" not in overrides:
        settings = override(settings, {"train.batch_size": most * trainer.microbatch * trainer.shards})
        say(f"Timing a batch of {settings.train.batch_size} rows; set train.batch_size to time another")
        trainer = Trainer(model, objective, settings, mesh)

    began = time.perf_counter()
    step = trainer.step_function()
    compile_seconds = time.perf_counter() - began
    state = trainer.layout.new(initial_params(model.records, settings.seed))
    speeds: list[float] = []
    steps = 1
    random_rows, copies = [RandomRows(vocabulary, settings.data.length)], settings.masking.static_copies
    rows = Shuffled(random_rows, settings.train.batch_size, settings.seed, copies=copies)
    with closing(feed(rows, trainer, 0)) as batches, phase("timing", 1), trainer.explaining_out_of_memory():
        for _ in range(1 + TIMINGS):
            began, tokens = time.perf_counter(), steps * settings.train.batch_size * settings.data.length
            for batch in islice(batches, steps):
                state, _ = step(state, batch, 1e-5)
            jax.block_until_ready(state)
            seconds = time.perf_counter() - began
            speeds.append(tokens / seconds)
            steps = max(steps, *gather(round(steps * _SHORTEST_TIMING_SECONDS / seconds)))
            tick()
    speed = statistics.median(speeds[1:])  # The first warms up.
    return {
        "tokens_per_second": speed,
        "mfu": trainer.mfu(speed),
        "batch_size": settings.train.batch_size,
        "microbatch_size": trainer.microbatch,
        "devices": mesh.size,
        "chip": trainer.chip.kind,
        "attention": model.execution.attention.description,
        "compile_seconds": compile_seconds,
    }
