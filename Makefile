PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.ready
BUILDER := PYTHONPATH=packaging $(BIN)/python -m builder

.PHONY: demo test quick lint parts bundle dist bench lock lock-python

demo: $(VENV)
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh scripts/demo

test: $(VENV) parts
	$(BIN)/pytest -n 2 --dist loadgroup

quick: $(VENV)
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not slow'

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

parts:
	@sh scripts/install-parts

# For this processor, or for ARCHITECTURES=x86_64 or aarch64. Needs only make and Python.
bundle: $(VENV)
	@$(BUILDER) bundle dist $(ARCHITECTURES)

# IMAGE=HOST/PATH names the repository that the chart pulls the image from.
dist: $(VENV)
	$(BUILDER) $(if $(IMAGE),--image '$(IMAGE)') dist dist $(or $(ARCHITECTURES),x86_64 aarch64)

bench: $(VENV) parts
	unshare --mount $(BIN)/python -m bench

# Needs uv. The lock files name no registry: mirrors come from the machine's settings.
lock:
	uv pip compile -q --universal --generate-hashes --no-header --python-version 3.10 \
		pyproject.toml -c requirements/constraints.txt -o requirements/runtime.lock
	uv pip compile -q --universal --generate-hashes --no-header --python-version 3.10 \
		pyproject.toml --group dev -c requirements/runtime.lock -o requirements/dev.lock

# Pins the newest CPython and OpenSSL for the bundle, and the image's glibc.
lock-python: $(VENV)
	$(BUILDER) lock

$(VENV): pyproject.toml requirements/dev.lock
	@PYTHON="$(PYTHON)" sh scripts/make-venv
	@touch $@
