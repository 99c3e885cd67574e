PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.ready
PYTEST := $(BIN)/pytest --dist loadgroup
BUILDER := PYTHONPATH=packaging $(BIN)/python -m builder

.PHONY: demo test test-real lint parts bundle image dist bench lock lock-python

demo: $(VENV)
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh scripts/demo

# Needs no root, and installs nothing outside the checkout.
test: $(VENV)
	$(PYTEST) -n 2 --no-loadscope-reorder -m 'not slow'

# The real parts and the guests. If the machine goes down, test-real.log names the tests that ran.
# Many of them wait, so three keep two cores busy.
test-real: $(VENV)
	@echo "This is for a machine that can be thrown away. As root it installs QEMU and more," >&2
	@echo "which may upgrade systemd, and it boots guests on this machine's kernel." >&2
	@if [ -t 0 ] && [ -z "$$CI" ]; then printf 'Enter goes on, Ctrl-C stops. ' >&2; read -r _; fi
	@sh scripts/install-parts
	$(PYTEST) -n 3 -m slow --note-starts=test-real.log

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

parts:
	@sh scripts/install-parts

# For this processor, or for ARCHITECTURES=x86_64 or aarch64. Needs only make and Python.
bundle: $(VENV)
	@$(BUILDER) bundle dist $(ARCHITECTURES)

# The image and the chart. Needs no RPM or squashfs tools.
image: $(VENV)
	$(BUILDER) $(if $(IMAGE),--image '$(IMAGE)') image dist $(or $(ARCHITECTURES),x86_64 aarch64)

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
