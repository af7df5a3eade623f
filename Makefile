PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
EXTRAS := serve,sklearn,river,onnx,cloud,delta
RIVALS := 0.1.0 0.2.0

.PHONY: demo test test-all test-lowest lint docs bench evidence setup lock

demo: .venv/.base  ## Replay a real model's log, and write build/report.html
	@sh examples/demo.sh $(BIN)/driftcal

test: setup lint  ## Lint, types, and the tests to run before a commit
	$(BIN)/pytest -q -n auto -m "not system and not slow"

test-all: .venv/.test-all  ## The slow tests, and those that need other programs
	$(BIN)/pytest -q -n auto -m "slow and not system"
	$(BIN)/pytest -q -m system

test-lowest:  ## The tests marked quick, on the lowest declared version of everything
	PYTHON=$(PYTHON) .ci/lowest

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.docs  ## Build the manual as a site, in build/site
	$(BIN)/python -m mkdocs build --strict

bench: .venv/.bench  ## Speed and memory against their targets; ONLY="auto live" picks some
	$(BIN)/python -m benchmarks $(ONLY)

evidence: .venv/.mcgrad .venv/.decisions  ## The quality studies; LOGS=FOLDER adds your own logs
	$(BIN)/python -m benchmarks.evidence $(if $(LOGS),--logs "$(LOGS)")

setup: .venv/.test

lock:  ## Pin everything afresh; needs uv
	uv pip compile --quiet pyproject.toml --all-extras --group test-all --group bench --group docs \
		--universal --python-version 3.11 --no-header --no-annotate --output-file requirements.lock

.venv/.base: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "driftcal needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) pip
	$(INSTALL) --editable .
	@touch $@

# streamcal asks for Python 3.12 but runs on 3.11. Two releases cannot share site-packages.
.venv/.test: .venv/.base
	$(INSTALL) --editable ".[$(EXTRAS)]" --group test
	for version in $(RIVALS); do \
		$(INSTALL) --no-deps --ignore-requires-python --upgrade \
			--target .venv/rivals/streamcal-$$version streamcal==$$version || exit; \
	done
	@touch $@

.venv/.test-all .venv/.bench: .venv/.%: .venv/.test
	$(INSTALL) --editable ".[spark]" --group $*
	@touch $@

.venv/.docs: .venv/.test
	$(INSTALL) --group docs
	@touch $@

# MCGrad declares PyTorch and Ax, gigabytes that the class we compare never imports.
.venv/.mcgrad: .venv/.bench
	$(INSTALL) --no-deps --upgrade --target .venv/rivals/mcgrad-0.1.5 mcgrad==0.1.5 psutil
	@touch $@

# NannyML holds back libraries that we use, so these two have an environment of their own.
.venv/.decisions: .venv/.base benchmarks/evidence/rivals.txt
	$(PYTHON) -m venv --clear .venv/rivals/decisions
	.venv/rivals/decisions/bin/python -m pip install --quiet --requirement benchmarks/evidence/rivals.txt
	@touch $@
