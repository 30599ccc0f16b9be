# Every target sets up what it needs, in .venv. PYTHON=... uses an existing environment instead.
VENV_PYTHON := .venv/bin/python
PYTHON ?= $(VENV_PYTHON)
ENVIRONMENT := $(filter $(VENV_PYTHON),$(PYTHON))
# Runs a command with the environment's own tools, and this checkout importable.
RUN = PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH" \
      PYTHONPATH="$(CURDIR):$(CURDIR)/toplevel$${PYTHONPATH:+:$$PYTHONPATH}"
INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check

SOURCES := $(shell find csrc -type f) $(wildcard tests/*.cpp tests/*.cu)
KERNEL_TESTS := tests/test_drawn_*.py tests/test_argmax.py::test_neighbouring_memory_is_not_read \
    tests/test_argmax.py::test_many_small_matrices \
    tests/test_argmax.py::test_tall_matrices_whose_rows_start_anywhere_in_a_pack \
    tests/test_cross_entropy.py::test_every_number_of_few_classes \
    tests/test_dot_and_smooth_l1.py::test_smooth_l1_on_views \
    tests/test_compact_state.py::test_groups_of_each_format_step_as_they_would_alone \
    tests/test_compact_state.py::test_a_checkpoint_loads_into_any_format
WALK_TESTS := tests/test_optimizer_*.py tests/test_lists.py tests/test_foreach.py
TORCH_FREE_HOST_SOURCES := $(filter-out csrc/bindings/% tests/%,$(filter %.cpp,$(SOURCES)))

.PHONY: build demo test test-clients test-install sanitize sanitize-cpu sanitize-cuda bench
.PHONY: lint format requirements lint-requirements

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

sanitize: sanitize-cpu sanitize-cuda

# A build of its own, in which any finding stops the run. Python itself is not free of leaks.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize-cpu: requirements
	APEX_CPU_ONLY=1 CFLAGS="$(SANITIZERS)" CXXFLAGS="$(SANITIZERS)" \
	    $(RUN) $(PYTHON) setup.py --quiet build --build-base build/sanitize --build-lib build/sanitize/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 $(RUN) $(PYTHON) -m pytest --capture=sys \
	    -o pythonpath="build/sanitize/lib ." -k "not cuda" $(KERNEL_TESTS) $(WALK_TESTS) $(ARGS)

# initcheck has to watch torch's kernels too, or it would not see what they write.
CUDA_TOOLS := memcheck racecheck initcheck
sanitize-cuda: build
	nvcc -shared -Xcompiler=-fPIC tests/padded_allocator.cu -o build/padded_allocator.so
	for tool in $(CUDA_TOOLS); do \
	    CUDA_ALLOCATOR=build/padded_allocator.so DRAWS=$${DRAWS:-0.1} $(RUN) compute-sanitizer \
	    --error-exitcode 1 --tool $$tool $$([ $$tool = initcheck ] || echo --kernel-name kns=apex) \
	    $(PYTHON) -m pytest -k cuda $(KERNEL_TESTS) $(ARGS) || exit; \
	done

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
