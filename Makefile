# Every target sets up what it needs, in .venv. PYTHON=... uses an existing environment instead.
VENV_PYTHON := .venv/bin/python
PYTHON ?= $(VENV_PYTHON)
ENVIRONMENT := $(filter $(VENV_PYTHON),$(PYTHON))
# Runs a command with the environment's own tools, and this checkout importable.
RUN = PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH" \
      PYTHONPATH="$(CURDIR):$(CURDIR)/toplevel$${PYTHONPATH:+:$$PYTHONPATH}"
INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check

SOURCES := $(shell find csrc -type f)
TORCH_FREE_HOST_SOURCES := $(filter-out csrc/bindings/%,$(filter %.cpp,$(SOURCES)))

.PHONY: build demo test test-clients test-install bench lint format requirements lint-requirements

build: requirements
	$(RUN) $(PYTHON) setup.py --quiet build_ext --inplace

demo: build
	$(RUN) $(PYTHON) examples/train_gpt.py $(ARGS)

test: build
	$(RUN) $(PYTHON) -m pytest $(ARGS)

# Naming the installed torch makes pip choose the torchvision that fits it.
test-clients: build
	$(INSTALL) -r tests/clients/requirements.txt \
	    "torch==$$($(PYTHON) -c 'from importlib.metadata import version; print(version("torch"))')"
	$(INSTALL) -r tests/clients/requirements-transformers4.txt \
	    --no-deps --upgrade --target build/transformers4
	$(RUN) $(PYTHON) -m pytest tests/clients $(ARGS)
	PYTHONPATH="$(CURDIR)/build/transformers4"; \
	    $(RUN) $(PYTHON) -m pytest tests/clients/test_transformers_*.py $(ARGS)

test-install: requirements
	$(RUN) $(PYTHON) -m pytest tests/install $(ARGS)

bench: build
	$(RUN) $(PYTHON) -m benchmarks $(ARGS)

lint: lint-requirements
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	@$(RUN) clang-format --dry-run --Werror $(SOURCES)
	printf "%s\n" $(TORCH_FREE_HOST_SOURCES) | \
	    $(RUN) xargs -P 0 -I {} clang-tidy --quiet {} -- -std=c++20 -Icsrc -Wall -Wextra

format: lint-requirements
	$(RUN) ruff check --fix-only
	$(RUN) ruff format
	@$(RUN) clang-format -i $(SOURCES)

requirements: $(ENVIRONMENT)
	$(INSTALL) -r requirements-dev.txt

lint-requirements: requirements
	$(INSTALL) -r requirements-lint.txt

$(VENV_PYTHON):
	python3 -m venv .venv
