PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A Jetson's CUDA torch is installed system-wide, so the environment must see system packages there.
VENV_FLAGS := $(if $(shell uname -r | grep -E 'tegra|l4t'),--system-site-packages)

# All that the core tests need beside the package. The extra `test` is too much for a board.
PYTEST := hypothesis pytest pytest-timeout pytest-xdist pyyaml
find_python = $(firstword $(wildcard $(HOME)/.pyenv/versions/$(1).*/bin/python) python$(1))
PYTHON38 ?= $(call find_python,3.8)

.PHONY: demo test test-long test-gpu test-arm test-floors test-yolo test-wheels mixed-fleet fault-schedules lint

demo: $(VENV)/.run
	$(BIN)/gossipfl demo

test: $(VENV)/.test
	$(BIN)/pytest -n 3 --dist worksteal -m 'not long' $(TESTS)

test-long: $(VENV)/.test
	$(BIN)/pytest -n 2 -m long

# The CUDA tests and a short benchmark. It writes runs/gpu-report.json.
test-gpu: $(VENV)/.pytest
	$(BIN)/python -m benchmarks.gpu

# Under emulation, so only the core tests whose outcome may depend on the processor or on a wheel.
ARM_TESTS ?= tests/weights tests/store tests/learning tests/protocol/test_wire_format.py \
	tests/protocol/test_messages.py tests/adapters/test_arrays.py tests/adapters/test_torch_module.py \
	tests/net/test_channels.py tests/tasks/test_images.py
test-arm: $(VENV)/.pytest .venv-arm/.done
	.venv-arm/bin/python -m pytest -q --timeout 1200 -m 'not slow and not cuda' $(ARM_TESTS)
	PYTHON_ARM=$(CURDIR)/.venv-arm/bin/python $(BIN)/pytest -q -s --timeout 1200 tests/arm/emulated_fleet.py

.venv-arm/.done: pyproject.toml tests/arm/install.sh | $(VENV)/.run
	rm -rf $(@D)
	tests/arm/install.sh $(@D) $(BIN)/python $(PYTEST)
	touch $@

# Python 3.8, torch 1.11 and every dependency at its lower bound. onnxruntime needs a later NumPy than this.
test-floors: .venv-floors/.done
	.venv-floors/bin/pytest -n 3 --dist worksteal -m 'not slow and not long and not yolo' --ignore tests/tasks/test_export.py

.venv-floors/.done: pyproject.toml .ci/floors.py
	$(PYTHON38) -m venv $(@D)
	$(@D)/bin/python .ci/floors.py >$(@D)/floors.txt
	$(@D)/bin/python -m pip install --quiet --upgrade pip
	$(@D)/bin/python -m pip install --quiet --no-compile -c $(@D)/floors.txt torch==1.11.0 $(PYTEST) -e .
	touch $@

# In an environment of its own, as torchvision must match torch. ULTRALYTICS=ultralytics==8.3.40 tries that release.
test-yolo:
	test -d .venv-yolo || $(PYTHON) -m venv $(VENV_FLAGS) .venv-yolo
	.venv-yolo/bin/python -m pip install --quiet --upgrade pip
	.venv-yolo/bin/python -m pip install --quiet $(ULTRALYTICS) -e '.[test,yolo]'
	.venv-yolo/bin/pytest -n 2 -m yolo

# Builds the offline folders from the package index. PYTHON38=... names a Python 3.8 that is not on the PATH.
test-wheels: $(VENV)/.test
	$(BIN)/pytest tests/deploy/online_wheels.py

# Python 3.6 with torch 1.10 through a sidecar, 3.8 with torch 1.11, and this Python, as one fleet. Needs root.
mixed-fleet: $(VENV)/.run
	test -d .venv-36 || $(call find_python,3.6) -m venv .venv-36
	.venv-36/bin/python -m pip install --quiet pip==21.3.1
	.venv-36/bin/python -m pip install --quiet numpy==1.19.5 torch==1.10.0
	test -d .venv-38 || $(PYTHON38) -m venv .venv-38
	.venv-38/bin/python -m pip install --quiet --upgrade pip
	.venv-38/bin/python -m pip install --quiet torch==1.11.0 -e .
	$(BIN)/python -m tests.sidecar.mixed_fleet .venv-36/bin/python .venv-38/bin/python

# KIND=round or KIND=months plays only that kind. SEED=123 replays that one schedule, with the nodes' logs.
fault-schedules: $(VENV)/.run
	for kind in $(or $(KIND),round months); do \
		$(BIN)/python -m testbed.simulator $$kind $(if $(SEED),--seed $(SEED),--schedules 10000) || exit; done

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.run: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.pytest: $(VENV)/.run
	$(BIN)/python -m pip install --quiet $(PYTEST)
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.run
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
