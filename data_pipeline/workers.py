"""Maps a function over jobs in other processes, in order and with few jobs in memory.

multiprocessing will not do: a fork is unsafe once JAX has threads, and a spawn runs the user's script again.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

# One process reads the text, and cannot keep more than these busy.
MOST_WORKERS = 16
_TOO_FEW_JOBS = 3


def default_workers() -> int:
    return min(os.process_cpu_count() or 1, MOST_WORKERS)


def parallel_map(function: Callable, jobs: Iterable, workers: int) -> Generator[Any]:
    jobs = iter(jobs)
    first = list(islice(jobs, max(workers, _TOO_FEW_JOBS)))
    if workers == 1 or len(first) < _TOO_FEW_JOBS:
        yield from map(function, chain(first, jobs))
        return
    workers, pickled = min(workers, len(first)), pickle.dumps(function)
    idle: SimpleQueue[tuple[subprocess.Popen, bytes]] = SimpleQueue()

    def ask(job: Any) -> Any:
        worker, greeting = idle.get()
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(greeting + pickle.dumps(job))
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            raise OSError(
                f"a worker died with status {worker.wait()}, perhaps for lack of memory: try fewer --workers"
            ) from None
        finally:
            idle.put((worker, b""))

    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(workers))
        for _ in range(workers):
            # In a session of its own it misses Ctrl-C, and ends when its input does, even after a kill -9.
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
            stack.callback(_stop, worker)
            idle.put((worker, pickled))
        yield from threads.map(ask, chain(first, jobs), buffersize=2 * workers)


def _stop(worker: subprocess.Popen) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        work = pickle.load(sys.stdin.buffer)
        while True:
            pickle.dump(work(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.flush()
    os._exit(0)  # There is nobody left to flush to.
