PYTHON ?= python3
BIN := .venv/bin
# The version that the tests are run with. The package itself accepts 2.11 and later.
TORCH ?= torch==2.13.0

.PHONY: test demo gpu-check

test: .venv/tested .venv-cuda/ready examples/web/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --durations 10

# With no arguments it trains on generated shapes. Or: make demo CFG=... WEIGHTS=... IMAGE=... [NAMES=...]
demo: .venv/ready
	rm -rf demo
ifdef CFG
	$(BIN)/yolo-export onnx "$(CFG)" "$(WEIGHTS)" $(if $(NAMES),--names "$(NAMES)") -o demo/model.onnx
	$(BIN)/yolo-detect demo/model.onnx "$(IMAGE)" --draw demo/drawn --json demo/detections.jsonl
	$(BIN)/yolo-bench demo/model.onnx --image "$(IMAGE)" --seconds 1
else
	$(BIN)/python -m yolov3.synthetic.shapes demo/shapes
	$(BIN)/yolo-train demo/shapes --model yolov3-tiny --size 256 --minutes 1 --out demo/run
	$(BIN)/yolo-export onnx demo/run -o demo/model.onnx
	$(BIN)/yolo-export verify demo/model.onnx demo/run --images demo/shapes/images/val
	$(BIN)/yolo-eval demo/model.onnx demo/shapes
	$(BIN)/yolo-detect demo/model.onnx demo/shapes/images/val --draw demo/drawn --json demo/detections.jsonl
	$(BIN)/yolo-bench demo/model.onnx --seconds 1
endif
	@echo "The pictures are in demo/drawn."

# Installs nothing: it uses $(PYTHON)'s own packages, so it runs with no network.
gpu-check:
	PYTHON="$(PYTHON)" sh benchmarks/gpu_check.sh

# OpenCV 5 has no Darknet importer, which the tests and the benchmark use as an independent reader.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable '.[cpu,openvino,train,bench]' 'opencv-python-headless<5'
	touch $@

.venv/tested: .venv/ready
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The browser test also needs chromium on PATH, and skips without either.
examples/web/node_modules: examples/web/package.json
	if command -v npm >/dev/null; then cd examples/web && npm install --no-package-lock --no-audit --no-fund && touch node_modules; fi

# The real onnxruntime-gpu wheel on placeholder CUDA libraries. Other platforms skip those tests.
.venv-cuda/ready: tests/stand_ins/placeholder_cuda.py tests/stand_ins/libcuda.c
	mkdir -p .venv-cuda
ifeq ($(shell uname -sm),Linux x86_64)
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet 'onnxruntime-gpu~=1.32.0' cuda-bindings onnx pillow platformdirs
	.venv-cuda/bin/pip install --quiet --upgrade --target .venv-cuda/headers 'nvidia-cuda-runtime~=13.0.0' 'nvidia-cuda-crt~=13.0.0'
	.venv-cuda/bin/python -P $< .venv-cuda/placeholder .venv-cuda/headers/nvidia/cu13/include
endif
	touch $@
