"""Small corpora, models and batches for the tests."""

import json
import os
import signal
from functools import cache
from pydoc_data.topics import topics

import jax
import numpy as np

from data_pipeline.documents import Corpus
from data_pipeline.prepare import prepare_store
from data_pipeline.store import Store
from data_pipeline.tokenizers import Vocabulary
from robertax.models.architecture import Architecture
from robertax.objectives.language_model import LanguageModelling
from robertax.parallel.mesh import make_mesh
from robertax.recipes import load_settings
from robertax.training.feed import to_devices
from robertax.training.trainer import Trainer, model_for_mesh

SMALL = {
    "model.layers": 1,
    "model.width": 32,
    "model.heads": 4,
    "data.length": 32,
    "train.batch_size": 16,
    "train.steps": 12,
    "optimizer.learning_rate": 0.01,
    "log.every_steps": 2,
    "validation.every_steps": 6,
    "checkpoint.every_steps": 6,
}
GROWING = SMALL | {
    "growth.layers": "1,0",
    "growth.width": "8,0",
    "growth.ramp": 0.5,
    "lifelong.stage_lengths": 1,
    "lifelong.memory_tokens": 1000,
    "checkpoint.every_steps": 4,
}
VOCABULARY = Vocabulary(size=100)


@cache
def english():
    paragraphs = (" ".join(block.split()) for page in topics.values() for block in page.split("\n\n"))
    return [text for text in dict.fromkeys(paragraphs) if len(text) > 100]


def write_jsonl(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts), encoding="utf-8")
    return path


def store_of(texts, tokenizer, folder):
    return Store(prepare_store(Corpus([write_jsonl(folder / "texts.jsonl", texts)]), tokenizer)[0])


def make_trainer(overrides=None, devices=1, mesh=None, vocabulary=VOCABULARY, recipe="tiny"):
    settings = load_settings(recipe, (SMALL if recipe == "tiny" else {}) | (overrides or {}))
    architecture = Architecture.from_settings(settings, vocabulary)
    mesh = mesh or make_mesh(settings.mesh, [architecture], jax.devices()[:devices])
    objective = LanguageModelling(vocabulary, architecture.is_causal, settings.masking.rate, training=True)
    return Trainer(model_for_mesh(architecture, settings, mesh), objective, settings, mesh)


def random_params(records, seed=0):
    """Biases and norms too: the zeros and ones of a new model hide faults."""
    rng = np.random.default_rng(seed)
    return {
        name: ((record.kind == "scale") + 0.2 * rng.standard_normal(record.shape)).astype(np.float32)
        for name, record in records.items()
    }


def random_batch(lengths, length, seed=0, vocabulary=VOCABULARY):
    rng, lengths = np.random.default_rng(seed), np.asarray(lengths, np.int32)
    tokens = rng.integers(5, vocabulary.size, (len(lengths), length), np.int32)
    tokens[:, 0] = vocabulary.start
    tokens[np.arange(len(lengths)), lengths - 1] = vocabulary.end
    tokens[np.arange(length) >= lengths[:, None]] = vocabulary.pad
    return {
        "tokens": tokens,
        "lengths": lengths,
        "keys": rng.integers(0, 2**32, (len(lengths), 2), np.uint32),
    }


def take_steps(trainer, params, batches, rate=1e-2):
    """The state, on the host, and each step's outcome."""
    step, state, outcomes = trainer.step_function(), trainer.layout.new(params), []
    for batch in batches:
        state, outcome = step(state, to_devices(batch, trainer.microbatches, trainer.mesh), rate)
        outcomes.append(jax.device_get(outcome))
    return jax.device_get(state), outcomes


def relative_error(found, expected):
    found, expected = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]).astype(float) for t in (found, expected)
    )
    return np.abs(found - expected).max() / np.abs(expected).max()


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def terminate_on_call(monkeypatch, module, name, call):
    original, calls = getattr(module, name), []

    def signalling(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*arguments, **options)

    monkeypatch.setattr(module, name, signalling)
