"""Each rewrite changes the graph as it says, keeps the result, and leaves alone what it must."""

from collections import Counter

import numpy as np
import onnx
import pytest

from support import assert_same, conv, frame, head, net
from yolo_export import ExportOptions, export_onnx
from yolo_export.graph import rewrites
from yolo_export.graph.assemble import runnable
from yolo_export.graph.editing import tidy
from yolo_export.graph.trace import trace_network
from yolo_export.graph.winograd import POINTS, Plan, transforms, use_winograd
from yolo_runtime import Detector
from yolo_runtime.detections import unpad
from yolo_runtime.engines.cpu.winograd import enlarged_kernels
from yolo_runtime.engines.onnx_file import OnnxFile
from yolo_runtime.engines.sessions import open_session
from yolov3.cfg import parse_cfg
from yolov3.synthetic.seeded import seeded_model


@pytest.fixture(scope="module")
def traced(small):
    return trace_network(small)


def rewritten(graph, rewrite, atol=0.0):
    """The operator counts afterwards, once the result has been compared at other sizes than the traced one."""
    changed = graph.clone()
    rewrite(changed)
    tidy(changed)
    for shape in ((1, 3, 96, 96), (3, 3, 16, 80)):
        feed = {"pixels": np.random.default_rng(0).random(shape, np.float32)}
        for ours, theirs in zip(*(open_session(runnable(g)).run(None, feed) for g in (changed, graph)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=atol + 1e-4)
    return Counter(node.op_type for node in changed), changed


def test_pool_before_activation(traced):
    _, graph = rewritten(traced, rewrites.pool_before_activation)
    assert [node.inputs[0].producer().op_type for node in graph if node.op_type == "MaxPool"] == ["Conv", "Conv", "Pad"]


def test_pad_inside_pool(traced):
    assert rewritten(traced, rewrites.pad_inside_pool)[0]["Pad"] == 0


@pytest.mark.parametrize(
    ("layers", "convolutions"),
    [
        ([conv(16, 1, activation="linear")], 2),
        ([conv(16, 1, activation="linear"), conv(24, 1, activation="linear")], 2),
        ([conv(16, 1)], 3),
        ([conv(16, 3, activation="linear")], 3),
        ([conv(16, 1, activation="linear", extra="groups=2")], 3),
        ([conv(2, 1, activation="linear")], 3),
        ([*[conv(16, 1, activation="linear")] * 2, "[shortcut]\nfrom=-2\n"], 4),
    ],
    ids=["pair", "three", "activated", "wide kernel", "grouped", "bottleneck", "read twice"],
)
def test_merge_linear_convolutions(layers, convolutions):
    model = seeded_model(parse_cfg(net() + conv(16, stride=2) + "".join(layers) + head("0,1,2"), "test"))
    counts, merged = rewritten(trace_network(model), rewrites.merge_linear_convolutions)
    assert counts["Conv"] == convolutions
    assert all(f"layer{index}.kernel" in merged.initializers for index in model.cfg.convolutions)


def test_upsample_by_depth_to_space(traced):
    counts, _ = rewritten(traced, rewrites.upsample_by_depth_to_space)
    assert (counts["Resize"], counts["DepthToSpace"]) == (0, 1)


def test_to_half(traced):
    assert rewritten(traced, rewrites.to_half, atol=0.1)[0]["Cast"] == 3


@pytest.mark.parametrize("stream_weights", [False, True])
@pytest.mark.parametrize("tile", POINTS)
def test_winograd(traced, tile, stream_weights):
    counts, _ = rewritten(traced, lambda graph: use_winograd(graph, lambda *_: Plan(tile, stream_weights)), atol=1e-3)
    assert counts["Conv"] == 3  # the two strided ones, and the pointwise one that follows the first


def test_the_default_plan_gives_pytorchs_boxes_on_every_cpu_runtime(tmp_path):
    """One layer of each kind that the plan picks, which takes maps of a real size."""
    layers = conv(128, 3, 4) + conv(128) + conv(256, 1, 2) + conv(256) + conv(512, 1, 2) + conv(512) + head("0,1,2")
    model = seeded_model(parse_cfg(net(160, 160, "channels=3\nletter_box=1") + layers, ""))
    path = export_onnx(model, tmp_path / "a.onnx", ExportOptions(target="cpu")).path
    kernels = enlarged_kernels(OnnxFile(path)).values()
    assert [kernel.shape for kernel in kernels] == [(36, 128, 128), (36, 256, 256), (16, 512, 512)]
    picture = frame(1, 200, 130)
    expected = model.detect(picture)
    for provider in ("cpu", "openvino"):
        assert_same(Detector(path, provider)(picture), expected)
    thresholds = {"conf": np.array(0.25, np.float32), "iou": np.array(0.45, np.float32)}
    (scores,) = open_session(path).run(["scores"], {"images": picture[None]} | thresholds)  # it enlarges them itself
    assert scores[0, : len(expected)].tolist() == pytest.approx(expected.scores.tolist(), abs=1e-4) != []


def test_winograd_leaves_narrow_layers_alone(traced):
    assert rewritten(traced, use_winograd)[0] == Counter(node.op_type for node in traced)


@pytest.mark.parametrize("tile", POINTS)
def test_the_transforms_compute_a_correlation(tile):
    rng = np.random.default_rng(0)
    patch, kernel, (to_patch, to_kernel, to_tile) = rng.random((tile + 2,) * 2), rng.random((3, 3)), transforms(tile)
    expected = [(patch[y : y + 3, x : x + 3] * kernel).sum() for y in range(tile) for x in range(tile)]
    np.testing.assert_allclose(to_tile @ ((to_patch @ patch.ravel()) * (to_kernel @ kernel.ravel())), expected)


@pytest.mark.parametrize("size", [(300, 200), (1920, 1080), (701, 1333), (5000, 3), (2, 4000)])
def test_large_frames_are_gathered_with_the_same_result(small, small_onnx, size):
    assert [node.op_type for node in onnx.load(small_onnx).graph.node].count("If") == 1
    picture = frame(1, *size)
    thresholds = {"conf": np.array(0.25, np.float32), "iou": np.array(0.45, np.float32)}
    outputs = open_session(small_onnx).run(None, {"images": picture[None]} | thresholds)
    assert_same(unpad(outputs, [])[0], small.detect(picture))
