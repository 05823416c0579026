"""The command line. Each argument has the name of a parameter of the command's function."""

import argparse
import re
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from data_pipeline.errors import UserError

_OVERRIDE = re.compile(r"[\w.][\w.-]*=.*", re.DOTALL)
_TAKE_OVERRIDES = ("pretrain", "evaluate", "bench")
_TEXT = "plain text or JSON Lines, gzipped or not: files, folders or globs"
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "config": {"metavar": "CONFIG", "help": "tiny, roberta_base, roberta_large, or your own recipe file"},
    "model": {"metavar": "MODEL", "help": "a run folder, a Hugging Face folder or a hub name"},
    "text": {"metavar": "TEXT", "nargs": "+", "help": _TEXT},
    "texts": {"metavar": "TEXT", "nargs": "+", "help": "a text that holds one <mask>"},
    "--data": {"nargs": "+", "action": "extend", "help": f"token stores, or {_TEXT}"},
    "--valid": {"metavar": "DATA", "nargs": "+", "action": "extend", "help": "default: held out of --data"},
    "--tokenizer": {"help": "a folder that holds a tokenizer, or a hub name"},
    "--init": {"metavar": "MODEL", "help": "start from this model's weights"},
    "--kind": {"help": "byte-bpe, the default"},
    "--vocab-size": {"metavar": "N", "type": int, "help": "entries, special tokens included"},
    "--text-field": {"metavar": "NAME", "help": "the field of JSON Lines to read (default: text)"},
    "--top": {"metavar": "N", "type": int, "help": "tokens to show for each text (default: 5)"},
    "--out": {"metavar": "FOLDER", "help": "where to write; repeating the command resumes it"},
    "--json": {"action": "store_true", "help": "print the result as one JSON object"},
}
# An option in brackets may be left out.
_COMMANDS = {
    "tokenizer": ("Train a tokenizer", "text [--kind] --vocab-size [--text-field] --out"),
    "prepare": ("Tokenize text into a token store", "text --tokenizer [--text-field] --out"),
    "pretrain": (
        "Pretrain a model, or resume a run",
        "config [--data] [--valid] [--tokenizer] [--init] [--text-field] --out",
    ),
    "evaluate": ("Measure a model's loss and perplexity", "model --data [--text-field]"),
    "predict": ("Fill in a <mask>", "model texts [--top]"),
    "export": ("Write a model that transformers loads", "model --out"),
    "bench": ("Time the training step", "config"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def parse(words: list[str]) -> dict[str, Any]:
    parser = _Parser(
        prog="robertax", description="Pretrain RoBERTa in JAX, from raw text to a Hugging Face model."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, arguments) in _COMMANDS.items():
        epilog = "Add settings as key=value, such as data.length=128." if name in _TAKE_OVERRIDES else None
        command = commands.add_parser(
            name, help=summary, description=f"{summary}.", epilog=epilog, argument_default=argparse.SUPPRESS
        )
        for word in [*arguments.split(), "[--json]"]:
            required: dict[str, Any] = {"required": True} if word.startswith("--") else {}
            command.add_argument(word.strip("[]"), **_ARGUMENTS[word.strip("[]")], **required)
    if not words or words[0] not in _TAKE_OVERRIDES:
        return vars(parser.parse_args(words or ["--help"]))

    # Taken out first, or --data would swallow them. A path can look like one: --out lr=0.1.
    rest, overrides = words[:1], {}
    for before, word in pairwise(words):
        is_value = before in _ARGUMENTS and before.startswith("--") and before != "--json"
        if _OVERRIDE.fullmatch(word) and not is_value and ("/" not in word or not Path(word).exists()):
            key, _, value = word.partition("=")
            overrides[key] = value
        else:
            rest.append(word)
    return vars(parser.parse_args(rest)) | {"overrides": overrides}
