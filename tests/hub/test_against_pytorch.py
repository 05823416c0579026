import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

import robertax
from data_pipeline.tokenizers import Tokenizer
from robertax.hub.convert import export_model, from_hub_weights
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.objectives.masking import mask_tokens
from robertax.workflows.models import open_model
from tests.builders import (
    VOCABULARY,
    english,
    make_trainer,
    random_batch,
    random_params,
    relative_error,
    store_of,
    take_steps,
)

pytestmark = pytest.mark.peer
ROBERTA_BASE = "FacebookAI/roberta-base"


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def load(transformers, name):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(name, output_loading_info=True)
    assert not report["missing_keys"]
    assert name == ROBERTA_BASE or not report["unexpected_keys"]
    return model.eval()


def logit_error(torch, theirs, architecture, params, tokens, lengths):
    real, model = np.arange(tokens.shape[1]) < lengths[:, None], Model(architecture)
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens).long(), attention_mask=torch.tensor(real)).logits.numpy()
    everywhere = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
    found = jax.jit(lambda p: model.bind(p)(tokens, lengths, everywhere))(params)
    error = relative_error(np.asarray(found)[real.ravel(), : architecture.vocab_size], expected[real])
    print(f"relative error of the logits: {error:.1e}")
    return error


def test_roberta_base_gives_pytorchs_logits(torch, transformers):
    texts = ["Paris is the <mask> of France.", english()[0], " ".join(english()[:40])]
    batch = transformers.AutoTokenizer.from_pretrained(ROBERTA_BASE)(texts, padding=True, truncation=True)
    tokens, lengths = np.array(batch["input_ids"]), np.sum(batch["attention_mask"], 1)
    ours = open_model(ROBERTA_BASE)
    assert tokens.shape == (3, 512)
    assert (
        logit_error(torch, load(transformers, ROBERTA_BASE), ours.architecture, ours.params, tokens, lengths)
        < 1e-4
    )


def test_predict_agrees_with_the_fill_mask_pipeline(transformers):
    texts = [
        "The capital of France is <mask>, as every child in the country will tell you.",
        "<mask> is red.",
    ]
    expected = transformers.pipeline("fill-mask", ROBERTA_BASE)(texts)
    for ours, theirs in zip(robertax.predict(ROBERTA_BASE, texts)["predictions"], expected, strict=True):
        assert [guess["token"] for guess in ours] == [guess["token_str"].strip() for guess in theirs]
        assert [guess["probability"] for guess in ours] == pytest.approx(
            [g["score"] for g in theirs], rel=1e-3
        )


@pytest.mark.parametrize("pad", [1, 3])
def test_the_export_of_a_random_model_gives_the_same_logits(torch, transformers, tmp_path, pad):
    vocabulary = replace(VOCABULARY, pad=pad)
    architecture = Architecture(100, layers=3, width=48, heads=4, mlp_width=80, max_length=24, pad_id=pad)
    params, batch = (
        random_params(Model(architecture).records),
        random_batch([24, 9, 3], 24, vocabulary=vocabulary),
    )
    export_model(tmp_path, architecture, params, vocabulary)
    assert (
        logit_error(
            torch, load(transformers, tmp_path), architecture, params, batch["tokens"], batch["lengths"]
        )
        < 1e-4
    )


def test_a_model_that_transformers_saved_in_shards_loads(transformers, finished_run, tmp_path):
    robertax.export(finished_run[0], out=tmp_path / "ours")
    load(transformers, tmp_path / "ours").save_pretrained(tmp_path / "theirs", max_shard_size="50KB")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    assert open_model(tmp_path / "theirs").fingerprint == open_model(finished_run[0]).fingerprint


@pytest.mark.parametrize("prefix_space", [False, True])
def test_the_exported_tokenizer_gives_the_ids_that_training_saw(
    transformers, finished_run, tmp_path, prefix_space
):
    source = shutil.copytree(finished_run[0], tmp_path / "run")
    (source / "tokenizer_config.json").write_text(json.dumps({"add_prefix_space": prefix_space}))
    robertax.export(source, out=tmp_path / "model")
    ours, theirs = Tokenizer.load(source), transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    texts = [*english()[:200], "한국어 모델.\nİstanbul çğş!  हिन्दी 🙂", " Cafe\u0301. 你好。再见"]
    expected = [id for text in texts for id in theirs(text)["input_ids"][1:]]
    assert store_of(texts, ours, tmp_path).tokens.tolist() == expected
    assert theirs("It is <mask>.")["input_ids"] == ours.encode("It is <mask>.")
    assert ours.encode("It <mask>") == ours.encode("It<mask>")


@pytest.mark.parametrize("clip", [None, 0.5])
def test_loss_gradients_and_five_adamw_steps_match(torch, transformers, tmp_path, clip):
    changes = {"model.layers": 2, "train.microbatch_size": 4, "optimizer.weight_decay": 0.1}
    trainer = make_trainer(changes | {"optimizer.clip_norm": clip})
    records, params = trainer.model.records, random_params(trainer.model.records)
    batches = [random_batch(np.random.default_rng(seed).integers(3, 33, 16), 32, seed) for seed in range(5)]
    export_model(tmp_path, trainer.model.architecture, params, VOCABULARY)
    theirs = load(transformers, tmp_path)
    weights = dict(theirs.named_parameters())
    assert len(weights) == len(records)
    groups = [
        {"params": [w for w in weights.values() if w.ndim == rank], "weight_decay": decay}
        for rank, decay in [(1, 0.0), (2, 0.1)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.98), eps=1e-6)

    def in_our_layout(tensors):
        arrays = {name: x.detach().numpy().copy() for name, x in tensors.items()}
        return from_hub_weights(trainer.model.architecture, arrays)

    losses, gradients = [], []
    for batch in batches:
        masked = jax.device_get(
            mask_tokens(batch["tokens"], batch["lengths"], batch["keys"], VOCABULARY, 0.15)
        )
        labels = np.full((16, 32), -100)
        np.put_along_axis(labels, masked.positions, np.where(masked.used, masked.targets, -100), 1)
        real = torch.tensor(np.arange(32) < batch["lengths"][:, None])
        loss = theirs(
            torch.tensor(masked.inputs).long(), attention_mask=real, labels=torch.tensor(labels)
        ).loss
        optimizer.zero_grad()
        loss.backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), clip) > clip
        losses.append(loss.item())
        gradients.append(in_our_layout({name: weight.grad for name, weight in weights.items()}))
        optimizer.step()

    first_moments = take_steps(trainer, params, batches[:1])[0]["optimizer"]["adam"].mu
    state, outcomes = take_steps(trainer, params, batches, rate=1e-3)
    # A key's bias has no gradient in theory, so Adam moves it by rounding noise alone.
    moving = [name for name in params if not name.endswith("key.bias")]
    moved = [
        [end[name] - params[name] for name in moving] for end in (state["params"], in_our_layout(weights))
    ]
    errors = {
        "losses": relative_error([outcome["loss"] for outcome in outcomes], losses),
        "gradients": relative_error({name: m / 0.1 for name, m in first_moments.items()}, gradients[0]),
        "weights": relative_error(state["params"], in_our_layout(weights)),
        "change": relative_error(*moved),
    }
    print(errors)
    assert max(errors["losses"], errors["gradients"]) < 1e-5
    assert errors["weights"] < 1e-4
    assert errors["change"] < 2e-3
