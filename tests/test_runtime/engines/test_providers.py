"""Diagnosis and TensorRT's options, on mocked installations."""

from dataclasses import replace

import pytest

from yolo_runtime import YoloError
from yolo_runtime.engines import diagnosis
from yolo_runtime.engines.gpu import cudart
from yolo_runtime.engines.gpu.tensorrt import cache_folder, engine_options
from yolo_runtime.engines.sessions import ort
from yolo_runtime.metadata import read_info


@pytest.mark.parametrize(
    ("provider", "missing", "installed", "message"),
    [
        ("cuda", "libcuda.so.1", {}, "no NVIDIA driver"),
        ("cuda", "provider", {"onnxruntime": "1"}, "CPU build; run: pip uninstall"),
        ("cuda", "provider", {"onnxruntime": "1", "onnxruntime-gpu": "1"}, "overwritten"),
        ("cuda", "libcublas.so.13", {}, "pip install 'nvidia-cublas~=13.0'"),
        ("cuda", "libcudnn.so.9", {}, "pip install 'nvidia-cudnn-cu13~=9.0'"),
        ("cuda", "device", {}, "CUDA_VISIBLE_DEVICES"),
        (
            "tensorrt",
            "libnvinfer.so.10",
            {"tensorrt-cu13": "11.4"},
            "cannot load TensorRT 11; run: pip install 'tensorrt-cu13>=10,<11'",
        ),
        ("tensorrt", "libnvinfer.so.10", {}, "libnvinfer.so.10 is missing"),
        ("tensorrt", "nothing", {}, None),
    ],
)
def test_each_fault_gets_its_cause_and_fix(monkeypatch, provider, missing, installed, message):
    def count():
        if missing == "device":
            raise YoloError("no CUDA-capable device is detected")

    monkeypatch.setattr(diagnosis, "_loads", lambda name: name not in (missing, "libnvinfer.so.11"))
    monkeypatch.setattr(diagnosis, "installed_version", installed.get)
    monkeypatch.setattr(
        ort, "get_available_providers", lambda: [] if missing == "provider" else ["CUDAExecutionProvider"]
    )
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(cudart, "device_count", count)
    found = diagnosis.problem(provider)
    assert message in found if message else found is None


def test_a_profile_covers_its_shape_and_is_shared_by_usual_sizes(small_onnx):
    info = replace(read_info(small_onnx), precision="fp16")
    assert engine_options(info, (1, 480, 640, 3)) == engine_options(info, (1, 1920, 1080, 3))
    assert engine_options(info, (5, 2160, 3840, 3)) == {
        "trt_fp16_enable": True,
        "trt_int8_enable": False,
        "trt_profile_min_shapes": "images:1x1x1x3",
        "trt_profile_opt_shapes": "images:8x720x1280x3",
        "trt_profile_max_shapes": "images:8x4096x4096x3",
    }
    assert not engine_options(replace(info, precision="fp32"), (1, 9, 9, 3))["trt_fp16_enable"]


def test_the_engine_cache_is_keyed_on_the_model_options_versions_and_gpu():
    key = [b"model", {"fp16": True, "int8": False}, {"tensorrt": 101601}, "H100 sm90"]
    others = [b"model 2", {"fp16": False, "int8": False}, {"tensorrt": 101602}, "T4 sm75"]
    folders = {cache_folder(*key[:n], other, *key[n + 1 :]) for n, other in enumerate(others)}
    assert len(folders | {cache_folder(*key)}) == 5
    assert cache_folder(*key) == cache_folder(key[0], {"int8": False, "fp16": True}, *key[2:])
