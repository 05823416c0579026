"""Starts JAX, and runs a command on all hosts together."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import jax
from jax._src.distributed import global_state

import data_pipeline
from data_pipeline import console
from data_pipeline.errors import UserError
from data_pipeline.storage.paths import cache_folder
from robertax.errors import Ending, ending_of, error_of
from robertax.parallel.cluster import Cluster, connect, find_cluster
from robertax.parallel.hosts import Team, gather, host_count, is_leader, require_agreement, team
from robertax.parallel.signals import terminating, unheard_termination
from robertax.parallel.watchdog import SLOW, Watchdog, await_verdict, phase, status

_COMPILING = "/jax/core/compile/"


def start_devices() -> list[jax.Device]:
    """Of all hosts."""
    if jax.process_count() != host_count():
        raise UserError(
            f"JAX has found {jax.process_count()} hosts: run the command on each, without JAX_NUM_PROCESSES=1"
        )
    # Only host 0 fills the cache, and hosts must not differ in what they compile.
    if not jax.config.values["jax_compilation_cache_dir"] and host_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    return jax.devices()


def on_every_host[**Arguments, Result](command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a command that uses the devices: all hosts begin it together, and end it in the same way."""

    @wraps(command)
    def joined(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with terminating(), _joined(find_cluster()):
            require_agreement("their builds of robertax or JAX: install the same one on each", _build)
            require_agreement(
                "their commands: run the same one on each",
                lambda: _typed([command.__name__, arguments, options]),
            )
            with phase("getting ready"):
                return command(*arguments, **options)

    return joined


@contextmanager
def _joined(cluster: Cluster) -> Iterator[None]:
    with (
        unheard_termination() as is_terminated,
        closing(Watchdog(is_terminated, cluster.size == 1)) as watchdog,
    ):
        if cluster.size == 1:
            yield
            return
        if cluster.coordinator:
            connect(cluster)
        member = team.set(ours := Team(global_state.client, cluster.host, cluster.size))
        watchdog.join(ours)
        results = os.dup(1)
        os.dup2(2, 1)  # Gloo greets each peer on standard output, which is for results.
        try:
            with phase("starting the devices", SLOW):
                # On a TPU, JAX numbers the hosts by their chips. Only its first can write with Orbax.
                ours.leader = gather(jax.process_index()).index(0)
            console.muted = not is_leader()
            yield
        except BaseException as error:
            watchdog.error, status.ending = error, ending_of(error)
            if (worst := _worst_ending()) and worst[0] != status.ending[0]:
                raise error_of(worst) from error
            raise
        else:
            if worst := _worst_ending():
                raise error_of(worst)
        finally:
            team.reset(member)
            os.dup2(results, 1)
            os.close(results)


def _worst_ending() -> Ending | None:
    """Of all hosts."""
    try:
        return min(filter(None, gather(status.ending, "endings")), default=None)
    except RuntimeError:  # The coordinator is gone.
        await_verdict()
        raise


def _build() -> list[str]:
    folders = Path(__file__).parents[1], Path(data_pipeline.__file__).parent
    source = b"".join(file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py")))
    return [jax.__version__, hashlib.sha256(source).hexdigest()]


def _typed(call: list[Any]) -> str:
    return json.dumps(call, default=lambda x: str(x) if isinstance(x, os.PathLike) else type(x).__name__)


def _count_compilations(change: int) -> Callable[..., None]:
    def count(event: str, *_: Any, **__: Any) -> None:
        status.compilations = max(0, status.compilations + change * event.startswith(_COMPILING))

    return count


# JAX reports a number as each stage of a compilation begins, and a duration as it ends.
jax.monitoring.register_scalar_listener(_count_compilations(1))
jax.monitoring.register_event_duration_secs_listener(_count_compilations(-1))
