PYTHON ?= python3
export PYTHON
BIN := .venv/bin
FORGE := cd contracts && node_modules/.bin/forge
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock

.PHONY: setup demo test test-whole test-parts test-fast test-portable lint
.PHONY: test-contracts test-contracts-deep contracts soak bench lock

setup: .venv/.installed

demo: setup
	@$(BIN)/tensorbid demo

# Two lanes, since the end-to-end tests spend much of their time waiting.
test:
	@scripts/require.sh python3-venv python3-dev gcc libgmp-dev npm
	@scripts/require.sh dataset-fashion-mnist postgresql qemu-user
	@$(MAKE) --jobs=2 --output-sync --no-print-directory .venv/.dev test-contracts
	@$(MAKE) --jobs=2 --output-sync --no-print-directory test-whole test-parts

test-whole: .venv/.dev
	$(BIN)/pytest -q --durations=5 tests/end_to_end

test-parts: lint
	nice $(BIN)/pytest -q --durations=5 --ignore=tests/end_to_end

test-fast: .venv/.dev
	$(BIN)/pytest -q -m "not slow"

test-portable: .venv/.dev
	@scripts/require.sh qemu-user
	PORTABLE=all $(BIN)/pytest -q tests/worker/test_portable.py tests/work/test_transformers.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The linter leaves artifacts without bytecode, whose suites forge would skip. So it has its own.
test-contracts: contracts/node_modules/.installed
	$(FORGE) fmt --check
	$(FORGE) test
	$(FORGE) lint --deny notes --out cache/lint --cache-path cache/lint-cache
	$(PYTHON) scripts/artifacts.py --check

test-contracts-deep: contracts/node_modules/.installed
	cd contracts && FOUNDRY_PROFILE=deep node_modules/.bin/forge test

# Refreshes the ABI and bytecode that the package ships.
contracts: contracts/node_modules/.installed
	$(FORGE) build
	$(PYTHON) scripts/artifacts.py

soak: .venv/.dev
	$(BIN)/python -m tests.soak

bench: setup
	@scripts/require.sh dataset-fashion-mnist
	$(BIN)/python benchmarks/end_to_end.py
	$(BIN)/python benchmarks/preparation.py

lock: .venv/.dev
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

# libp2p's fastecdsa has no wheel for Linux, so it is compiled against GMP.
.venv/.installed: pyproject.toml requirements.lock
	@scripts/require.sh python3-venv python3-dev gcc libgmp-dev $$(command -v anvil >/dev/null || echo npm)
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q cli ledger market node tensorbid
	$(BIN)/python -m node.testnet.anvil $(BIN)/anvil
	@touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	@touch $@

contracts/node_modules/.installed: contracts/package-lock.json
	@scripts/require.sh npm
	cd contracts && npm ci --ignore-scripts --no-audit --no-fund
	@touch $@
