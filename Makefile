# `make run` and `make test` each do all the set-up they need, in .venv.
PYTHON ?= $(firstword $(foreach name,python3.13 python3.12 python3.11 python3.14,$(shell $(name) -V >/dev/null 2>&1 && echo $(name))) python3)
# A Mac needs no PyTorch, and an NVIDIA machine no MLX. `make run ENGINE=mlx` chooses otherwise.
ENGINE ?= $(if $(filter Darwin-arm64,$(shell uname -s)-$(shell uname -m)),mlx,$(if $(shell nvidia-smi -L 2>/dev/null),cuda,torch))
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

# The tests start hundreds of processes, which must not each compile the libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test benchmark

run: .venv/.installed-$(ENGINE)
	$(BIN)/python app.py $(ARGS)

test: .venv/.installed-all .venv/node_modules/axe-core
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

benchmark: .venv/.installed-all
	$(BIN)/python -m benchmarks.speed $(ARGS)

# Without npm, the accessibility test is skipped.
.venv/node_modules/axe-core: | $(BIN)/pip
	-npm install --silent --prefix .venv --no-save --ignore-scripts axe-core@4.14.1

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: install it, or give PYTHON=its-path.")'
	@if [ "$$(uname -s)" = Darwin ]; then \
	  if [ "$$(sw_vers -productVersion | cut -d. -f1)" -lt 14 ]; then \
	    echo "macOS 14 or newer is needed, and this is $$(sw_vers -productVersion). Update it in System Settings." >&2; exit 1; \
	  elif [ "$$($(PYTHON) -c 'import platform; print(platform.machine())')" != arm64 ]; then \
	    echo "Apple silicon and an arm64 Python are needed, and $(PYTHON) runs as an Intel program. Install Python from" \
	      "python.org, use a terminal that is not under Rosetta, and give PYTHON=its-path." >&2; exit 1; \
	  fi; \
	fi
	$(PYTHON) -m venv .venv

.venv/.installed-all: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[mlx,torch,test,$(ENGINE)]' --no-compile
	touch $@

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@
