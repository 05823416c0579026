"""The examples at a tiny size, from an empty folder, with the wheel in place of the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.builders import english, korean, read_metrics, write_jsonl

pytestmark = pytest.mark.examples
ROOT = Path(__file__).parents[1]
PACKAGES = {"robertax": "robertax", "data_pipeline": "data_pipeline", "configs": "robertax/configs"}
TINY = ["model.layers=1", "model.width=32", "data.length=32", "train.batch_size=8", "train.steps=10"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, as setuptools would take stale files from the checkout's build/."""
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip("wheel", "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    pip("install", "--target", site := tmp_path_factory.mktemp("site"), wheel)
    return site


@pytest.fixture
def run(installed, tmp_path):
    path = os.pathsep.join(map(str, [installed / "bin", Path(sys.executable).parent, os.environ["PATH"]]))
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(installed), "JAX_NUM_CPU_DEVICES": "1"}

    def run(*words, **variables):
        done = subprocess.run(
            words, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def labelled(tmp_path):
    rows = [
        f"{text[:30]},{label}" for label, texts in enumerate([korean(40), korean(40, 1)]) for text in texts
    ]
    (path := tmp_path / "labelled.csv").write_text("\n".join(["text,label", *rows]), encoding="utf-8")
    return path


def pip(command, *words):
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *words], check=True)


def test_the_wheel_holds_all_the_source_and_is_what_runs(wheel, installed, run):
    expected = {
        f"{package}/{file.relative_to(ROOT / name)}"
        for name, package in PACKAGES.items()
        for file in (ROOT / name).rglob("*.py")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")} == expected
    assert run("python", "-c", "import robertax; print(robertax.__file__)").stdout.startswith(str(installed))
    assert run("robertax", "--version").stdout.split() == wheel.name.split("-")[:2]


def test_a_new_language_comes_out_the_same_from_the_shell_and_from_python(run, labelled, tmp_path):
    (tmp_path / "ko").mkdir()
    for seed in range(2):
        write_jsonl(tmp_path / f"ko/{seed}.jsonl", korean(100, seed))
    job = ["ko", "classify", labelled]
    shell = run(ROOT / "examples/new_language.sh", *job, "shell", *TINY, VOCAB_SIZE="400")
    python = run("python", ROOT / "examples/new_language.py", *job, "python", *TINY, VOCAB_SIZE="400")
    assert "v5e-256: 256 x TPU v5 lite" in shell.stdout
    ours, theirs = (line.partition(":")[2].strip() for line in python.stdout.splitlines()[-2:])
    assert ours == theirs
    for name in ("model/model.safetensors", "tuned/seed-0/best.safetensors"):
        assert (tmp_path / "shell" / name).read_bytes() == (tmp_path / "python" / name).read_bytes()


def test_an_objective_that_a_script_trained_with_is_known_again_on_the_command_line(run, corpus, tmp_path):
    run("python", script := ROOT / "examples/own_objective.py", corpus, "run", *TINY)
    last = read_metrics(tmp_path / "run")[-1]
    assert last["loss"] < last["cross_entropy"]
    words = ["pretrain", "tiny", "--data", corpus, "--out", "run", f"train.objective={script}:Focal", *TINY]
    assert "already finished" in run("robertax", *words).stderr


def test_a_model_grows_over_three_domains_then_a_fourth_and_is_tuned_with_a_prompt(
    run, finished_run, labelled, tmp_path
):
    for number, name in enumerate(("wb", "news", "reviews", "bio", "cs")):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "text.jsonl", english()[number:500:5])
    run("robertax", "export", finished_run[0], "--out", "start")
    settings = [
        "data.length=32",
        "train.steps=4",
        "train.batch_size=8",
        "growth.layers=1,0",
        "growth.width=8,0",
    ]
    command = [ROOT / "examples/lifelong.sh", ".", "classify", labelled, "out", *settings]
    assert "not read again: wb, news, reviews, bio\n" in run(*command, MODEL="start").stderr
    assert "not read again: wb, news, reviews, bio, cs\n" in run(*command, MODEL="start").stderr
    last = json.loads((tmp_path / "out/life/robertax.json").read_text())["result"]["stages"][-1]
    assert (last["layers"], last["width"], len(last["perplexities"])) == (2, 40, 5)
    tuned = json.loads((tmp_path / "out/tuned/seed-0/robertax.json").read_text())
    assert tuned["settings"]["train"]["domain"] == "bio" and "accuracy" in tuned["result"]


def test_a_study_ends_in_a_verdict_and_a_report(run, corpus, tmp_path):
    settings = [*TINY[:3], "train.tokens=2e4", "optimizer.warmup_steps=2", "data.tokenizer_size=400"]
    done = run(
        ROOT / "examples/batch_size.sh", corpus, "out", *settings, BATCH_SIZES="4,8,16", RATES="3e-3,1e-2"
    )
    verdict = next(line for line in done.stdout.splitlines() if line.startswith("Critical batch size"))
    assert verdict in (tmp_path / "out/report.html").read_text()
