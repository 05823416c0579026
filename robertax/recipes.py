"""Turns a recipe and `key=value` overrides into checked settings."""

import dataclasses
import difflib
import math
import operator
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, Literal, get_args, get_origin

from ml_collections import ConfigDict

from data_pipeline.console import say
from data_pipeline.errors import UserError
from data_pipeline.storage.paths import PathLike, local_path
from robertax import pacing
from robertax.settings import Settings
from robertax.user_code import run_file, user_code

type Recipe = PathLike | ConfigDict
type Overrides = Mapping[str, Any]

# Ways to say one thing. The later ones win where they are set.
_ALTERNATIVES = (
    ("train.steps", "train.tokens"),
    ("optimizer.warmup", "optimizer.warmup_steps", "optimizer.warmup_tokens"),
    ("validation.every_steps", "validation.times"),
)
_MOST_BATCH_SIZES = 1024
_BOUNDS = {"least": operator.ge, "most": operator.le, "above": operator.gt, "below": operator.lt}
_WORDS = {"least": "at least", "most": "at most", "above": "above", "below": "below"}
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple[str, ...]: "paths",
    tuple[int, ...]: "whole numbers with commas between",
    tuple[float, ...]: "numbers with commas between",
}


def _declarations(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _declarations(field.type, f"{field.name}.")
        else:
            yield prefix + field.name, field


DECLARED = dict(_declarations(Settings))


def default_config() -> ConfigDict:
    """Where every recipe starts."""
    return ConfigDict(dataclasses.asdict(Settings()), type_safe=False).lock()


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= (
            flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
        )
    return flat


def load_settings(recipe: Recipe, overrides: Overrides | None = None) -> Settings:
    return adapt(load_recipe(recipe), overrides or {})


def load_recipe(recipe: Recipe) -> Settings:
    config = recipe if isinstance(recipe, ConfigDict) else _config_of(str(recipe))
    return override(Settings(), config.to_dict())


def adapt(recipe: Settings, overrides: Overrides) -> Settings:
    """With the overrides, and with what follows from them: the steps, and the batch that the rate is for."""
    given = flatten(overrides)
    for names in _ALTERNATIVES:
        named = [name for name in names if name in given and checked(name, given[name]) is not None]
        if named[1:]:
            raise UserError(f"{named[0]} and {named[1]} say the same thing in two ways: leave one out")
        given = dict.fromkeys(names[1:] if named else ()) | given
    settings = override(recipe, given)
    train, optimizer = settings.train, settings.optimizer
    first = train.smallest_batch
    if train.batch_size % first or train.batch_size // first > _MOST_BATCH_SIZES:
        raise UserError(
            f"train.first_batch_size={first} must divide train.batch_size={train.batch_size}, "
            f"into at most {_MOST_BATCH_SIZES:,} parts"
        )
    if optimizer.scaling != "off" and not optimizer.reference_batch_size:
        settings = override(settings, {"optimizer.reference_batch_size": recipe.train.batch_size})
    if train.tokens:
        settings = override(settings, {"train.steps": pacing.steps_for(settings, train.tokens)})
    pacing.require_warmup_fits(settings)
    return settings


def with_flags(overrides: Overrides | None, flags: Overrides) -> dict[str, Any]:
    """The overrides, and the settings that a command's own arguments stand for."""
    flat = flatten(overrides or {})
    given = {name: value for name, value in flags.items() if value is not None}
    if twice := sorted(flat.keys() & given.keys()):
        raise UserError(f"{twice[0]} is given both as a setting and by its option: leave one out")
    return flat | given


def override(settings: Settings, overrides: Overrides) -> Settings:
    for name, given in flatten(overrides).items():
        value = checked(name, given)
        section, _, key = name.partition(".")
        if key:
            value = dataclasses.replace(getattr(settings, section), **{key: value})
        settings = dataclasses.replace(settings, **{section: value})
    return settings


def name_idle(overrides: Overrides, effective: tuple[str, ...]) -> None:
    """Say which overrides begin with none of the `effective` names."""
    if idle := [name for name in flatten(overrides) if not name.startswith(effective)]:
        say(f"No effect here: {', '.join(idle)}")


def describe_type(name: str) -> str:
    kind = _plain_type(name)
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    bounds = [f"{_WORDS[word]} {bound:,}" for word, bound in DECLARED[name].metadata["bounds"].items()]
    return ", ".join([_KINDS[kind], *bounds])


def _plain_type(name: str) -> Any:
    kind = DECLARED[name].type
    return get_args(kind)[0] if type(None) in get_args(kind) else kind


def checked(name: str, given: Any) -> Any:
    """As the setting's own type."""
    if name not in DECLARED:
        close = [known for known in DECLARED if known.endswith(f".{name}")]
        close = close or difflib.get_close_matches(name, DECLARED, n=1)
        hint = f"did you mean {' or '.join(close)}?" if close else "docs/settings.md lists them"
        raise UserError(f"there is no setting {name}: {hint}")
    field, kind, text = DECLARED[name], _plain_type(name), str(given)
    if type(None) in get_args(field.type) and text.lower() in ("none", "null"):
        return None
    if kind == tuple[str, ...]:
        return as_names(given)
    if name == "train.objective" and isinstance(given, type):
        return _name_of(given)
    if kind is str or text in get_args(kind):
        return text
    if kind is bool and text.lower() in ("true", "false", "1", "0"):
        return text.lower() in ("true", "1")
    with suppress(ValueError):
        if kind in (int, float):
            return _number(text, kind, field)
        if get_origin(kind) is tuple:
            return tuple(_number(word, get_args(kind)[0], field) for word in text.strip("()[], ").split(","))
    raise UserError(f"{name}={text} is not allowed: it must be {describe_type(name)}")


def _name_of(objective: type) -> str:
    name = f"{objective.__module__}:{objective.__qualname__}"
    if getattr(sys.modules.get(objective.__module__), objective.__qualname__, None) is not objective:
        raise UserError(
            f"train.objective={name} cannot be found by that name: define the class at the top level of "
            "a module or notebook, or write FILE.py:CLASS"
        )
    return name


def _number(text: str, kind: type, field: dataclasses.Field) -> Any:
    number = float(text)  # Also for whole numbers, which people write as 5e5.
    bounded = all(_BOUNDS[word](number, bound) for word, bound in field.metadata["bounds"].items())
    if not (math.isfinite(number) and bounded and kind(number) == number):
        raise ValueError(text)
    return kind(number)


def as_names(given: Any) -> tuple[str, ...]:
    """One path or text, or several, or None."""
    if given is None:
        return ()
    return (str(given),) if isinstance(given, str | os.PathLike) else tuple(map(str, given))


def _config_of(name: str) -> ConfigDict:
    shipped = [module.name for module in pkgutil.iter_modules(import_module("robertax.configs").__path__)]
    if name in shipped:
        return import_module(f"robertax.configs.{name}").get_config()
    path = local_path(name)
    if not path.is_file():
        raise UserError(f"{name} is neither a file nor a shipped recipe ({', '.join(shipped)})")
    get_config = run_file(path).get("get_config", dict)
    with user_code(path):
        config = get_config()
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(), returning an ml_collections.ConfigDict")
    return config
