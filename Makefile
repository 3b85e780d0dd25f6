PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check
export OMP_NUM_THREADS ?= 1

.PHONY: demo lab test test-gpu benchmarks reported-versions

demo: $(VENV)/installed
	$(BIN)/ranktrace demo --out reports

lab: $(VENV)/installed
	$(BIN)/ranktrace lab

# Most of a test's time is one process importing torch, so two workers fill two cores. A file's tests share fixtures.
test: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# For a GPU machine's own environment: it needs only torch, Lightning and pytest.
test-gpu:
	$(PYTHON) -m pytest tests/gpu

benchmarks: $(VENV)/installed
	status=0; for name in tracing_overhead verdict_latency scale logging_cost timeline; do \
		$(BIN)/python -m tests.benchmarks.$$name || status=1; done; exit $$status

# torch goes in first, pinned: left to an open range, pip fetches the newest, which is gigabytes.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch, Lightning and Jupyter into $(VENV). This takes a few minutes, once."
	$(BIN)/python $(PIP) $(TORCH)
	$(BIN)/python $(PIP) $(TORCH) --editable ".[notebooks,test]"
	touch $@

# The stacks of the two bug reports. torch 1.12 has no build for a Python later than 3.10.
PYTHON310 ?= python3.10
STACKS ?= .venv-reported
STACK_19604 := torch==2.2.1 lightning==2.2.1 pytorch-lightning==2.2.1 torchmetrics==1.3.1
STACK_15395 := torch==1.12.1 pytorch-lightning==1.7.0 torchmetrics==0.9.3 six

reported-versions: $(VENV)/installed $(STACKS)/19604/installed $(STACKS)/15395/installed
	$(BIN)/ranktrace demo 01 --out reports/lightning-2.2.1 -p python $(abspath $(STACKS))/19604/bin/python
	$(BIN)/ranktrace demo 02 --out reports/lightning-1.7.0 -p python $(abspath $(STACKS))/15395/bin/python

$(STACKS)/%/installed:
	$(PYTHON310) -m venv $(@D)
	$(@D)/bin/python $(PIP) $(STACK_$*) "numpy<2" "setuptools<70"
	touch $@
