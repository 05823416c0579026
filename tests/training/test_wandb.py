"""Offline, so nothing is sent."""

import json
import sys

import pytest

import robertax
from tests.builders import read_metrics


def test_without_the_extra_it_is_asked_for(pretrain, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(robertax.UserError, match=r"needs its client"):
        pretrain(tmp_path, {"log.wandb": "project"})


def read_offline(file):
    """A header of 7 bytes, and then LevelDB's log, in blocks of 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pending = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pending += data[place + 7 : place + 7 + size]
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""
        place += 7 + size
        place += -place % 2**15 * (-place % 2**15 < 7)


@pytest.mark.peer
def test_a_run_that_resumes_logs_its_metrics_as_one_run(pretrain, stop_at, tmp_path, monkeypatch):
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    for name, value in (
        offline | dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = tmp_path / "run"
    stop_at(5, lambda: pretrain(run, {"log.wandb": "project"}))
    pretrain(run, {"log.wandb": "project"})
    records = [
        record for file in sorted(run.glob("wandb/offline-*/*.wandb")) for record in read_offline(file)
    ]
    starts = [record.run for record in records if record.HasField("run")]
    assert len(starts) == 2 and len({(start.project, start.run_id) for start in starts}) == 1
    logged = {}
    for history in (record.history for record in records if record.HasField("history")):
        values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
        logged.setdefault(values["step"], {}).update(values)
    for record in read_metrics(run):
        assert logged[record["step"]].items() >= {k: x for k, x in record.items() if x is not None}.items()
