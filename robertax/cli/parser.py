"""The command line. Each argument has the name of a parameter of the command's function."""

import argparse
import re
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import robertax
from data_pipeline.errors import UserError

_OVERRIDE = re.compile(r"[\w.][\w.-]*=.*", re.DOTALL)
_TAKE_OVERRIDES = (
    "inspect",
    "pretrain",
    "finetune",
    "evaluate",
    "predict",
    "grow",
    "lifelong",
    "sweep",
    "plan",
    "bench",
)
# A text to predict can look like a setting, x=<mask>, but hardly this much.
_PLAIN_SETTING = re.compile(r"(data|mesh|model|optimizer|task|train|validation)\.\w+=[^<\[\s]+")
_TEXT = "text, JSON Lines, CSV, TSV, Parquet or WikiExtractor: files, folders, globs, gs://... or tfds:NAME"
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "config": {
        "metavar": "CONFIG",
        "help": "a recipe, such as tiny, roberta_base or lifelong_tiny, or your own file",
    },
    "model": {"metavar": "MODEL", "help": "a run folder, a Hugging Face folder or a hub name"},
    "text": {"metavar": "TEXT", "nargs": "+", "help": _TEXT},
    "texts": {
        "metavar": "TEXT",
        "nargs": "+",
        "help": "a text that holds one <mask>, that GPT-2 is to go on with, or to classify; or a question",
    },
    "folder": {"metavar": "STORE|RUN", "help": "a token store or a run folder"},
    "runs": {"metavar": "RUN", "nargs": "+", "help": "folders of pretrain, sweep, lifelong or finetune"},
    "--data": {"nargs": "+", "action": "extend", "help": f"token stores, or {_TEXT}"},
    "--valid": {"metavar": "DATA", "nargs": "+", "action": "extend", "help": "default: held out of --data"},
    "--tokenizer": {"help": "a folder that holds a tokenizer, a .model or vocab.txt file, or a hub name"},
    "--init": {"metavar": "MODEL", "help": "start from this model's weights"},
    "--domain": {"metavar": "NAME", "help": "apply this domain's prompt"},
    "--task": {
        "help": "sst2, mnli, squad, squad2, race, korquad, chemprot, ..., or classify for your own labels"
    },
    "--label-field": {"metavar": "NAME", "help": "the field or column of the labels (default: label)"},
    "--seeds": {"metavar": "N", "type": int, "help": "run this many seeds, and give the median"},
    "--grid": {
        "metavar": "KEY=A,B",
        "action": "append",
        "help": "try each value of a setting; repeat it for more",
    },
    "--file": {
        "action": "append",
        "help": "in place of TEXT: texts, one on each line, or records as in the model's task",
    },
    "--context": {
        "metavar": "TEXT",
        "help": "the passage for the questions, or the second text of each pair",
    },
    "--option": {"metavar": "TEXT", "action": "append", "help": "a possible answer; repeat it for each"},
    "--layers": {"metavar": "N", "type": int, "help": "layers of the grown model"},
    "--width": {"metavar": "N", "type": int, "help": "its width, in whole heads"},
    "--method": {"help": "exact, the default, or elle as published"},
    "--kind": {"help": "byte-bpe, the default, wordpiece or sentencepiece"},
    "--vocab-size": {"metavar": "N", "type": int, "help": "entries, special tokens included"},
    "--text-field": {"metavar": "NAME", "help": "the field or column to read (default: text)"},
    "--documents": {"metavar": "UNIT", "help": "what is one document in plain text: blocks, lines or files"},
    "--workers": {
        "metavar": "N",
        "type": int,
        "help": "processes that encode (default: the cores, up to 16)",
    },
    "--rows": {"metavar": "N", "type": int, "help": "rows to show (default: 2)"},
    "--top": {"metavar": "N", "type": int, "help": "tokens or labels to show for each text (default: 5)"},
    "--target": {"help": "such as v4-32, v5e-256, v5p-128, v6e-8, h100-8 or a100-16"},
    "--slices": {"metavar": "N", "type": int, "help": "how many of them, with data parallelism across"},
    "--mfu": {"metavar": "X", "type": float, "help": "the share of the chips' peak to assume (default: 0.4)"},
    "--stages": {"metavar": "N", "type": int, "help": "domains of a lifelong run (default: 5)"},
    "--target-loss": {
        "metavar": "X",
        "type": float,
        "nargs": "+",
        "action": "extend",
        "help": "count the steps to these validation losses (default: six that the runs span)",
    },
    "--dry-run": {"action": "store_true", "help": "state the cost, and stop"},
    "--out": {"metavar": "FOLDER", "help": "where to write; repeating the command resumes it"},
    "--json": {"action": "store_true", "help": "print the result as one JSON object"},
}
_FIELDS = {
    "metavar": "NAME",
    "action": "append",
    "help": "the field or column to read (default: text); twice for a pair",
}
_NAMED = {"metavar": "NAME=DATA", "action": "append"}
# Where a command gives an option a meaning of its own.
_OWN_ARGUMENTS: dict[tuple[str, str], dict[str, Any]] = {
    ("lifelong", "--domain"): _NAMED | {"help": "a stage's store, file, folder or glob; repeat it, in order"},
    ("lifelong", "--valid"): _NAMED | {"help": "that domain's validation text (default: held out)"},
    ("lifelong", "--known"): _NAMED | {"help": "text that stands in for what the --init model knows"},
    ("finetune", "--task"): {"help": _ARGUMENTS["--task"]["help"] + "; or the suite glue, roberta or elle"},
    ("finetune", "--data"): _ARGUMENTS["--data"]
    | {"help": "a task's folder, one that holds it, training files, or tfds:"},
    ("finetune", "--valid"): _ARGUMENTS["--valid"]
    | {"help": "the dev set (default: the folder's, or else held out)"},
    ("evaluate", "--data"): _ARGUMENTS["--data"]
    | {"help": f"a task's folder or files; token stores, or {_TEXT}"},
    ("report", "--out"): {
        "metavar": "FILE.html",
        "help": "the page; its PNG and CSV files go in FILE-files/",
    },
    **{(command, "--text-field"): _FIELDS for command in ("finetune", "evaluate", "predict")},
}
_OPTIONS = {*_ARGUMENTS, *(option for _, option in _OWN_ARGUMENTS)}
# An option in brackets may be left out.
_COMMANDS = {
    "tokenizer": ("Train a tokenizer", "text [--kind] --vocab-size [--text-field] [--documents] --out"),
    "prepare": (
        "Tokenize text into a token store",
        "text --tokenizer [--text-field] [--documents] [--workers] --out",
    ),
    "inspect": (
        "Show what a store holds or how far a run is, and rows as the model sees them",
        "folder [--rows]",
    ),
    "pretrain": (
        "Pretrain a model, or resume a run",
        "config [--data] [--valid] [--tokenizer] [--init] [--domain] [--text-field] --out",
    ),
    "finetune": (
        "Fine-tune a model on a task or a suite, and score it",
        "model --task --data [--valid] [--domain] [--text-field] [--label-field] [--seeds] [--grid] --out",
    ),
    "evaluate": (
        "Measure a model's perplexity, or its score on a task",
        "model [--data] [--task] [--domain] [--text-field] [--label-field]",
    ),
    "predict": (
        "Fill in a <mask>, guess the next token, classify, or answer a question",
        "model texts [--file] [--context] [--option] [--text-field] [--top] [--domain]",
    ),
    "export": ("Write a model that transformers loads", "model [--domain] --out"),
    "grow": (
        "Make a model wider or deeper without changing what it computes",
        "model [--layers] [--width] [--method] [--data] [--text-field] --out",
    ),
    "lifelong": (
        "Pretrain on one domain after another, growing and replaying",
        "config --domain [--valid] [--tokenizer] [--init] [--known] [--text-field] --out",
    ),
    "sweep": (
        "Pretrain over a grid of settings, and find the critical batch size",
        "config [--data] --grid [--valid] [--tokenizer] [--init] [--domain] [--text-field] [--target-loss] "
        "[--dry-run] --out",
    ),
    "report": ("Write a web page of figures and tables about some runs", "runs --out"),
    "plan": (
        "Work out a run's mesh, memory and time on hardware that need not be here",
        "config --target [--tokenizer] [--slices] [--mfu] [--stages]",
    ),
    "bench": ("Time the training step", "config [--tokenizer]"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def parse(words: list[str]) -> dict[str, Any]:
    parser = _Parser(
        prog="robertax",
        description="Pretrain and fine-tune BERT, RoBERTa and GPT-2 in JAX, and keep them learning.",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {robertax.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, arguments) in _COMMANDS.items():
        epilog = "Add settings as key=value, such as data.length=128." if name in _TAKE_OVERRIDES else None
        command = commands.add_parser(
            name, help=summary, description=f"{summary}.", epilog=epilog, argument_default=argparse.SUPPRESS
        )
        for word in [*arguments.split(), "[--json]"]:
            required: dict[str, Any] = {"required": True} if word.startswith("--") else {}
            argument = word.strip("[]")
            details = _OWN_ARGUMENTS.get((name, argument)) or _ARGUMENTS[argument]
            # Otherwise argparse would settle for no texts where they follow an option.
            if argument == "texts" and any(given.partition("=")[0] == "--file" for given in words):
                details = details | {"nargs": "*"}
            command.add_argument(argument, **details, **required)
    if not words or words[0] not in _TAKE_OVERRIDES:
        return vars(parser.parse_args(words or ["--help"]))

    # Taken out first, or --data would swallow them. A path can look like one: --out lr=0.1.
    rest, overrides = words[:1], {}
    for before, word in pairwise(words):
        is_value = before in _OPTIONS and before.startswith("--") and before not in ("--json", "--dry-run")
        is_value |= words[0] == "predict" and ("--" in rest or not _PLAIN_SETTING.fullmatch(word))
        if _OVERRIDE.fullmatch(word) and not is_value and ("/" not in word or not Path(word).exists()):
            key, _, value = word.partition("=")
            is_setting = "." in key or key == "seed"
            if words[0] == "lifelong" and "=" in before and not is_setting and Path(value).exists():
                raise UserError(f"{word} needs an option of its own before it, such as --domain")
            overrides[key] = value
        else:
            rest.append(word)
    return vars(parser.parse_args(rest)) | {"overrides": overrides}
