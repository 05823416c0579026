"""Finds the files of a task's train, dev and test sets in what `--data` names."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from data_pipeline.documents import tfds
from data_pipeline.documents.files import find_files, matches
from data_pipeline.errors import UserError
from robertax.tasks.catalog import SUITES, Task, plain

# Files that were named one by one belong to no split.
GIVEN = "given"
type Splits = dict[str, list[Path]]
_NAMES = {"train": "train", "dev": "(dev|val|valid|validation)", "test": "test"}
# As people name their own files: Test_data.csv, reviews-training.csv.
_MENTIONS = {
    split: re.compile(rf"(?<![a-z])({word})(ing|set|data)?(?![a-z])", re.IGNORECASE)
    for split, word in _NAMES.items()
}


def find_splits(task: Task, names: Sequence[str], in_suite: bool = False) -> Splits:
    """A task of a suite needs a folder of its own name, and has no splits if there is none."""
    for name in names:
        splits = (_in_datasets if name.startswith(tfds.PREFIX) else _in_folders)(task, name, in_suite)
        if splits and len(names) > 1 and not in_suite:
            raise UserError(f"{name} is a folder of {task.name}: give nothing beside it")
        if splits:
            return splits
    if in_suite:
        return {}
    files = list(dict.fromkeys(file for name in names for file in find_files(name)))
    shared = len(
        list(takewhile(lambda parts: len(set(parts)) == 1, zip(*(f.parts for f in files), strict=False)))
    )
    mentioned = {
        split: file
        for file in files
        for split, word in _MENTIONS.items()
        if word.search("/".join(file.parts[shared:]))
    }
    if len(several := list(dict.fromkeys(mentioned.values()))) > 1:
        raise UserError(
            f"{several[0]} and {several[1]} seem to be different sets, and would be mixed: "
            f"name the files of one, or a folder of {task.name} with files like {task.example_file}"
        )
    return {GIVEN: files}


def one_split(splits: Splits, split: str, name: str) -> list[Path]:
    """The files that were named, or else that split of the task's folder."""
    if GIVEN not in splits and split not in splits:
        raise UserError(f"{name} has no {split} set, only {', '.join(splits)}")
    return splits.get(GIVEN) or splits[split]


def _in_folders(task: Task, name: str, in_suite: bool) -> Splits:
    roots = [path for path in matches(name) if path.is_dir()]
    if len(roots) != 1:
        return {}
    root, own = roots[0], {plain(word) for word in (task.name, task.title, *task.folders)}
    if tfds.is_dataset(root):
        return {} if in_suite else _shards(task, [str(root)])
    if task.is_glue and not in_suite and plain(root.name) in set(SUITES["glue"]) - own:
        raise UserError(f"{root} is the folder of another task than {task.name}")
    named = [path for path in _beneath(root, 2) if plain(path.name) in own and path.is_dir()]
    for folder in [root, *named] if not in_suite or plain(root.name) in own else named:
        if splits := _in_folder(task, folder):
            return splits
    return {}


def _in_folder(task: Task, folder: Path) -> Splits:
    is_deep = "/" in task.files
    files = {path.relative_to(folder).as_posix(): path for path in _beneath(folder, 3 if is_deep else 1)}
    splits = _by_split(task, task.files, files)
    for first, *others in [] if is_deep else splits.values():
        # Only the parts of one set differ in nothing but a number.
        if twins := [
            file for file in others if re.sub(r"\d", "", file.name) != re.sub(r"\d", "", first.name)
        ]:
            raise UserError(f"{first} and {twins[0]} may be the same examples: move one away")
    for file in (folder / "AX.tsv", folder.parent / "diagnostic" / "diagnostic.tsv"):
        if splits and task.name == "mnli" and file.is_file():
            splits["diagnostic"] = [file]
    return splits


def _in_datasets(task: Task, name: str, in_suite: bool) -> Splits:
    """`tfds:`, and a name without its configuration, stand for the task's own data sets."""
    asked = name.removeprefix(tfds.PREFIX)
    if "@" in asked:
        return {}
    own = [dataset for dataset in task.datasets if asked in ("", dataset.partition("/")[0], dataset)]
    if not own and not asked and not in_suite:
        raise UserError(f"tensorflow-datasets has no {task.name}: give its files")
    datasets = own or [asked] * (not in_suite)
    splits = _shards(task, [tfds.folder_of(dataset) for dataset in datasets])
    if task.name == "mnli" and own:
        with suppress(UserError):  # Only a submission needs it.
            splits["diagnostic"] = _shards(task, [tfds.folder_of("glue/ax")])["test"]
    return splits


def _shards(task: Task, folders: list[str]) -> Splits:
    splits: Splits = {}
    for folder in folders:
        for split, names in _by_split(task, "{}(_matched)?", tfds.shards_by_split(folder)).items():
            splits.setdefault(split, []).extend(
                matches(f"{folder}/{name}")[0] for some in names for name in some
            )
    return splits


def _by_split[Found](task: Task, pattern: str, found: Mapping[str, Found]) -> dict[str, list[Found]]:
    splits = {}
    for split, word in (_NAMES | task.extra_splits).items():
        is_own = re.compile(pattern.replace("{}", word), re.IGNORECASE).fullmatch
        splits[split] = [value for name, value in found.items() if is_own(name)]
    return {split: some for split, some in splits.items() if some}


def _beneath(folder: Path, depth: int) -> list[Path]:
    paths = (path for level in range(1, depth + 1) for path in sorted(folder.glob("/".join("*" * level))))
    return [path for path in paths if not path.name.startswith(".")]
