#!/bin/sh
# The GPU tests, then the benchmark, from a plain checkout. It installs nothing, so it needs no network.
# onnxruntime-gpu may lie in a folder of its own: put that folder on PYTHONPATH.
set -eu
cd "$(dirname "$0")/.."
PYTHON="${PYTHON:-python3}"
export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$PWD:$PWD/runtime:$PWD/export:$PWD/benchmarks" PYTHONUNBUFFERED=1
# onnxruntime looks for the CUDA wheels only beside itself, so name the ones that PyTorch brought.
wheels=$("$PYTHON" -c 'import glob, site; print(":".join(p for s in site.getsitepackages() for p in glob.glob(s + "/nvidia/*/lib")))')
if [ -n "$wheels" ]; then export LD_LIBRARY_PATH="$wheels${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"; fi

# yolov3 beside the strongest peer alone: all of `yolo-bench --provider cuda` takes several times as long.
"$PYTHON" -m yolo_bench --doctor --provider fused
"$PYTHON" -m pytest tests/gpu --durations 5
"$PYTHON" -m yolo_bench --provider fused --seeded yolov3 --peer "PyTorch captured" --seconds 0.5 --quick \
    --json benchmarks/results/cuda.json
