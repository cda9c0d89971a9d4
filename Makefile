# Needs only Python and make. uv goes into .uv/, and installs the interpreter that .python-version names.
PYTHON ?= python3
UV := .uv/bin/uv
BIN := .venv/bin

.PHONY: train test lint format docs pins benchmarks cuda

train: .venv/.product
	$(BIN)/dueling-per train $(ARGS)

test: .venv/.development
	$(BIN)/pytest -n 2 --dist worksteal -rs $(ARGS)

lint: .venv/.development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python docs/generate_api.py --check

format: .venv/.development
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: .venv/.development
	$(BIN)/python docs/generate_api.py

# The peers get separate environments: some require older libraries, and one replaces vizdoom.
benchmarks: $(UV)
	$(UV) venv --allow-existing .venv-peers
	$(UV) pip install --python .venv-peers --compile-bytecode --editable ".[atari,box2d,zoo]" --group peers
	$(UV) venv --allow-existing .venv-turbo
	$(UV) pip install --python .venv-turbo env-vizdoom-turbo
	.venv-peers/bin/python -m benchmarks $(ARGS)

# Everything that needs a GPU.
cuda: .venv/.development
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -rs tests/algorithm/test_cuda.py
	$(MAKE) benchmarks ARGS="cuda --fresh"

pins: $(UV)
	$(UV) pip compile pyproject.toml --all-extras --group dev --universal --upgrade --no-header --no-annotate \
		--quiet --output-file constraints.txt

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/.product: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --allow-existing .venv
	$(UV) pip install --python .venv --compile-bytecode --constraints constraints.txt --editable .
	touch $@

.venv/.development: .venv/.product
	$(UV) pip install --python .venv --compile-bytecode --constraints constraints.txt \
		--editable ".[atari,minari,onnx,tensorboard,zoo]" --group dev
	touch $@
