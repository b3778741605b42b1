# The first of these that is Python 3.11 or later, unless PYTHON is given.
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)

# Set for each command, since the make that macOS ships ignores an exported PATH.
RUN := PYTHONDONTWRITEBYTECODE= PATH="$(CURDIR)/.venv/bin:$$PATH:$(CURDIR)/.tools/bin:/usr/sbin"
# Without MAKEFLAGS, or the kernels' build would be held to this make's number of jobs.
INSTALL := MAKEFLAGS= .venv/bin/python -m pip install --quiet -c constraints.txt
# Prints some of pyproject.toml's requirements, one to a line.
LIST = .venv/bin/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; print(*$(1), sep="\n")' <pyproject.toml
# Python sources are used in place; a change to any of these needs a new install.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard common/engine/ops/csrc/*)

.PHONY: demo test test-slow test-other-arch test-deploy test-gpu check-gpu-kernels chaos bench bench-gpu
.PHONY: test-clients test-mixed test-mooncake fuzz lint stubs programs clean
# Targets compete for cores and ports, so only `test` runs some of its steps side by side.
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif

demo: .venv/installed
	@$(RUN) scripts/fetch-programs redis-server || echo "Going on without Redis."
	@$(RUN) python scripts/demo.py

# tests/scheduling.py has the groups and their order.
test:
	@$(MAKE) --no-print-directory --jobs 3 SIDE_BY_SIDE=1 lint .venv/compiled
	$(RUN) pytest -n 4 --dist loadgroup --no-loadscope-reorder

test-slow: .venv/installed-dev programs
	@$(RUN) scripts/fetch-programs valkey-server || true
	$(RUN) pytest -m slow

# Agent frameworks and sentence-transformers, on real models.
test-clients: .venv/installed-clients programs
	$(RUN) pytest tests/clients

# The last release's commit, and its command. Set RELEASED_KVRELAY to use an existing install.
RELEASE := 8a90ce4
RELEASED_KVRELAY ?= .releases/$(RELEASE)/.venv/bin/kvrelay

test-mixed: .venv/installed-dev programs $(RELEASED_KVRELAY)
	$(RUN) RELEASED_KVRELAY="$(abspath $(RELEASED_KVRELAY))" pytest tests/mixed

.releases/%/.venv/bin/kvrelay:
	mkdir -p .releases/$*
	git archive --output .releases/$*/source.tar $*
	tar -xf .releases/$*/source.tar -C .releases/$*
	$(MAKE) -C .releases/$* .venv/installed

fuzz: .venv/installed-dev programs
	$(RUN) pytest -n 2 --dist loadfile --hypothesis-profile fuzz \
		$$(grep -rl --include='test_*.py' '^from hypothesis' tests)

# All but the Dockerfile's install runs in a network namespace of its own, so this needs Linux.
test-deploy: .venv/installed-dev
	$(RUN) python -m pip install --quiet -c constraints.txt playwright
	$(RUN) scripts/fetch-programs redis-server helm etcd kube-apiserver prometheus chromium bwrap ip
	$(RUN) unshare --map-root-user --net sh -ec \
		'ip link set lo up; pytest tests/deploy --ignore tests/deploy/test_dockerfile.py'
	$(RUN) pytest tests/deploy/test_dockerfile.py

# Mooncake listens on every address, so this too has a network namespace. It needs libibverbs.
test-mooncake: .venv/installed-dev
	$(RUN) python -m pip install --quiet -c constraints.txt mooncake-transfer-engine-non-cuda
	$(RUN) scripts/fetch-programs redis-server ip
	$(RUN) TEST_TRANSPORTS=mooncake unshare --map-root-user --net sh -ec \
		'ip link set lo up; pytest tests/cluster/test_transports.py tests/chaos'

test-other-arch: .venv/installed-dev
	$(RUN) scripts/check-other-arch

# Whole models are slow in Triton's interpreter, so only three families stand for the rest.
GPU_KERNEL_TESTS = kernels products quantized sampling exact_ops compiling exact_compiling
check-gpu-kernels: .venv/installed-dev
	$(RUN) pytest -n 2 --dist worksteal -m '' $(GPU_KERNEL_TESTS:%=tests/gpu/test_%.py) \
		tests/gpu/test_adapters.py::test_terms_are_right_and_the_same_in_any_step \
		$(foreach family,llama gpt_oss lfm2, \
			'tests/gpu/test_same_bits.py::test_chunks_company_pages_and_graphs_change_no_bit[$(family)-False]')

# DEVICE=cpu runs the same kernels in Triton's interpreter, and the benchmark at a tiny size.
DEVICE ?= cuda

test-gpu: .venv/installed-dev
	$(RUN) TEST_DEVICE=$(DEVICE) pytest tests/gpu -m ''

bench-gpu: .venv/installed
	$(RUN) python -m benchmarks.gpu --device $(DEVICE)

# On a Llama, on a model with sliding windows, and on a recurrent one.
chaos: .venv/installed-dev programs
	$(RUN) python -m tests.chaos
	$(RUN) python -m tests.chaos --family gemma3_text
	$(RUN) python -m tests.chaos --family qwen3_5_text

bench: .venv/installed programs
	$(RUN) python -m benchmarks.kernels
	$(RUN) python -m benchmarks.transfer
	$(RUN) python -m benchmarks.router
	$(RUN) python -m benchmarks.scale
	$(RUN) python -m benchmarks.faults
	$(RUN) python -m benchmarks.large_requests
	$(RUN) python -m benchmarks.transformers_generate

lint: .venv/installed-dev programs
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) mypy scripts/*.py benchmarks examples
	$(RUN) lint-imports
	$(RUN) scripts/check-protos

stubs: .venv/installed-dev
	$(RUN) scripts/generate-stubs sdk

# Whatever needs a program that could not be had says so itself.
programs:
	@$(RUN) scripts/fetch-programs redis-server grpcurl buf helm || true

clean:
	rm -rf .venv .tools .releases build dist
	rm -rf .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -type d -prune -exec rm -rf {} +

.venv/bin/pip:
	@test -n "$(PYTHON)" || { echo "kvrelay needs Python 3.11 or later; install it, or set PYTHON"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | .venv/bin/pip
	@echo "Installing into .venv and compiling the kernels; the first time takes a few minutes."
	$(INSTALL) -e .
	@touch $@

# `pip install -e '.[dev]'` in two halves, so that `test` compiles kernels while pip fetches the rest.
.venv/installed-dev: .venv/dependencies .venv/built
	@touch $@ .venv/installed

.venv/dependencies: pyproject.toml constraints.txt | .venv/bin/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	@$(call LIST,project["dependencies"] + project["optional-dependencies"]["dev"]) >$@.txt
	$(INSTALL) --no-compile -r $@.txt
	@touch $@

.venv/installed-clients: .venv/installed-dev
	@$(call LIST,project["optional-dependencies"]["clients"]) >$@.txt
	$(INSTALL) -r $@.txt
	@touch $@

.venv/built: $(BUILD_INPUTS) | .venv/bin/pip
	$(INSTALL) --no-deps -e .
	@touch $@

# Compiles what the tests import, which each of pytest's workers would otherwise do for itself.
# Any error is left for the real run to report.
.venv/compiled: .venv/installed-dev
	@$(RUN) pytest --collect-only >/dev/null 2>&1 || true
	@touch $@
