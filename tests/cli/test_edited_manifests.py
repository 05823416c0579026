"""A robertax.json that has lost an entry, or holds one of another type."""

import json
import shutil

import pytest

import robertax
from robertax.cli.main import main
from tests.builders import snapshot

GONE = object()


@pytest.mark.parametrize(
    "kind, entry, value, fault",
    [
        ("store", "result", GONE, "is missing"),
        ("store", "result.tokens", "1,000", "is not as robertax wrote it"),
        ("store", "request.rules", None, "is not as robertax wrote it"),
        ("run", "settings", GONE, "is missing"),
        ("run", "starts", None, "is not as robertax wrote it"),
        ("run", "architecture.width", GONE, "is missing"),
        ("run", "architecture.dropout", "0.1", "is not as robertax wrote it"),
    ],
)
def test_it_is_refused_by_the_entrys_name(
    kind, entry, value, fault, finished_run, valid, tokenizer_folder, tmp_path, capsys
):
    if kind == "run":
        shutil.copytree(finished_run[0], tmp_path, dirs_exist_ok=True)
    else:
        robertax.prepare(valid, tokenizer=tokenizer_folder, out=tmp_path)
    manifest = json.loads((file := tmp_path / "robertax.json").read_text())
    section, _, name = entry.rpartition(".")
    edited = manifest[section] if section else manifest
    del edited[name]
    edited |= {} if value is GONE else {name: value}
    file.write_text(json.dumps(manifest))
    before = snapshot(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 2
    assert f"{file}: {entry} {fault}" in capsys.readouterr().err
    assert snapshot(tmp_path) == before
