PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# With this set, Python compiles the package in every process that a test or benchmark starts.
unexport PYTHONDONTWRITEBYTECODE
PACKAGING := pyproject.toml setup.py constraints.txt

# The runner tests have their own environment, since the gcp extra doubles Beam's import time.
RUNNERS_VENV := $(VENV)-runners
TOOLS ?= .cache/tools
BEAM_VERSION := $(shell sed -n 's/^apache-beam==//p' constraints.txt)
FLINK_VERSION := 2.2
FLINK_LIBRARIES := apache-flink-libraries==2.2.1
JOB_SERVER := beam-runners-flink-$(FLINK_VERSION)-job-server
JOB_SERVER_JAR := $(TOOLS)/$(JOB_SERVER)-$(BEAM_VERSION).jar

# PyTorch comes from conda-forge, whose build for the CPU is a tenth the size of pip's.
TORCH := .cache/torch
TORCH_PACKAGES := pytorch-cpu=2.13
TORCHDATA := torchdata==0.11.0

.PHONY: demo docs test test-slow test-torch test-runners set-up-other-tests flink lint format bench constraints

demo: $(VENV)/.base  ## Run every job on small made-up inputs.
	$(BIN)/recordmill demo

test: $(VENV)/.dev  ## Run the quick tests.
	$(BIN)/pytest -n auto --dist worksteal -m "not slow"

test-slow: $(VENV)/.dev  ## Run the others: kills, installs, long histories and the manual's examples.
	$(BIN)/pytest -n auto --dist worksteal -m slow

RUNNER_TOOLS := $(RUNNERS_VENV)/.ready $(TOOLS)/prism $(TOOLS)/fake-gcs-server flink
set-up-other-tests: $(RUNNER_TOOLS) $(TORCH)/.ready

test-runners: $(RUNNER_TOOLS)  ## Needs root, SLURM, Go, Java and Maven.
	RECORDMILL_TOOLS=$(abspath $(TOOLS)) $(RUNNERS_VENV)/bin/pytest -n 2 --dist loadgroup tests/runners

test-torch: $(TORCH)/.ready  ## Needs micromamba.
	$(TORCH)/bin/python -m pytest -n 2 tests/pytorch

lint: $(VENV)/.dev  ## Check style, types and the direction of imports.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p recordmill
	$(BIN)/lint-imports

docs: $(VENV)/.dev  ## Build the manual into build/site.
	$(BIN)/mkdocs build --strict

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

bench: $(VENV)/.dev $(TORCH)/.ready  ## Reproduce docs/benchmarks.md. Run nothing else meanwhile.
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.build
	$(BIN)/python -m benchmarks.rows
	$(BIN)/python -m benchmarks.coordinates
	$(BIN)/python -m benchmarks.partitions
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.load
	$(TORCH)/bin/python -m benchmarks.pytorch
	$(BIN)/python -m benchmarks.repack
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.pairs
	$(BIN)/python -m benchmarks.objects
	$(BIN)/python -m benchmarks.patches
	$(BIN)/python -m benchmarks.scans
	$(BIN)/python -m benchmarks.proteins
	$(BIN)/python -m benchmarks.pyramids
	$(BIN)/python -m benchmarks.slides
	$(BIN)/python -m benchmarks.cohort
	$(BIN)/python -m benchmarks.updates
	$(BIN)/python -m benchmarks.small_files
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.cluster

# TensorFlow's wheels ask for another h5py from Python 3.14 on, and uv reads only one of them.
H5PY_PINS := "h5py==3.14.0 ; python_version < '3.14'" "h5py==3.15.1 ; python_version >= '3.14'"
constraints: $(BIN)/python  ## Pin any dependency that constraints.txt lacks.
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras \
		--no-header --no-annotate --no-emit-package h5py --output-file constraints.txt pyproject.toml
	printf '%s\n' $(H5PY_PINS) >> constraints.txt

# Some Maven mirrors lack the job server. The Flink tests then skip, and say so.
flink: $(RUNNERS_VENV)/.ready
	test -f $(JOB_SERVER_JAR) || mvn --batch-mode --quiet dependency:copy -DoutputDirectory=$(TOOLS) \
		-Dartifact=org.apache.beam:$(JOB_SERVER):$(BEAM_VERSION) > $(RUNNERS_VENV)/maven.log 2>&1 \
		|| echo "WARNING: no $(JOB_SERVER) jar, so FLINK IS NOT TESTED. See $(RUNNERS_VENV)/maven.log."
	test ! -f $(JOB_SERVER_JAR) || test -d $(TOOLS)/flink \
		|| $(RUNNERS_VENV)/bin/pip install --quiet --target $(TOOLS)/flink $(FLINK_LIBRARIES)

$(TOOLS)/prism:
	GOBIN=$(abspath $(TOOLS)) go install github.com/apache/beam/sdks/v2/go/cmd/prism@v$(BEAM_VERSION)

$(TOOLS)/fake-gcs-server:
	GOBIN=$(abspath $(TOOLS)) go install github.com/fsouza/fake-gcs-server@v1.56.1

$(RUNNERS_VENV)/.ready: $(PACKAGING)
	$(PYTHON) -m venv $(RUNNERS_VENV)
	$(RUNNERS_VENV)/bin/$(INSTALL) -e ".[runner-tests]"
	touch $@

# It takes all else from the tests' own environment.
$(TORCH)/.ready: | $(VENV)/.dev
	micromamba create --quiet --yes --prefix $(abspath $(TORCH)) --channel conda-forge pip \
		$(TORCH_PACKAGES) python=$$($(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")')
	$(TORCH)/bin/python -m pip install --quiet --no-deps $(TORCHDATA)
	echo "import site; site.addsitedir('$$(echo $(abspath $(VENV))/lib/python*/site-packages)')" \
		> $$($(TORCH)/bin/python -c 'import site; print(site.getsitepackages()[0])')/recordmill-tests.pth
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(PACKAGING) | $(BIN)/python
	$(BIN)/$(INSTALL) -e ".[arrays,proteins,slides]"
	touch $@

$(VENV)/.dev: $(PACKAGING) | $(BIN)/python
	$(BIN)/$(INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.base
