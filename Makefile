# The pinned version where it is installed, since the `onnx` extra needs it.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED_PYTHON) -c pass 2>/dev/null && echo $(PINNED_PYTHON) || echo python3.15)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-slow lint check-python315

# Runs in a scratch project, so the checkout stays as it is.
demo: .venv/installed
	@project=$$(mktemp -d)/demo && fewshot init "$$project" --preset demo >/dev/null && cd "$$project" \
	&& dvc repro \
	&& printf '%s\n' "" "Those characters are generated, so this is no benchmark. Next:" \
		"  . \"$(BIN)/activate\" && cd $$project" \
		"  dvc exp run -S model.distance=cosine   # try a change" \
		"  fewshot ui                             # compare the runs in MLflow" \
		"For real Omniglot, run 'dvc repro evaluate' in $(CURDIR)."

test: .venv/installed
	"$(BIN)/pytest" -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed
	"$(BIN)/pip" install --quiet -c requirements.lock -e ".[slow]"
	"$(BIN)/pytest" -n 2 --dist loadfile -m slow

lint: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-logo

# Every locked dependency must have a 3.15 wheel, except one of DVC's that is pure Python and has only an sdist.
check-python315:
	@venv=$$(mktemp -d) && trap 'rm -rf "$$venv"' EXIT && python3.15 -m venv "$$venv" \
	&& "$$venv/bin/python" -W error -X pycache_prefix="$$venv" -m compileall -q pipeline stages \
	&& "$$venv/bin/pip" install --quiet --dry-run -c requirements.lock \
		--only-binary :all: --no-binary antlr4-python3-runtime ".[cluster,dev]"

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet -c requirements.lock -e ".[dev]"
	touch $@
