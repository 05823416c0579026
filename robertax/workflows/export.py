"""robertax export"""

from dataclasses import asdict
from pathlib import Path

from data_pipeline.folders import Json, PathLike, build_once, local_path
from robertax.hub.card import model_card
from robertax.hub.roberta import export_model
from robertax.recipes import flatten
from robertax.workflows.models import open_model

_ON_THE_CARD = (
    "seed",
    "data.length",
    "data.format",
    "masking.",
    "train.steps",
    "train.batch_size",
    "optimizer.",
)


def export(model: PathLike, *, out: PathLike) -> Json:
    """Write a folder that transformers loads: weights, config, tokenizer and model card."""
    target, saved = local_path(out), open_model(model)

    def write(folder: Path) -> Json:
        export_model(folder, saved.architecture, saved.params, saved.tokenizer.vocabulary)
        saved.tokenizer.save(folder, saved.architecture.max_length)
        settings = flatten(asdict(saved.trained_with)) if saved.trained_with else {}
        training = saved.outcome | {
            name: value for name, value in settings.items() if name.startswith(_ON_THE_CARD)
        }
        parameters = sum(value.size for value in saved.params.values())
        (folder / "README.md").write_text(
            model_card(saved.architecture, parameters, training), encoding="utf-8"
        )
        return {"parameters": parameters}

    _, result = build_once(target, "export", {"model": saved.fingerprint}, write)
    return {**result, "out": str(target)}
