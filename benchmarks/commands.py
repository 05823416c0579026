"""Times every command and its Python function, on a small input and a large one, beside transformers.

    python benchmarks/commands.py --small speeches/ --large corpora/*/train.jsonl.gz --out scratch/

Each contender has its own folder and an empty cache. Python's imports count for the command and the peer,
but not for the function. Prints a Markdown table.
"""

import argparse
import json
import os
import random
import shlex
import shutil
import sys
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from watching import STARTED, watch

from data_pipeline.documents import Corpus

MODEL = "google-bert/bert-base-cased"
CALL = f"""
import sys, robertax
from robertax.cli.parser import parse
options = parse(sys.argv[1:])
function = getattr(robertax, options.pop("command"))
print({STARTED!r}, file=sys.stderr)
try:
    function(**options)
except robertax.Interrupted:
    sys.exit(75)
"""
CONTENDERS = {
    "command": [sys.executable, "-m", "robertax"],
    "function": [sys.executable, "-c", CALL],
    "peer": [sys.executable, str(Path(__file__).resolve().with_name("transformers_peer.py"))],
}
TRAINS = r"step [\d,]+  loss"


class Case(NamedTuple):
    name: str
    words: str
    peer: str | None = None
    stop_at: str | None = None
    exit_code: int = 0


def cases(text: str, is_large: bool) -> list[Case]:
    count = 10 if is_large else 1
    start = f"--init {MODEL} train.batch_size=4" if is_large else ""
    pretrain = f"pretrain tiny --data store --out run {start} data.length=128"
    pretrain += " log.every_steps=1 validation.max_rows=8"
    larger = "--layers 15 --width 960" if is_large else "--layers 3 --width 192"
    exported = "../command/exported"
    peer_model, rows = (MODEL, 4) if is_large else (exported, 32)
    train = f"train {peer_model} ../sample.jsonl {rows}"
    brief = "train.steps=20 validation.times=2 validation.max_rows=64 model.width=64 model.layers=1"
    domains = " ".join(f"--domain d{n}=../domain-{n}.jsonl" for n in range(2 * count))
    seeds = ",".join(map(str, range(4 * count)))
    return [
        Case("tokenizer", f"tokenizer {text} --vocab-size {30000 if is_large else 2048} --out tokenizer"),
        Case("prepare", f"prepare {text} --tokenizer {MODEL if is_large else 'tokenizer'} --out store"),
        Case("inspect", "inspect store"),
        Case("pretrain, to its first step", pretrain, train, TRAINS, 75),
        Case("the same again, to its next", pretrain, train, TRAINS, 75),
        Case("export", "export run --out exported", "export"),
        Case("evaluate", "evaluate exported --data ../sample.jsonl data.length=128 validation.max_rows=200",
             f"evaluate {exported} ../sample.jsonl 200"),
        Case("predict, 1 text", "predict exported 'It is <mask>.'", f"predict {exported} ../one.txt"),
        Case("predict, 1,000", "predict exported --file ../many.txt", f"predict {exported} ../many.txt"),
        Case("grow", f"grow run --out grown {larger}"),
        Case("sweep", f"sweep tiny --data ../sample.jsonl --grid seed={seeds} --out sweep {brief}"),
        Case("finetune",
             "finetune sweep/seed-0 --task classify --data ../labelled.jsonl --out tuned task.epochs=1"),
        Case("lifelong", f"lifelong tiny {domains} --out life {brief}"),
        Case("report", "report run sweep life tuned --out report.html"),
        Case("plan", "plan roberta_large --target v5p-1024" if is_large else "plan tiny --target v5e-8"),
        Case("bench", f"bench tiny train.batch_size={32 * count}"),
    ]  # fmt: skip


START_UP = [
    Case("--help", "--help"),
    Case("A mistyped setting", "pretrain tiny --data x --out y train.step=5", exit_code=2),
    Case("Settings that clash", "pretrain tiny --data ../sample.jsonl --out y model.heads=5", exit_code=2),
]


def write_inputs(folder: Path, text: list[str], is_large: bool) -> None:
    def write(name: str, records: list[dict]) -> None:
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    count, rng = 10 if is_large else 1, random.Random(0)
    documents = ("".join(document.text) for document in islice(Corpus(text).read("sample"), 2000))
    words = list(islice((word for document in documents for word in document.split()), 2 * 10**6))

    def passages(number: int, size: int) -> list[str]:
        return [" ".join(words[(at := rng.randrange(len(words) - size)) : at + size]) for _ in range(number)]

    write("sample.jsonl", [{"text": passage} for passage in passages(1000, 100)])
    write("labelled.jsonl", [{"text": x, "label": " the " in x} for x in passages(10_000 * count, 15)])
    for number in range(2 * count):
        write(f"domain-{number}.jsonl", [{"text": passage} for passage in passages(1000, 100)])
    (folder / "one.txt").write_text("It is <mask>.\n")
    (folder / "many.txt").write_text("".join(f"{passage} <mask>.\n" for passage in passages(1000, 12)))


def measure(folder: Path, contender: str, case: Case) -> list[str]:
    """A cell for the case and, if it was stopped, one for the save that followed."""
    words = case.peer if contender == "peer" else case.words
    if not words or (contender == "function" and case in START_UP):
        return ["", ""]
    (own := folder / contender).mkdir(exist_ok=True)
    environment = os.environ | {"ROBERTAX_CACHE": str(own / "cache"), "HF_DATASETS_CACHE": str(own / "cache")}
    found = watch(CONTENDERS[contender] + shlex.split(words), case.stop_at, cwd=own, env=environment)
    if found.exit_code != case.exit_code:
        raise SystemExit(f"{contender} {words} gave {found.exit_code}:\n{found.log}")
    cells = [f"{found.seconds:.{1 + (found.seconds < 1)}f} s, {found.megabytes:,.0f} MB"]
    print(contender, case.name, *cells, file=sys.stderr)
    return [*cells, f"{found.stopping_seconds:.1f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for size in ("small", "large"):
        parser.add_argument(f"--{size}", nargs="+", default=[], type=os.path.abspath)
    parser.add_argument("--out", required=True, type=Path, help="a new folder, which is deleted afterwards")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--keep", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    for size, text in [("small", arguments.small), ("large", arguments.large)]:
        if not text:
            continue
        (folder := arguments.out.resolve() / size).mkdir()
        write_inputs(folder, text, size == "large")
        work = START_UP * (size == "small") + cases(shlex.join(text), size == "large")
        columns = [[measure(folder, name, case) for case in work] for name in arguments.contenders]
        print(f"\n| {size.capitalize()} | {' | '.join(arguments.contenders)} |\n|---|{'--:|' * len(columns)}")
        for case, *cells in zip(work, *columns, strict=True):
            print(f"| {case.name} | {' | '.join(cell[0] for cell in cells)} |")
            if case.stop_at:
                print(f"| SIGTERM, to saved and gone | {' | '.join(cell[1] for cell in cells)} |")
    if not arguments.keep:
        shutil.rmtree(arguments.out)


if __name__ == "__main__":
    main()
