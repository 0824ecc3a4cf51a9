PYTHON ?= python3
BIN := .venv/bin
# pytest would recompile every package that offers it a plugin, in each process.
PYTEST := $(BIN)/pytest --disable-plugin-autoload -p xdist -p hypothesispytest --numprocesses 2

.PHONY: run test quick lint

run: .venv/installed
	$(BIN)/reach run

test: .venv/installed-dev
	$(PYTEST) --dist loadgroup -m "not cuda"
	$(PYTEST) --dist worksteal -m cuda

quick: .venv/installed-dev
	$(PYTEST) -m "not (slow or ray or cuda)"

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
