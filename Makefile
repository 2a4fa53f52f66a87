PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/demo.installed
	$(BIN)/fusedindex demo

# The tests start many processes, which need bytecode, and share the cores, which spinning wastes.
test: .venv/test.installed
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/test.installed .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
