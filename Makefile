# Every target sets up .venv first. PYTHON=/path/to/python3.12 chooses the interpreter.
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SEED ?= 0
ATTENTION ?= mla
CANDIDATES = $(or $(PYTHON),python3.12 python3 python \
	$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12*/bin/python \
	$(HOME)/.local/share/uv/python/cpython-3.12*/bin/python3))

.PHONY: demo test test-slow matrix table lint ci

demo: $(READY)
	$(BIN)/python examples/demo/prepare.py runs/demo --seed $(SEED) --attention $(ATTENTION)
	$(BIN)/mcore-trainer train examples/demo/config.yaml \
		data.seed=$(SEED) actor_rollout_ref.rollout.seed=$(SEED)

test: $(READY)
	$(BIN)/pytest
	$(BIN)/pytest tests/under_verl

test-slow: $(READY)
	$(BIN)/pytest -m slow

matrix: $(READY)
	$(BIN)/python ci/matrix.py $(VERSIONS)

table: $(READY)
	$(BIN)/python ci/table.py

# Every test of `test` and `matrix`, each once.
ci: lint
	$(BIN)/python ci/matrix.py --ci

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@for python in $(CANDIDATES); do \
		if "$$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; then \
			echo "Making $(VENV) with $$python"; exec "$$python" -m venv $(VENV); \
		fi; \
	done; \
	echo "Python 3.12 was not found. Install it (pyenv install 3.12, uv python install 3.12," >&2; \
	echo "or apt install python3.12-venv), or pass PYTHON=/path/to/python3.12." >&2; \
	exit 1

# The tests need only some of verl's dependencies, and its pins would move transformers.
$(READY): pyproject.toml constraints.txt ci/verl.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[trainer,dev]'
	$(BIN)/pip install --quiet --no-deps --requirement ci/verl.txt
	touch $@
