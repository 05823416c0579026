"""Tokens/s of a lifelong stage, with replay and prompts, beside plain pretraining of the same shape.

    python benchmarks/replay_speed.py lifelong_bert_small corpora/wb corpora/news train.batch_size=128

The two take turns on the second text, and the stage replays the first.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import robertax
from robertax.training.metrics import read_records


def median_speed(run: Path) -> float:
    # The first record is the opening validation, and the second includes the warm-up.
    return statistics.median(record["tokens_per_second"] for record in read_records(run)[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("config", "old", "new"):
        parser.add_argument(name)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    settings = {"train.steps": options.steps, "log.every_steps": max(1, options.steps // 8)}
    settings |= {"validation.max_rows": 8, "validation.every_steps": 2**30, "lifelong.stage_lengths": 1}
    settings |= {"growth.layers": 0, "growth.width": 0} | dict(
        word.split("=", 1) for word in options.overrides
    )
    plain, stage = [], []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            first, second = Path(scratch, "plain"), Path(scratch, "lifelong")
            robertax.pretrain(options.config, data=options.new, out=first, overrides=settings)
            texts = {"known": {"old": options.old}, "domain": {"new": options.new}}
            robertax.lifelong(options.config, init=first, out=second, overrides=settings, **texts)
            plain.append(median_speed(first))
            stage.append(median_speed(second / "stages" / "1-new"))
    for name, speeds in {"pretrain": plain, "lifelong": stage}.items():
        print(f"{name}: {statistics.median(speeds):,.0f} tokens/s ({min(speeds):,.0f} to {max(speeds):,.0f})")
    print(f"ratio: {statistics.median(stage) / statistics.median(plain):.3f}")


if __name__ == "__main__":
    main()
