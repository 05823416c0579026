"""`robertax prepare` beside the `datasets` pipeline of transformers' run_mlm.py, on the same cores.

python benchmarks/prepare_speed.py corpus.jsonl [--tokenizer NAME] [--rounds 3] [--alone]
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path

from watching import watch

from data_pipeline.store import Store
from data_pipeline.workers import default_workers

LENGTH = 512


def peer(text: str, name: str, folder: str, processes: int | None) -> tuple[float, float]:
    """Loads, tokenizes and groups. The seconds are with its start-up, and without."""
    started = time.perf_counter()
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def group(batch: dict) -> dict:
        joined = {key: list(chain.from_iterable(values)) for key, values in batch.items()}
        starts = range(0, len(joined["input_ids"]) - LENGTH + 1, LENGTH)
        return {key: [values[at : at + LENGTH] for at in starts] for key, values in joined.items()}

    began = time.perf_counter()
    raw = datasets.Dataset.from_json(text, cache_dir=f"{folder}/{processes}")
    options = {"batched": True, "num_proc": processes}
    tokenized = raw.map(
        lambda batch: tokenizer(batch["text"], return_special_tokens_mask=True),
        remove_columns=raw.column_names,
        **options,
    )
    tokenized.map(group, **options)
    seconds = time.perf_counter() - started, time.perf_counter() - began

    store = Store(Path(folder) / "store")
    ends = zip(store.document_ends - store.document_sizes() - 1, store.document_ends - 1, strict=True)
    ids = chain.from_iterable(batch["input_ids"] for batch in tokenized.with_format("numpy").iter(1000))
    pairs = zip(ends, ids, strict=True)
    differing = sum(
        store.tokens[start:stop].tolist() != theirs[1:-1].tolist() for (start, stop), theirs in pairs
    )
    print(f"Documents whose ids differ: {differing} of {len(tokenized):,}", file=sys.stderr)
    return seconds


def ours(text: str, name: str, folder: str) -> tuple[float, float]:
    """The whole command's seconds, and the peak of its and its workers' memory together, in MB."""
    words = ["prepare", text, "--tokenizer", name, "--out", f"{folder}/store"]
    found = watch([sys.executable, "-m", "robertax", *words])
    assert found.exit_code == 0, found.log
    return found.seconds, found.megabytes


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text")
    parser.add_argument("--tokenizer", default="FacebookAI/roberta-base")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="without the peer")
    arguments = parser.parse_args()
    contenders = (
        {} if arguments.alone else {"datasets, threads": None, "datasets, processes": default_workers()}
    )
    seconds: dict[str, list[float]] = defaultdict(list)
    peaks = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            took, peak = ours(arguments.text, arguments.tokenizer, folder)
            seconds["robertax"].append(took)
            peaks.append(peak)
            for name, processes in contenders.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                    job = fresh.submit(peer, arguments.text, arguments.tokenizer, folder, processes)
                    for label, took in zip((name, f"{name}, without start-up"), job.result(), strict=True):
                        seconds[label].append(took)
    megabytes = Path(arguments.text).stat().st_size / 1e6
    speeds = {name: round(megabytes / statistics.median(times), 1) for name, times in seconds.items()}
    print(json.dumps({"MB": round(megabytes), "MB/s": speeds, "peak MB": round(max(peaks))}))


if __name__ == "__main__":
    main()
