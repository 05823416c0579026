import jax
import numpy as np
import pytest

import robertax
from data_pipeline.tokenizers import Tokenizer
from robertax.growth import grow_params, plan_growth
from robertax.hub.convert import export_model, from_hub_weights
from robertax.hub.locate import open_tokenizer
from robertax.models.examples import find_examples
from robertax.models.model import Model
from robertax.workflows.models import open_model
from tests.builders import (
    VOCABULARY,
    documents_of,
    english,
    korean,
    make_trainer,
    pair_batch,
    random_params,
    relative_error,
    store_of,
    take_steps,
    write_jsonl,
)

pytestmark = pytest.mark.peer
UNCASED, MULTILINGUAL = "google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"
XLM_R = "FacebookAI/xlm-roberta-base"
TEXTS = [
    *english()[:200],
    *korean(20),
    "한국어 모델.\nİstanbul çğş!  हिन्दी 🙂",
    " Cafe\u0301. 你好。“再见”\n",
]


@pytest.mark.parametrize("name", [UNCASED, MULTILINGUAL, XLM_R])
def test_a_published_model_gives_pytorchs_logits_for_packed_pairs_before_and_after_growth(
    torch, transformers, name
):
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(name), open_model(name)
    theirs = transformers.AutoModelForPreTraining.from_pretrained(name).eval()
    pairs = [
        (f"Paris is the {tokenizer.mask_token} of France.", "It lies on the Seine."),
        ("한국어 모델.", english()[0]),
    ]
    alone = [tokenizer(*pair, return_tensors="pt") for pair in pairs]
    with torch.no_grad():
        expected = [
            np.concatenate([x.reshape(-1, x.shape[-1]) for x in xs])
            for xs in zip(*(theirs(**row).values() for row in alone), strict=True)
        ]
    tokens = np.concatenate([row["input_ids"] for row in alone], 1)
    lengths, firsts = np.array([tokens.size]), np.array([[0, alone[0]["input_ids"].numel()]])
    assert ours.architecture.next_sentence == (name != XLM_R)
    options = {"examples": find_examples(tokens, lengths, ours.tokenizer.vocabulary)}
    options |= {"pooled": firsts} if name != XLM_R else {}

    def errors(architecture, params):
        forward = jax.jit(
            lambda p: Model(architecture).bind(p)(tokens, lengths, np.arange(tokens.size)[None], **options)
        )
        found = zip(jax.tree.leaves(forward(params)), expected, strict=True)
        return [relative_error(np.asarray(x)[:, : y.shape[1]], y) for x, y in found]

    growth = plan_growth(ours.architecture, layers=13, width=832)
    found = errors(ours.architecture, ours.params), errors(growth.after, grow_params(ours.params, growth))
    print(
        f"{name}: relative errors of the token and next-sentence logits, before and after growth:",
        *(f"{x:.1e}" for x in np.ravel(found)),
    )
    assert np.max(found) < 1e-4


@pytest.mark.parametrize("name", [UNCASED, MULTILINGUAL, XLM_R, "FacebookAI/roberta-base"])
def test_a_published_tokenizer_gives_its_own_ids_in_a_store_and_in_an_export(transformers, tmp_path, name):
    ours, theirs = open_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    assert (
        documents_of(store_of(TEXTS, ours, tmp_path)) == theirs(TEXTS, add_special_tokens=False)["input_ids"]
    )
    ours.save(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS, TEXTS) == theirs(TEXTS, TEXTS)
    assert Tokenizer.load(tmp_path).fingerprint == ours.fingerprint


@pytest.mark.parametrize(
    ("name", "file"),
    [(UNCASED, "vocab.txt"), (MULTILINGUAL, "vocab.txt"), (XLM_R, "sentencepiece.bpe.model")],
)
def test_a_published_bare_file_gives_the_same_ids(transformers, tmp_path, name, file):
    import huggingface_hub

    (tmp_path / file).symlink_to(huggingface_hub.hf_hub_download(name, file))
    ours, theirs = Tokenizer.load(tmp_path), transformers.AutoTokenizer.from_pretrained(name)
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS)["input_ids"]
    assert ours.vocabulary.mask == theirs.mask_token_id


