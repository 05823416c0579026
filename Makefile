# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/quickstart

.PHONY: quickstart test test-hosts test-peers test-examples lint

quickstart: .venv/.has-core
	$(BIN)/python examples/python_docs.py $(DEMO)
	$(BIN)/robertax tokenizer $(DEMO)/train.jsonl --kind byte-bpe --vocab-size 2048 --out $(DEMO)/tokenizer
	$(BIN)/robertax prepare $(DEMO)/train.jsonl --tokenizer $(DEMO)/tokenizer --out $(DEMO)/store
	$(BIN)/robertax pretrain tiny --data $(DEMO)/store --valid $(DEMO)/valid.jsonl --out $(DEMO)/run \
		data.length=32 train.batch_size=64 train.steps=1800 optimizer.learning_rate=3e-3 optimizer.clip_norm=1
	$(BIN)/robertax evaluate $(DEMO)/run --data $(DEMO)/valid.jsonl
	$(BIN)/robertax export $(DEMO)/run --out $(DEMO)/model
	$(BIN)/robertax predict $(DEMO)/model "If the key is not found, an exception is <mask>."

test: .venv/.has-test
	$(BIN)/pytest -q -n 2 --dist loadfile

test-hosts: .venv/.has-test
	$(BIN)/pytest -q -m hosts

test-peers: .venv/.has-test .venv/.has-peers
	$(BIN)/pytest -q -m peer

test-examples: .venv/.has-test .venv/.has-peers
	$(BIN)/pytest -q -m examples

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/shellcheck -x tpu_scripts/*.sh tpu_scripts/*.sbatch examples/*.sh

.venv/.has-core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.has-%: .venv/.has-core
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
