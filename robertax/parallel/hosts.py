"""How hosts agree, through jax.distributed's key-value store. With one host, each of these does nothing.

Every host runs the same code, and must make the same calls here in the same order. Whatever looks at a
folder or changes it is done by the leader, so that no two hosts can see different things.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from data_pipeline.errors import UserError, timeout
from data_pipeline.folders import fingerprint
from robertax.errors import CRASHED, ending_of, error_of

_FOREVER_MS = 2**31 - 1  # The watchdog decides when to give up.
_SECONDS_BETWEEN_POLLS, _LONGEST_STRIDE = 0.25, 64


@dataclass
class Team:
    client: Any
    host: int
    size: int
    leader: int = 0
    rounds: Counter[str] = field(default_factory=Counter)


# Unset in other threads, and while the leader works alone.
team: ContextVar[Team | None] = ContextVar("team", default=None)


def host_count() -> int:
    return ours.size if (ours := team.get()) else 1


def is_leader() -> bool:
    return (ours := team.get()) is None or ours.host == ours.leader


def gather(value: Any, topic: str = "work") -> list[Any]:
    """Each host's value, as JSON, once all have come this far."""
    if (ours := team.get()) is None:
        return [value]
    # Two rounds on, everyone has read what is overwritten.
    ours.rounds[topic] += 1
    folder = f"robertax/{topic}/{ours.rounds[topic] % 2}"
    ours.client.key_value_set(f"{folder}/{ours.host}", json.dumps(value), allow_overwrite=True)
    ours.client.wait_at_barrier(f"robertax/{topic}", _FOREVER_MS)
    values = dict(ours.client.key_value_dir_get(folder))
    return [json.loads(values[f"{folder}/{host}"]) for host in range(ours.size)]


def on_leader[Result](work: Callable[[], Result]) -> Result:
    """One host does it. The others wait, and get its result as JSON, or its error."""
    if (ours := team.get()) is None:
        return work()
    if not is_leader():
        result, ending = gather(None)[ours.leader]
        if ending:
            raise error_of(ending)
        return result
    alone = team.set(None)
    try:
        try:
            result = work()
        finally:
            team.reset(alone)
    except Exception as error:
        if (ending := ending_of(error))[0] != CRASHED:
            gather([None, ending])
        raise
    gather([result, None])
    return result


def require_agreement(what: str, value: Callable[[], Any]) -> None:
    """Hosts that differ would hang, or train on nonsense."""
    if team.get():
        values = gather(fingerprint(value()))
        commonest = Counter(values).most_common(1)[0][0]
        if odd := [host for host, own in enumerate(values) if own != commonest]:
            raise UserError(f"{name_hosts(odd)} and host {values.index(commonest)} differ in {what}")


def name_hosts(hosts: Iterable[int]) -> str:
    numbers = list(map(str, hosts))
    more = f" and {len(numbers) - 8} more" if numbers[8:] else ""
    return f"host{'s' * (len(numbers) > 1)} {', '.join(numbers[:8])}{more}"


def did_not_start(hosts: Iterable[int], size: int) -> str:
    return (
        f"{name_hosts(hosts)} of {size} did not start within {timeout():g} s: run the command on every host"
    )


class Poll:
    """For one loop: whether any host has each of some wishes. All get the answer in the same round.

    In a fast loop most rounds are passed over, so a wish must last until it is granted.
    """

    def __init__(self) -> None:
        self._stride, self._left, self._since = 1, 1, time.monotonic()

    def __call__(self, *wishes: bool) -> list[bool]:
        self._left -= 1
        if self._left and team.get():
            return [False] * len(wishes)
        is_fast = time.monotonic() - self._since < _SECONDS_BETWEEN_POLLS / 2
        *answers, are_fast = zip(*gather([*wishes, is_fast]), strict=True)
        self._stride = min(2 * self._stride, _LONGEST_STRIDE) if all(are_fast) else max(self._stride // 2, 1)
        self._left, self._since = self._stride, time.monotonic()
        return list(map(any, answers))
