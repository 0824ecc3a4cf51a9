PYTHON ?= python3
BIN := .venv/bin
# pytest would recompile every package that offers it a plugin, in each process.
PYTEST := $(BIN)/pytest --disable-plugin-autoload -p xdist -p hypothesispytest --numprocesses 2

.PHONY: run test test-slow test-all test-oldest lint

run: .venv/installed
	$(BIN)/reach run

test: .venv/installed-dev
	$(PYTEST) --dist worksteal -m "not (slow or ray or cuda)"

test-slow: .venv/installed-dev
	$(PYTEST) --dist loadgroup -m "(slow or ray) and not cuda"
	$(PYTEST) --dist worksteal -m cuda

test-all: test test-slow

# The floors of pyproject.toml, in an environment of their own.
test-oldest: .venv-oldest/installed
	$(MAKE) test-all BIN=.venv-oldest/bin --assume-old .venv/installed-dev

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed

# pip cannot ask for the lowest versions. The test tools then come at whichever fit those.
.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --editable '.[lora]'
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --editable '.[dev]'
	@touch $@
