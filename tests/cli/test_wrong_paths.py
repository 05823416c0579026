"""Every command, with each path in turn missing, of the wrong kind, or read-only."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import robertax
from robertax.cli.main import main
from tests.builders import SMALL, english, snapshot, write_jsonl

SETTINGS = " ".join(f"{key}={value}" for key, value in SMALL.items())
MODELS, TEXTS = {"run", "export"}, {"text.jsonl", "store"}
# What each may be given at the @.
READING = {
    "tokenizer @ --vocab-size 300 --out new": {"text.jsonl"},
    "prepare @ --tokenizer tokenizer --out new": {"text.jsonl"},
    "prepare text.jsonl --tokenizer @ --out new": {"tokenizer", "store", *MODELS},
    "inspect @": {"store", "run"},
    "pretrain @ --data store --out new": set(),
    "pretrain tiny --data @ --out new": TEXTS,
    "pretrain tiny --data store --valid @ --out new": TEXTS,
    "pretrain tiny --data store --init @ --out new": MODELS,
    "finetune @ --task classify --data labelled.jsonl --out new": MODELS,
    "finetune run --task classify --data @ --out new": set(),
    "evaluate @ --data store": MODELS,
    "evaluate run --data @": TEXTS,
    "predict @ <mask>": MODELS,
    "predict run --file @": set(),
    "export @ --out new": MODELS,
    "grow @ --layers 2 --out new": MODELS,
    "lifelong tiny --domain a=@ --out new": TEXTS,
    "sweep tiny --data @ --grid seed=0,1 --out new": TEXTS,
    "report @ --out new.html": {"run"},
    "plan @ --target v5e-8": set(),
    "bench tiny --tokenizer @": {"tokenizer", "store", *MODELS},
}
WRITING = [
    "tokenizer text.jsonl --vocab-size 300 --out @",
    "prepare labelled.jsonl --tokenizer tokenizer --out @",
    f"pretrain tiny --data text.jsonl --out @ {SETTINGS} seed=1",
    "finetune run --task classify --data labelled.jsonl --out @",
    "export run --out @",
    "grow run --layers 2 --out @",
    f"lifelong tiny --domain a=text.jsonl --out @ {SETTINGS}",
    f"sweep tiny --data text.jsonl --grid seed=1 --out @ {SETTINGS}",
    "report run --out @",
]
PATHS = [
    "./missing",
    "./loop",
    "empty",
    "photos",
    "photos/cat.png",
    "tokenizer",
    "report-files",
    *TEXTS,
    *MODELS,
]


@pytest.fixture(scope="module")
def made(finished_run, tokenizer_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paths")
    shutil.copytree(finished_run[0], folder / "run")
    shutil.copytree(tokenizer_folder, folder / "tokenizer")
    text = write_jsonl(folder / "text.jsonl", english()[:40])
    robertax.prepare(text, tokenizer=tokenizer_folder, out=folder / "store")
    robertax.export(folder / "run", out=folder / "export")
    robertax.report(folder / "run", out=folder / "report.html")
    rows = (json.dumps({"text": text, "label": n % 2}) for n, text in enumerate(english()[:20]))
    (folder / "labelled.jsonl").write_text("\n".join(rows))
    (folder / "loop").symlink_to("loop")
    for name in ("empty", "photos", "locked"):
        (folder / name).mkdir()
    (folder / "photos/cat.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\xff")
    (folder / "locked").chmod(0o555)
    return folder


@pytest.fixture
def refuses(made, monkeypatch, capsys):
    def refuses(command, path):
        capsys.readouterr()
        assert main(command.replace("@", path).split()) == 2, path
        message = capsys.readouterr().err.splitlines()[-1]
        assert path.removeprefix("./") in message
        return message

    monkeypatch.chdir(made)
    before = snapshot(made)
    yield refuses
    assert snapshot(made) == before


@pytest.mark.parametrize("command", READING)
def test_a_wrong_input_is_named_and_nothing_is_written(refuses, command):
    for path in sorted(set(PATHS) - READING[command]):
        refuses(command, path)


@pytest.mark.parametrize("command", WRITING)
def test_an_output_that_holds_something_else_is_left_alone(refuses, command):
    for path in ["photos", "photos/cat.png", "photos/cat.png/new", "run", "report-files"]:
        assert "delete" not in refuses(command, path)


def test_a_read_only_output_is_refused_before_any_work(made, tmp_path):
    code = "import sys; from robertax.cli.main import main; print({main(c.split()) for c in sys.argv[1:]})"
    commands = [command.replace("@", "locked/new.html") for command in WRITING]
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    environment = os.environ | {"ROBERTAX_CACHE": str(tmp_path)}
    words = [*as_user, sys.executable, "-c", code, *commands]
    done = subprocess.run(words, cwd=made, env=environment, capture_output=True, text=True)
    assert done.stdout == "{2}\n"
    assert done.stderr.count("robertax: error: locked is read-only") == len(commands)
    assert not list(tmp_path.glob("store/*")) + list(tmp_path.glob("tokenizer/*"))


def test_a_checkpoints_folder_points_to_its_run(refuses):
    assert "name its run, run," in refuses("export @ --out new", "run/checkpoints/12")


@pytest.mark.parametrize(
    "edit",
    [{"hidden_size": "32"}, {"num_attention_heads": 0}, {"num_hidden_layers": 1.5}, {"model_type": []}],
)
def test_a_hand_edited_config_is_refused_by_key(made, tmp_path, edit):
    file = shutil.copytree(made / "export", tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(robertax.UserError, match=f"config.json: {next(iter(edit))} "):
        robertax.predict(file.parent, "<mask>")
