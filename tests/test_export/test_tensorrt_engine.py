"""Real engines from TensorRT-RTX, which parses and builds with no GPU."""

import json
import subprocess
import sys

import pytest

from support import ROOT, run
from yolo_runtime.support.packages import tensorrt_module

pytestmark = pytest.mark.skipif(tensorrt_module() != "tensorrt_rtx", reason="needs TensorRT-RTX")
# Reading an engine back needs a GPU, so its tensors are taken from the strongly typed network that it is built from.
DESCRIBE = """
import json, pathlib, sys
from yolo_runtime.engines.gpu.tensorrt_build import load_tensorrt, parse_graph
from yolo_runtime.engines.onnx_file import read_model

trt, logger = load_tensorrt()
builder = trt.Builder(logger)
network, parser = parse_graph(builder, model := read_model(pathlib.Path(sys.argv[1])), "model")
tensors = [("INPUT", network.get_input(n)) for n in range(network.num_inputs)]
tensors += [("OUTPUT", network.get_output(n)) for n in range(network.num_outputs)]
types = {}
for layer in map(network.get_layer, range(network.num_layers)):
    types.setdefault(layer.type.name, set()).add(layer.get_output(0).dtype.name)
print(json.dumps([{x.name: [side, x.dtype.name, *x.shape] for side, x in tensors}, types], default=sorted))
"""
EXPECTED = {
    "images": ["INPUT", "UINT8", -1, -1, -1, 3],
    "conf": ["INPUT", "FLOAT"],
    "iou": ["INPUT", "FLOAT"],
    "boxes": ["OUTPUT", "FLOAT", -1, 300, 4],
    "scores": ["OUTPUT", "FLOAT", -1, 300],
    "class_ids": ["OUTPUT", "INT32", -1, 300],
    "count": ["OUTPUT", "INT32", -1],
    "exact": ["OUTPUT", "BOOL", -1],
    "all_boxes": ["OUTPUT", "FLOAT", -1, -1, 4],
    "all_scores": ["OUTPUT", "FLOAT", -1, -1, 3],
}


@pytest.mark.parametrize("kind", ["fp32", "fp16", "int8", "format 1"])
def test_the_engine_keeps_the_files_inputs_outputs_and_types(kind, request, tmp_path):
    files = {
        "fp32": lambda: request.getfixturevalue("minute_onnx")("tensorrt", "fp32"),
        "fp16": lambda: request.getfixturevalue("minute_onnx")("tensorrt"),
        "int8": lambda: request.getfixturevalue("int8")("tensorrt"),
        "format 1": lambda: ROOT / "tests/fixtures/format-1/fp16-tensorrt.onnx",
    }
    path = files[kind]()
    done = run("yolo-export", "engine", path, "--batch", 2, "-o", tmp_path / "a.engine")
    assert done.returncode == 0 and (tmp_path / "a.engine").stat().st_size > 10_000, done.stderr
    tensors, types = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE, path]))
    tensors["all_boxes"][3] = tensors["all_scores"][3] = -1  # a network that stretches has a fixed count
    assert tensors == EXPECTED
    assert types["CONVOLUTION"] == ["FLOAT" if kind in ("fp32", "int8") else "HALF"]
    assert types["TOPK"] == types["MATRIX_MULTIPLY"] == ["FLOAT"]
    assert ("QUANTIZE" in types) == (kind == "int8")
