PYTHON ?= python3
VENV ?= .venv
# The oldest supported releases of the dependencies live here.
OLDEST ?= .venv-oldest
# One run of pip for all of them saves over a minute.
DEVELOPMENT := $(VENV)/.has-examples,ray,test,lint
PYTEST := $(VENV)/bin/python -m pytest
# The tests spend much of their time waiting, so the whole suite runs two at a time.
IN_PARALLEL := --numprocesses 2 --dist worksteal
PROTO := $(wildcard proto/coordsvc_proto/*.proto)
# Many container images set it, and each of the tests' many processes would then compile our source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo set-up test test-all test-gpu bench lint format proto check-proto test-oldest test-install clean

demo: $(VENV)/.has-demo
	$(VENV)/bin/coordsvc demo

test: $(DEVELOPMENT)
	$(PYTEST) -m "not slow" $(or $(ARGS),$(IN_PARALLEL))

test-all: $(DEVELOPMENT) $(VENV)/.has-gpt2,recommender,s3,torchft
	$(PYTEST) $(or $(ARGS),$(IN_PARALLEL))
ifndef ARGS
	$(MAKE) test-oldest ARGS='-m "not jax" tests/integration/processes/test_cli.py'
	$(MAKE) test-install ARGS=--demo
endif

# Install JAX's plugin for your accelerator into $(VENV) first.
test-gpu: $(DEVELOPMENT)
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) --accelerator $(ARGS) tests/accelerator \
		$(patsubst %,tests/integration/training/test_%.py,sums copying steps) \
		tests/integration/training/checkpoints/test_saving.py tests/integration/training/diloco/test_rule.py

# About an hour. Try ARGS=--quick, or ARGS=--help.
bench: $(VENV)/.has-bench
	@$(VENV)/bin/python -m benchmarks $(ARGS)

set-up: $(DEVELOPMENT)

lint: $(DEVELOPMENT)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

format: $(DEVELOPMENT)
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .

# Code from a newer grpcio-tools refuses to import on older protobuf runtimes.
proto: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto $(PROTO)

check-proto: $(OLDEST)/.ready
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && \
	$(OLDEST)/bin/python -m grpc_tools.protoc -Iproto --python_out="$$fresh" --pyi_out="$$fresh" $(PROTO) && \
	for file in $$(ls "$$fresh/coordsvc_proto"); do \
		cmp "$$fresh/coordsvc_proto/$$file" "proto/coordsvc_proto/$$file" || \
		{ echo "$$file is out of date; run make proto"; exit 1; }; \
	done

# The oldest Orbax leaves its event loops open, and warns of every restore that has no target.
ON_OLDEST_JAX := test_leaves.py test_jax_settings.py test_digests.py \
	checkpoints/test_places.py::test_a_url_works \
	checkpoints/test_format.py::test_a_checkpoint_of_format_1_opens \
	checkpoints/test_managers.py::test_a_manager_restores_an_export_with_or_without_a_target \
	checkpoints/test_managers.py::test_the_initial_state_comes_back_exactly

# Only what depends on their release, and of the faults at every point of the loop, one point.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest tests/unit tests/scenarios -m "not jax and not slow" \
		-k "not victim or (arrives_at and end_loop)" \
		$(patsubst %,tests/integration/processes/test_%.py,client faults protocol worker_process) \
		tests/integration/stores/test_failover.py::test_pause_the_leader tests/integration/access/test_tls.py $(ARGS)
	$(OLDEST)/bin/python -m pytest -m "not slow" -W ignore::ResourceWarning -W 'ignore:Sharding info' \
		$(addprefix tests/integration/training/,$(ON_OLDEST_JAX))

test-install:
	PYTHON=$(PYTHON) .ci/check-install $(ARGS)

clean:
	rm -rf $(VENV) $(OLDEST) .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

define create-venv
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "coordsvc needs Python 3.11 or newer; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(1)
endef

# A stamp, and not the interpreter: venv can fail halfway, as it does on Debian without python3-venv.
$(VENV)/.created:
	$(call create-venv,$(VENV))
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/.created
	@echo "Installing coordsvc[$*] into $(VENV)"
	@$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	@touch $@

$(OLDEST)/.ready: pyproject.toml .ci/oldest.txt
	$(call create-venv,$(OLDEST))
	$(OLDEST)/bin/python -m pip install --quiet --requirement .ci/oldest.txt --editable ".[test]"
	@touch $@

.NOTPARALLEL:
