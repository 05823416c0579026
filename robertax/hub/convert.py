"""Reads and writes transformers' config.json and model.safetensors."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import load_file

from data_pipeline.errors import UserError
from data_pipeline.folders import Json, read_json, write_json
from data_pipeline.tokenizers import Vocabulary
from robertax.hub.families import FAMILIES, MODEL_TYPES, NEXT_SENTENCE, HubFamily
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import INIT_SCALE, Params, Record, Records
from robertax.models.weights_file import save_weights

# Our own entries in config.json, which transformers keeps and ignores.
_PROMPTS, _DOMAIN, _HEAD, _TASK = (f"robertax_{name}" for name in ("prompts", "domain", "head", "task"))


def import_model(folder: Path) -> tuple[Architecture, Params, str | None, Json]:
    """Also the domain whose prompt the folder's tokenizer applies, and the settings of its task."""
    architecture, config = _read_config(folder / "config.json")
    family = FAMILIES[architecture.family]
    weights = _read_weights(folder, family)
    is_bare = all(name.startswith(family.optional_prefix) for name in weights)
    if is_bare and architecture.head == "language" and "none" in family.heads:
        architecture = replace(architecture, head="none")
    architecture = replace(architecture, next_sentence=f"{NEXT_SENTENCE}.weight" in weights)
    try:
        return (
            architecture,
            from_hub_weights(architecture, weights),
            config.get(_DOMAIN),
            config.get(_TASK) or {},
        )
    except UserError as error:
        raise UserError(f"{folder} {error}") from None


def export_model(
    folder: Path,
    architecture: Architecture,
    params: Params,
    vocabulary: Vocabulary,
    domain: str | None = None,
    task: Json | None = None,
) -> None:
    ours: Json = {_PROMPTS: architecture.prompts, _DOMAIN: domain} if architecture.prompts else {}
    ours |= {_HEAD: architecture.head, _TASK: task} if task else {}
    config = hub_config(architecture, vocabulary)
    write_json(folder / "config.json", config | ours)
    if architecture.prompts and architecture.is_causal and architecture.head == "language":
        ends = {key: value for key, value in config.items() if key.endswith("_token_id")}
        prompts = [architecture.prompt_id(name, vocabulary) for name in architecture.prompts]
        write_json(folder / "generation_config.json", ends | {"suppress_tokens": prompts})
    save_weights(folder / "model.safetensors", to_hub_weights(architecture, params), {"format": "pt"})


def hub_config(architecture: Architecture, vocabulary: Vocabulary) -> Json:
    family = _family(architecture)
    config = {theirs: getattr(architecture, ours) for ours, theirs in family.config_names.items()}
    # Theirs counts the rows before the first position too.
    config[family.config_names["max_length"]] += architecture.first_position
    if architecture.family == "gpt2":
        config |= {"embd_pdrop": architecture.dropout, "pad_token_id": vocabulary.pad}
    if (
        labels := ("score",)
        if architecture.head == "choice" and architecture.is_causal
        else architecture.labels
    ):
        config |= {
            "id2label": dict(enumerate(labels)),
            "label2id": {name: id for id, name in enumerate(labels)},
        }
    has_both_heads = architecture.family == "bert" and architecture.next_sentence
    kind = {
        "architectures": ["BertForPreTraining" if has_both_heads else family.model_class],
        "model_type": architecture.family,
    }
    framing = {"bos_token_id": vocabulary.start, "eos_token_id": vocabulary.end}
    return {**kind, "initializer_range": INIT_SCALE, **config, **framing, **family.fixed_config}


def to_hub_weights(architecture: Architecture, params: Params) -> dict[str, np.ndarray]:
    family = _family(architecture)
    return {
        theirs: _swap_layout(np.concatenate([params[name] for name in parts], axis=-1), parts, family)
        for theirs, parts in _layout(architecture).items()
    }


def from_hub_weights(architecture: Architecture, weights: dict[str, np.ndarray]) -> Params:
    """Takes each array out of `weights`, so that the model is never in memory twice."""
    family, layout = _family(architecture), _layout(architecture)
    params: Params = {}
    if strays := [name for name in weights if name not in layout and not re.fullmatch(family.unused, name)]:
        raise UserError(f"has weights that {family.title} has no place for, such as {strays[0]}")
    for theirs, parts in layout.items():
        if theirs not in weights:
            raise UserError(f"has no weight {theirs}: a {family.model_class} with its head is needed")
        found = weights.pop(theirs)
        values = np.array_split(_swap_layout(found, parts, family), len(parts), axis=-1)
        if [value.shape for value in values] != [record.shape for record in parts.values()]:
            raise UserError(f"has {theirs} of shape {found.shape}, which config.json contradicts")
        params |= dict(zip(parts, map(np.ascontiguousarray, values), strict=True))
    return params


