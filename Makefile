PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
SOURCES := pyproject.toml constraints.txt setup.py $(wildcard csrc/*)

.PHONY: train test test-vllm lint bench

train: .venv/.installed
	$(BIN)/python -m ngu.train $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 -m "not vllm" $(ARGS)

test-vllm: .venv/.installed-dev .venv-vllm/.installed
	$(BIN)/pytest -q -m vllm $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-dev
	$(BIN)/pytest -q bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(SOURCES) | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.installed-dev: $(SOURCES) | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ .venv/.installed

.venv-vllm/.installed: tests/workers/cpu_plugin/install pyproject.toml
	python$(shell cat .python-version) -m venv .venv-vllm
	$< .venv-vllm
	touch $@
