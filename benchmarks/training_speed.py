"""Tokens/s of robertax beside the stock and the tuned PyTorch peer, on one device, in one run.

    python benchmarks/training_speed.py roberta_base train.batch_size=128 --data corpus/

Each contender has a process of its own, and they take turns, so that drift touches all alike.
With --data, robertax is also timed through `pretrain` on that text, where padding does not count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from data_pipeline.tokenizers import Vocabulary
from robertax.hub.convert import hub_config
from robertax.models.architecture import Architecture
from robertax.recipes import load_settings
from robertax.training.metrics import read_records


def run(*arguments: str) -> dict:
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
    done = subprocess.run(
        [sys.executable, *arguments], stdout=subprocess.PIPE, check=True, env=os.environ | one_gpu
    )
    return json.loads(done.stdout)


def pretrain(recipe: list[str], data: list[str], steps: int) -> dict:
    with tempfile.TemporaryDirectory() as out:
        short = [f"train.steps={steps}", f"log.every_steps={max(1, steps // 6)}", "validation.max_rows=8"]
        run("-m", "robertax", "pretrain", *recipe, *short, "--data", *data, "--out", out, "--json")
        records = read_records(Path(out))
    # The first record is the opening validation, and the second includes the warm-up.
    return {key: statistics.median(r[key] for r in records[2:]) for key in ("tokens_per_second", "data_wait")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--data", nargs="+")
    parser.add_argument("--steps", type=int, default=60, help="of each pretraining run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    settings = load_settings(options.config, dict(word.split("=", 1) for word in options.overrides))
    vocabulary = Vocabulary(settings.new_vocabulary_size)
    rows = settings.train.batch_size
    recipe = [
        options.config,
        *options.overrides,
        f"train.batch_size={rows}",
        f"model.vocab_size={vocabulary.size}",
    ]
    config = hub_config(Architecture.from_settings(settings, vocabulary), vocabulary)
    job = {"config": config, "rows": rows, "length": settings.data.length, "rate": settings.masking.rate}
    peer = partial(run, str(Path(__file__).with_name("torch_peer.py")))
    contenders = {
        "stock peer": partial(peer, json.dumps(job | {"kind": "stock"})),
        "tuned peer": partial(peer, json.dumps(job | {"kind": "tuned"})),
        "robertax bench": partial(run, "-m", "robertax", "bench", *recipe, "--json"),
    }
    if options.data:
        contenders["robertax pretrain"] = partial(pretrain, recipe, options.data, options.steps)

    rounds = [{name: time_it() for name, time_it in contenders.items()} for _ in range(options.rounds)]
    speeds = {name: [results[name]["tokens_per_second"] for results in rounds] for name in contenders}
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    print(f"{rounds[0]['robertax bench']['chip']}; attention: {rounds[0]['robertax bench']['attention']}")
    print("| | Tokens/s | Range | x stock | x tuned |\n|---|---|---|---|---|")
    for name, speed in medians.items():
        ratios = " | ".join(f"{speed / medians[peer]:.2f}" for peer in ("stock peer", "tuned peer"))
        print(f"| {name} | {speed:,.0f} | {min(speeds[name]):,.0f} to {max(speeds[name]):,.0f} | {ratios} |")
    if options.data:
        print(f"Waiting for data: {max(results['robertax pretrain']['data_wait'] for results in rounds):.2%}")


if __name__ == "__main__":
    main()