def _family(architecture: Architecture) -> HubFamily:
    return FAMILIES[architecture.family].with_head(architecture.head)


def _layout(architecture: Architecture) -> dict[str, Records]:
    """The parameters in each of their weights."""
    family, records = _family(architecture), Model(architecture).records
    layout: dict[str, dict[str, Record]] = defaultdict(dict)
    for name in sorted(records, key=family.name_of):
        layout[family.name_of(name)[0]][name] = records[name]
    return dict(layout)


def _swap_layout(value: np.ndarray, parts: Records, family: HubFamily) -> np.ndarray:
    """Ours to PyTorch's, or back."""
    turned = any(r.kind == "matrix" and (family.outputs_first or "label" in r.axes) for r in parts.values())
    return np.ascontiguousarray(value.T if turned else value, np.float32)


def _read_config(path: Path) -> tuple[Architecture, Json]:
    if not path.is_file():
        raise UserError(f"{path.parent} is neither a run nor a Hugging Face model: it has no config.json")
    config = read_json(path)
    if (kind := str(config.get("model_type"))) not in MODEL_TYPES:
        raise UserError(f"{path}: model_type is {kind!r}, and only {', '.join(MODEL_TYPES)} are supported")
    family = FAMILIES[MODEL_TYPES[kind]]
    for key, needed in family.fixed_config.items():
        if config.get(key, needed) != needed:
            raise UserError(f"{path}: {key} is {config[key]!r}, and only {needed!r} is supported")
    config["n_inner"] = config.get("n_inner") or 4 * config.get("n_embd", 0)  # GPT-2's default.
    if missing := [key for key in family.config_names.values() if config.get(key) is None]:
        raise UserError(f"{path} lacks {', '.join(missing)}")
    for ours, theirs in family.config_names.items():
        kinds, least = ((int, float), 0) if Architecture.__annotations__[ours] is float else ((int,), 1)
        if type(config[theirs]) not in kinds or config[theirs] < least - (ours == "pad_id"):
            raise UserError(f"{path}: {theirs} cannot be {config[theirs]!r}")
    numbers = {ours: config[theirs] for ours, theirs in family.config_names.items()}
    read = Architecture(**numbers, family=MODEL_TYPES[kind], prompts=tuple(config.get(_PROMPTS) or ()))
    theirs = str((config.get("architectures") or [""])[0])
    heads = [head for head, (ending, _) in family.heads.items() if theirs.endswith(ending) and head != "none"]
    head: Any = config[_HEAD] if config.get(_HEAD) in heads else next(iter(heads), "language")
    labels = _read_labels(path, config) if head == "classification" else ()
    return replace(read, max_length=read.max_length - read.first_position, head=head, labels=labels), config


def _read_labels(path: Path, config: Json) -> tuple[str, ...]:
    if config.get("problem_type") == "multi_label_classification":
        raise UserError(f"{path}: the model gives a text several labels, which is not supported")
    # transformers leaves out its default, which is two labels.
    names = config.get("id2label") or {str(id): f"LABEL_{id}" for id in range(config.get("num_labels", 2))}
    if set(names) != set(map(str, range(len(names)))):
        raise UserError(f"{path}: the keys of id2label must count up from 0")
    return tuple(str(names[str(id)]) for id in range(len(names)))


def _read_weights(folder: Path, family: HubFamily) -> dict[str, np.ndarray]:
    files = list(folder.glob("model.safetensors")) or sorted(folder.glob("model-*.safetensors"))
    if not files:
        raise UserError(f"{folder} has no model.safetensors: save the model again with transformers")
    weights: dict[str, np.ndarray] = {}
    for file in files:
        try:
            weights |= load_file(file)
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} is damaged or incomplete ({error})") from None
    if not any(name.startswith(family.optional_prefix) for name in weights):
        weights = {family.optional_prefix + name: value for name, value in weights.items()}
    for name in list(weights):
        module, _, ending = name.rpartition(".")
        if ending in family.old_endings:
            weights[f"{module}.{family.old_endings[ending]}"] = weights.pop(name)
    for copy, source in family.tied.items():
        if copy in weights and not np.array_equal(
            weights.setdefault(source, weights[copy]), weights.pop(copy)
        ):
            raise UserError(f"{folder}: {copy} differs from {source}, and only tied weights are supported")
    return weights
