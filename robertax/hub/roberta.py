"""Reads and writes transformers' RobertaForMaskedLM. Two tables of names serve both directions."""

import re
from pathlib import Path

import numpy as np
import safetensors
from safetensors.numpy import load_file, save

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, read_json, write_json
from data_pipeline.tokenizers import Vocabulary
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import INIT_SCALE, Params, Record

_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "max_length": "max_position_embeddings",  # Theirs counts the rows before the first position too.
    "pad_id": "pad_token_id",
    "segments": "type_vocab_size",
    "norm_epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
# Any other value of these is another model. Each is transformers' default.
_FIXED_CONFIG = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}
_LAYER = "roberta.encoder.layer.{}"
_WEIGHT_NAMES = {
    "embeddings.tokens": "roberta.embeddings.word_embeddings.weight",
    "embeddings.positions": "roberta.embeddings.position_embeddings.weight",
    "embeddings.segments": "roberta.embeddings.token_type_embeddings.weight",
    "embeddings.norm": "roberta.embeddings.LayerNorm",
    "layers.{}.query": f"{_LAYER}.attention.self.query",
    "layers.{}.key": f"{_LAYER}.attention.self.key",
    "layers.{}.value": f"{_LAYER}.attention.self.value",
    "layers.{}.mix": f"{_LAYER}.attention.output.dense",
    "layers.{}.attention_norm": f"{_LAYER}.attention.output.LayerNorm",
    "layers.{}.up": f"{_LAYER}.intermediate.dense",
    "layers.{}.down": f"{_LAYER}.output.dense",
    "layers.{}.mlp_norm": f"{_LAYER}.output.LayerNorm",
    "head.transform": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
    "head": "lm_head",
}
_TIED = {"lm_head.decoder.weight": _WEIGHT_NAMES["embeddings.tokens"], "lm_head.decoder.bias": "lm_head.bias"}
_UNUSED = re.compile(r"roberta\.(pooler\..*|embeddings\.(position|token_type)_ids)")


def hub_name(name: str) -> str:
    pattern, numbers = re.sub(r"\d+", "{}", name), re.findall(r"\d+", name)
    module, _, leaf = pattern.rpartition(".")
    return (_WEIGHT_NAMES.get(pattern) or f"{_WEIGHT_NAMES[module]}.{leaf}").format(*numbers)


def swap_layout(value: np.ndarray, record: Record) -> np.ndarray:
    """Ours to PyTorch's or back: its products always sum over the weight's last axis."""
    return np.ascontiguousarray(value.T if record.summed_axis == 0 else value, np.float32)


def import_model(folder: Path) -> tuple[Architecture, Params]:
    architecture = _read_config(folder / "config.json")
    theirs = _read_weights(folder)
    params = {}
    for name, record in Model(architecture).records.items():
        if (value := theirs.pop(hub_name(name), None)) is None:
            raise UserError(
                f"{folder} has no weight {hub_name(name)}: a RobertaForMaskedLM with its head is needed"
            )
        params[name] = swap_layout(value, record)
        if params[name].shape != record.shape:
            raise UserError(
                f"{folder}: {hub_name(name)} has the shape {value.shape}, which config.json contradicts"
            )
    if strays := [name for name in theirs if not _UNUSED.fullmatch(name)]:
        raise UserError(f"{folder} has weights that RoBERTa has no place for, such as {strays[0]}")
    return architecture, params


def hub_config(architecture: Architecture, vocabulary: Vocabulary) -> Json:
    config = {theirs: getattr(architecture, ours) for ours, theirs in _CONFIG_NAMES.items()}
    config["max_position_embeddings"] += architecture.first_position
    family = {
        "architectures": ["RobertaForMaskedLM"],
        "model_type": "roberta",
        "initializer_range": INIT_SCALE,
    }
    framing = {"bos_token_id": vocabulary.start, "eos_token_id": vocabulary.end}
    return {**family, **config, **framing, **_FIXED_CONFIG}


def export_model(folder: Path, architecture: Architecture, params: Params, vocabulary: Vocabulary) -> None:
    write_json(folder / "config.json", hub_config(architecture, vocabulary))
    records = Model(architecture).records
    weights = {hub_name(name): swap_layout(params[name], record) for name, record in records.items()}
    (folder / "model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))


def _read_config(path: Path) -> Architecture:
    if not path.is_file():
        raise UserError(f"{path.parent} is neither a run nor a Hugging Face model: it has no config.json")
    config: Json = _FIXED_CONFIG | {"model_type": None} | read_json(path)
    for key, needed in {"model_type": "roberta", **_FIXED_CONFIG}.items():
        if config[key] != needed:
            raise UserError(f"{path}: {key} is {config[key]!r}, and only {needed!r} is supported")
    if missing := [key for key in _CONFIG_NAMES.values() if config.get(key) is None]:
        raise UserError(f"{path} lacks {', '.join(missing)}")
    config["max_position_embeddings"] -= config["pad_token_id"] + 1
    return Architecture(**{ours: config[theirs] for ours, theirs in _CONFIG_NAMES.items()})


def _read_weights(folder: Path) -> dict[str, np.ndarray]:
    files = list(folder.glob("model.safetensors")) or sorted(folder.glob("model-*.safetensors"))
    if not files:
        raise UserError(f"{folder} has no model.safetensors: save the model again with transformers")
    weights: dict[str, np.ndarray] = {}
    for file in files:
        try:
            weights |= load_file(file)
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} is damaged or incomplete ({error})") from None
    for copy, source in _TIED.items():
        if copy in weights and not np.array_equal(
            weights.setdefault(source, weights[copy]), weights.pop(copy)
        ):
            raise UserError(f"{folder}: {copy} differs from {source}, and only tied weights are supported")
    return weights
