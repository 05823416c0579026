import os
import random
import shutil

# Before JAX starts. The GPU tests are run with JAX_PLATFORMS=cuda.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# The hub's HTTP client overflows on a timeout of over 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import pytest

import robertax
from tests.bucket_server import BucketServer
from tests.builders import GROWING, SMALL, english, korean, terminate_on_call, write_jsonl

# For every test, and every process that one starts: no gs:// name may lead to Google's hosts.
SERVER = BucketServer()
os.environ |= {"STORAGE_EMULATOR_HOST": SERVER.url, "GCSFS_NO_TELEMETRY": "1", "NO_GCE_CHECK": "true"}


@pytest.fixture
def bucket():
    """gs://b"""
    yield SERVER
    SERVER.fault = lambda *_: None
    SERVER.objects.clear()
    SERVER.requests.clear()


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["ROBERTAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "train.jsonl", english()[:300])


@pytest.fixture(scope="session")
def valid(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("valid") / "valid.jsonl", english()[300:320])


@pytest.fixture(scope="session")
def tokenizer_folder(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("tokenizer")
    robertax.tokenizer(corpus, vocab_size=500, out=out)
    return out


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    from data_pipeline.tokenizers import Tokenizer

    return Tokenizer.load(tokenizer_folder)


@pytest.fixture(scope="session")
def trained_tokenizers(tmp_path_factory):
    """A folder for each kind, learned from English and Korean."""
    folder = tmp_path_factory.mktemp("tokenizers")
    text = write_jsonl(folder / "text.jsonl", [*english()[:300], *korean(100)])
    for kind in ("byte-bpe", "wordpiece", "sentencepiece"):
        robertax.tokenizer(text, kind=kind, vocab_size=700, out=folder / kind)
    return folder


@pytest.fixture(scope="session")
def pretrain(corpus, valid, tokenizer_folder):
    """A small run into `out`; keywords replace its arguments."""

    def run(out, overrides=None, **changes):
        arguments = {"data": corpus, "valid": valid, "tokenizer": tokenizer_folder, **changes}
        return robertax.pretrain("tiny", out=out, overrides=SMALL | (overrides or {}), **arguments)

    return run


@pytest.fixture(scope="session")
def finished_run(pretrain, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, pretrain(out)


@pytest.fixture(scope="session")
def stop_at():
    """Sends SIGTERM in the given step, counted from where `command` starts."""

    def stop(step, command):
        from robertax.training import loop

        with pytest.MonkeyPatch.context() as patch, pytest.raises(robertax.Interrupted, match="saved step"):
            terminate_on_call(patch, loop, "learning_rate", step)
            command()

    return stop


@pytest.fixture(scope="session")
def _stopped_run(pretrain, stop_at, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    stop_at(7, lambda: pretrain(out))
    return out


@pytest.fixture
def stopped_run(_stopped_run, tmp_path):
    """With checkpoints of steps 6 and 7."""
    return shutil.copytree(_stopped_run, tmp_path / "run")


@pytest.fixture(scope="session")
def domains(tmp_path_factory):
    """Three kinds of text, so unlike that learning one means forgetting another."""
    folder, rng = tmp_path_factory.mktemp("domains"), random.Random(0)
    texts = {
        "a": english()[:150],
        "b": [" ".join(f"{rng.randrange(100)}." for _ in range(40)) for _ in range(100)],
        "c": [text.upper() for text in english()[150:200]],
    }
    return {name: write_jsonl(folder / f"{name}.jsonl", some) for name, some in texts.items()}


@pytest.fixture(scope="session")
def lifelong(domains, tokenizer_folder):
    """A small lifelong run into `out`; keywords replace its arguments."""

    def run(out, names, overrides=None, **changes):
        arguments = {
            "domain": {name: domains[name] for name in names},
            "tokenizer": tokenizer_folder,
            **changes,
        }
        return robertax.lifelong("lifelong_tiny", out=out, overrides=GROWING | (overrides or {}), **arguments)

    return run
