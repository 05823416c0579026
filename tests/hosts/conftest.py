import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.builders import SMALL

ROOT = Path(__file__).parents[2]
PREAMBLE = """
import json, os, signal, sys, time
if hasattr(os, "SCHED_BATCH"):  # With few cores, Gloo's threads spin on the locks of those that they preempt.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
import robertax
from robertax.cli.main import main
from robertax.training import checkpoints, loop, validation
HOST = int(os.environ.get("JAX_PROCESS_ID") or os.environ["SLURM_PROCID"])

def on_call(hosts, owner, name, number, act):
    original, calls = getattr(owner, name), []
    def wrapped(*arguments, **options):
        calls.append(1)
        if HOST in hosts and len(calls) == number:
            act()
        return original(*arguments, **options)
    setattr(owner, name, wrapped)

def send(number):
    return lambda: os.kill(os.getpid(), number)

# A test's short timeout is not for the imports above, which take one host longer on a busy machine.
os.mkdir(os.path.join(os.environ["ARRIVALS"], str(HOST)))
while len(os.listdir(os.environ["ARRIVALS"])) < int(os.environ["EXPECTED"]):
    time.sleep(0.02)
"""


class Ended(NamedTuple):
    code: int
    out: str
    log: str

    @property
    def last_line(self):
        return self.log.splitlines()[-1]

    @property
    def result(self):
        assert self.code == 0, self.log
        return json.loads(self.out)


@pytest.fixture
def hosts(tmp_path, tmp_path_factory):
    """Runs a script in real processes on loopback, each with a cache of its own, and waits for `awaited`."""
    started = []

    def run(count, script, devices=1, timeout=120, present=None, awaited=None, environment=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])

        def explicit(host):
            address = f"127.0.0.1:{port}"
            return {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": count, "JAX_PROCESS_ID": host}

        processes, present = {}, range(count) if present is None else present
        arrivals = tmp_path_factory.mktemp("arrivals")
        for host in present:
            own = {
                "ARRIVALS": arrivals,
                "EXPECTED": len(present),
                "JAX_NUM_CPU_DEVICES": devices,
                "JAX_COORDINATOR_PORT": port,
                "ROBERTAX_CACHE": tmp_path / f"cache-{host}",
                "ROBERTAX_TIMEOUT": timeout,
                **(environment or explicit)(host),
            }
            with (tmp_path / f"{host}.out").open("w") as out, (tmp_path / f"{host}.log").open("w") as log:
                variables = os.environ | {name: str(value) for name, value in own.items()}
                command = [sys.executable, "-c", PREAMBLE + script]
                processes[host] = subprocess.Popen(command, stdout=out, stderr=log, env=variables, cwd=ROOT)
                started.append(processes[host])
        return [
            Ended(
                processes[host].wait(400),
                *((tmp_path / f"{host}.{end}").read_text() for end in ("out", "log")),
            )
            for host in (processes if awaited is None else awaited)
        ]

    yield run
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def command(corpus, valid, tokenizer_folder, tmp_path):
    """A line of a script that does on the command line what the `pretrain` fixture does."""

    def line(overrides=None, out=tmp_path / "run"):
        words = ["pretrain", "tiny", "--data", corpus, "--valid", valid, "--tokenizer", tokenizer_folder]
        words += ["--out", out, "--json", *(f"{k}={v}" for k, v in (SMALL | (overrides or {})).items())]
        return f"\nsys.exit(main({list(map(str, words))}))"

    return line
