"""Finds the objective that `train.objective` names: the user's subclass of the usual one."""

import pkgutil
import sys
from dataclasses import fields

from data_pipeline.errors import UserError
from data_pipeline.storage.paths import local_path
from robertax.objectives.language_model import LanguageModelling
from robertax.settings import Settings
from robertax.user_code import run_file, user_code

type ObjectiveClass = type[LanguageModelling]


def objective_class(settings: Settings) -> ObjectiveClass:
    """It runs the user's code, so `settings` must be a command's own, and never those of a folder.

    A command asks once, as the file may be edited while it trains.
    """
    if (name := settings.train.objective) is None:
        return LanguageModelling
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise UserError(f"train.objective={name} must be FILE.py:CLASS or MODULE:CLASS")
    if not place.endswith(".py"):
        with user_code(source_of(name)):
            found = pkgutil.resolve_name(name)
    elif local_path(place).is_file():
        found = run_file(local_path(place)).get(attribute)
    else:
        raise UserError(f"train.objective={name}: there is no file {place}")
    if not (isinstance(found, type) and issubclass(found, LanguageModelling)):
        raise UserError(
            f"{place} must define {attribute}, a subclass of robertax.objectives.LanguageModelling"
        )
    own = {key for each in found.__mro__[: found.__mro__.index(LanguageModelling)] for key in vars(each)}
    if taken := sorted(own & {field.name for field in fields(LanguageModelling)}):
        raise UserError(f"train.objective={name} has its own {taken[0]}, which the settings would replace")
    if "mask" in own and settings.model.family == "gpt2":
        raise UserError(f"train.objective={name} has its own mask, and gpt2 masks nothing")
    return found


def source_of(name: str) -> str:
    """The file, where there is one."""
    place = name.rpartition(":")[0]
    if place.endswith(".py"):
        return str(local_path(place))
    return getattr(sys.modules.get(place), "__file__", None) or f"train.objective={name}"