@pytest.mark.parametrize("family", ["roberta", "bert", "gpt2"])
@pytest.mark.parametrize("kind", ["byte-bpe", "wordpiece", "sentencepiece"])
def test_any_tokenizer_exports_with_any_family(transformers, trained_tokenizers, tmp_path, kind, family):
    ours = Tokenizer.load(trained_tokenizers / kind)
    start, end = ours.vocabulary.start, ours.vocabulary.end
    model = make_trainer({"model.family": family}, vocabulary=ours.vocabulary).model
    (source := tmp_path / "source").mkdir()
    export_model(source, model.architecture, random_params(model.records), ours.vocabulary)
    ours.save(source)
    out = robertax.export(source, out=tmp_path / "model")["out"]
    theirs, stored = (
        transformers.AutoTokenizer.from_pretrained(out),
        documents_of(store_of(TEXTS, ours, tmp_path)),
    )
    assert theirs(TEXTS)["input_ids"] == (
        stored if family == "gpt2" else [[start, *ids, end] for ids in stored]
    )
    if family == "gpt2":
        return
    pair, (a, b) = theirs(*TEXTS[:2]), stored[:2]
    assert pair["input_ids"] == [start, *a, *[end] * (1 if family == "bert" else 2), *b, end]
    assert pair.get("token_type_ids") == (
        [0] * (len(a) + 2) + [1] * (len(b) + 1) if family == "bert" else None
    )
    text = f"It is {theirs.mask_token}."
    expected = transformers.pipeline("fill-mask", out)(text)
    found = robertax.predict(out, text)["predictions"][0]
    assert {g["id"]: g["probability"] for g in found} == pytest.approx(
        {g["token"]: g["score"] for g in expected}, rel=1e-4
    )
    assert ours.encode(text)[-2] == ours.encode("It is.")[-2]
    theirs.save_pretrained(tmp_path / "again")
    assert Tokenizer.load(tmp_path / "again").fingerprint == ours.fingerprint


def test_the_loss_and_gradients_of_packed_pairs_are_those_of_bert_for_pretraining(
    torch, transformers, tmp_path
):
    settings = {"data.format": "sentence-pair", "model.family": "bert", "model.layers": 2, "data.length": 48}
    trainer = make_trainer(settings | {"train.microbatch_size": 4})
    params, (batch, spans) = random_params(trainer.model.records), pair_batch(16, 48)
    export_model(tmp_path, trainer.model.architecture, params, VOCABULARY)
    theirs, report = transformers.AutoModelForPreTraining.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())

    masked, targets = jax.device_get(trainer.objective.masked(batch)), np.full((16, 48), -100)
    np.put_along_axis(targets, masked.positions, np.where(masked.used, masked.targets, -100), 1)
    inputs, types, real, labels = np.zeros((4, len(spans), 48), int)
    labels -= 100
    for pair, (row, start, middle, stop, _) in enumerate(spans):
        size = stop - start
        inputs[pair, :size], labels[pair, :size] = masked.inputs[row, start:stop], targets[row, start:stop]
        real[pair, :size], types[pair, middle - start : size] = 1, 1
    named = {"input_ids": inputs, "token_type_ids": types, "attention_mask": real, "labels": labels}
    named["next_sentence_label"] = [span[-1] for span in spans]
    result = theirs.eval()(**{name: torch.tensor(x) for name, x in named.items()})
    result.loss.backward()

    state, [outcome] = take_steps(trainer, params, [batch])
    gradients = {name: weight.grad.numpy() for name, weight in theirs.named_parameters()}
    found = {name: moment / 0.1 for name, moment in state["optimizer"]["adam"].mu.items()}
    error = relative_error(found, from_hub_weights(trainer.model.architecture, gradients))
    print(f"relative error of the gradients with next-sentence prediction: {error:.1e}")
    assert error < 1e-5
    assert outcome["loss"] + outcome["next_sentence_loss"] == pytest.approx(result.loss.item(), rel=1e-6)
    right = result.seq_relationship_logits.argmax(1).numpy() == named["next_sentence_label"]
    assert outcome["next_sentence_accuracy"] == pytest.approx(100 * right.mean())


def test_googles_bert_tells_our_true_pairs_from_our_random_ones(tmp_path):
    texts = [
        "The volcano erupted on Monday. Lava ran down the mountain and buried two villages.",
        "She took up the violin at five. By twelve she was playing concertos with an orchestra.",
        "Parliament raised the income tax. The opposition said that families would suffer.",
        "He sacrificed his queen early in the game. Checkmate followed six moves later.",
        "Knead the dough for ten minutes. Then bake the loaf until the crust is brown.",
        "Malaria is spread by mosquitoes. The disease causes fever and can be fatal.",
        "The railway opened in 1862. Its trains carried coal from the mines to the port.",
        "Owls hunt at night. These birds can hear a mouse under the snow.",
        "Arsenal scored twice before half time. The win puts them top of the league.",
        "Saturn has dozens of moons. The planet's rings are made mostly of ice.",
        "The program crashed at start-up. A null pointer in the parser was to blame.",
        "I love you, he whispered. She kissed him and began to cry.",
    ]
    settings = {"data.format": "sentence-pair", "data.length": 64}
    found = robertax.evaluate(UNCASED, data=write_jsonl(tmp_path / "a.jsonl", texts), overrides=settings)
    assert found["next_sentence_accuracy"] > 80
