# .venv runs the sources interpreted, for development. .venv-compiled holds a wheel built from them.
PYTHON ?= python3
# What .venv-compiled installs. The tests of an extra skip without it.
PACKAGES ?= .
DEV := .venv/bin
COMPILED := .venv-compiled/bin
SOURCES := $(shell find src/dryserve -name '*.py' -o -name '*.json' -o -name '*.html')

.PHONY: demo test lint test-interpreted test-compiled compiled engines clean

demo: compiled
	$(COMPILED)/dryserve run examples/chat.yaml

test: lint test-interpreted test-compiled

lint: .venv/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

# The real engines are slow, so tests/real runs in the compiled pass only. It skips what needs an absent engine.
test-interpreted: .venv/ready
	$(DEV)/pytest -q -n auto --ignore=tests/real

test-compiled: compiled
	$(COMPILED)/pip install -q pytest pytest-xdist hypothesis numpy scipy jsonschema ray playwright openai sglang-router
	$(COMPILED)/dryserve --version | grep compiled
	$(COMPILED)/pytest -q -n auto -rfEs

compiled: .venv-compiled/ready

engines: compiled
	$(COMPILED)/dryserve engines install vllm sglang

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(DEV)/pip install -q -e '.[dev]'
	touch $@

.venv-compiled/ready: pyproject.toml setup.py $(SOURCES)
	$(PYTHON) -m venv .venv-compiled
	rm -rf build
	$(COMPILED)/pip install -q $(PACKAGES)
	touch $@

clean:
	rm -rf .venv .venv-compiled build dist src/*.egg-info
