import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from robertax.cli.main import main
from robertax.cli.parser import parse
from tests.builders import SMALL

SETTINGS = [f"{key}={value}" for key, value in SMALL.items()]


def test_from_text_to_a_filled_mask(tmp_path, corpus, capsys, monkeypatch):
    def run(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    assert (
        run("tokenizer", corpus, "--kind", "byte-bpe", "--vocab-size", 500, "--out", "bpe")["vocab_size"]
        == 500
    )
    assert (
        run("prepare", corpus, "--tokenizer", "bpe", "--out", "store").items() >= {"documents": 300}.items()
    )
    assert run("pretrain", "tiny", "--out", "run", "--data", "store", *SETTINGS)["step"] == 12
    assert run("export", "run", "--out", "model")["out"] == "model"
    assert run("evaluate", "model", "--data", "store") == run("evaluate", "run", "--data", corpus)
    assert len(run("predict", "model", "A <mask>.", "x=<mask>")["predictions"]) == 2
    assert main(["predict", "model", "A <mask>."]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 6


def test_bench_reports_speed_and_no_mfu_on_a_cpu(capsys):
    assert main(["bench", "tiny", *SETTINGS, "model.vocab_size=500", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["tokens_per_second"] > 0
    assert (result["mfu"], result["batch_size"], result["devices"]) == (None, 16, 8)


def test_settings_may_stand_anywhere_and_paths_may_look_like_them():
    parsed = parse(["pretrain", "seed=1", "tiny", "--data", "a", "b", "train.steps=2", "--out", "lr=0.1"])
    assert (parsed["data"], parsed["out"]) == (["a", "b"], "lr=0.1")
    assert parsed["overrides"] == {"seed": "1", "train.steps": "2"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", "tiny", "train.steps=many"], "train.steps=many is not allowed: it must be a whole number"),
        (["bench", "tinny"], "neither a file nor a shipped recipe (bert_base, bert_large, finish_ramp,"),
        (["prepare", "corpus.txt"], "required: --tokenizer, --out"),
        (["pretrain", "tiny", "--data", "empty.txt", "--out", "run"], "empty.txt: the corpus is empty"),
        (["tokenizer", __file__, "--vocab-size", "300", "--out", "empty.txt/x"], "Not a directory"),
        (
            ["lifelong", "tiny", "--domain", "a=empty.txt", "b=empty.txt", "--out", "run"],
            "an option of its own",
        ),
        (["export", ".", "--out", "model"], "neither a run nor a Hugging Face model"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert main(words) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_a_mistyped_setting_does_not_wait_for_jax():
    code = "import sys; from robertax.cli.main import main; print(main(sys.argv[1:]), 'jax' in sys.modules)"
    words = [sys.executable, "-c", code, "bench", "tiny", "train.step=1"]
    assert subprocess.check_output(words, text=True) == "2 False\n"


def test_a_result_that_cannot_be_printed_as_it_is_gives_no_traceback(corpus, tmp_path):
    def run(stdout, **variables):
        words = [sys.executable, "-m", "robertax", "tokenizer", corpus, "--vocab-size=300", "--out=말"]
        options = {"cwd": tmp_path, "env": os.environ | variables, "stderr": subprocess.PIPE, "text": True}
        return subprocess.run(words, stdout=stdout, **options)

    assert "out: \\ub9d0" in run(subprocess.PIPE, PYTHONIOENCODING="ascii").stdout
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, Path("/dev/full").open("w") as full:
        closed, refused = run(pipe), run(full)
    assert (closed.returncode, closed.stderr) == (0, "")
    assert refused.stderr == "robertax: error: standard output: No space left on device\n"


def test_the_text_commands_do_not_import_jax():
    code = "import sys, robertax.cli.main; robertax.prepare, robertax.tokenizer; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_orbax_is_not_imported_until_a_checkpoint_is_at_hand():
    code = "import sys; from robertax import *; print('orbax.checkpoint' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_seed_is_not_taken_for_a_domain_when_a_folder_has_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    assert parse(["lifelong", "tiny", "--domain", "a=x", "seed=1", "--out", "1"])["overrides"] == {
        "seed": "1"
    }


def test_predict_tells_settings_from_texts_that_look_like_them():
    given = parse(["predict", "m", "--top", "1", "x=<mask>", "data.x=<mask>", "task.stride=9"])
    assert (given["texts"], given["overrides"]) == (["x=<mask>", "data.x=<mask>"], {"task.stride": "9"})
    assert parse(["predict", "--", "m", "-a", "mesh.data=1"])["texts"] == ["-a", "mesh.data=1"]
    assert parse(["predict", "m", "--file", "a", "--file=b"])["file"] == ["a", "b"]
