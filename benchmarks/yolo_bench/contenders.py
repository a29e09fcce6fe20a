"""Each way of getting boxes from frames, at its best settings. Each imports only its own library."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from yolo_bench.setup import OURS, Contender, Setup
from yolo_runtime import Detections, Detector
from yolo_runtime.images import Pixels


def ours(setup: Setup) -> Contender:
    return Detector(setup.model, setup.provider).batch


def onnxruntime_plain(setup: Setup) -> Contender:
    from yolo_runtime.engines.sessions import CPU, open_session, session_options

    options = session_options(one_shape_flat_out=True)
    tuned = {
        "prefer_nhwc": int(setup.precision == "fp16"),
        "use_tf32": int(setup.precision != "fp32"),
        "fuse_conv_bias": 1,
    }
    providers = [("CUDAExecutionProvider", tuned)] if setup.on_gpu else [CPU]
    if setup.provider == "tensorrt":
        providers.insert(0, ("TensorrtExecutionProvider", {"trt_fp16_enable": setup.precision != "fp32"}))
    session = open_session(setup.file("ort-int8" if setup.precision == "int8" else "plain"), providers, options)
    return _around(setup, lambda pixels: session.run(None, {"pixels": pixels}))


def openvino_plain(setup: Setup) -> Contender:
    from yolo_runtime.engines.openvino import compile_options, import_openvino

    path = setup.file("nncf", ".xml") if setup.precision == "int8" else setup.file("plain")
    request = import_openvino().Core().compile_model(path, "CPU", compile_options()).create_infer_request()
    return _around(setup, lambda pixels: request.infer([pixels], share_inputs=True, share_outputs=True).to_tuple())


def opencv_dnn(setup: Setup) -> Contender:
    import cv2

    from yolo_bench import host

    net = cv2.dnn.readNetFromDarknet(str(setup.file("opencv", ".cfg")), str(setup.folder / "model.weights"))
    layers, scale = net.getUnconnectedOutLayersNames(), np.tile(setup.shape[::-1], 2)

    def detect(frames: Sequence[Pixels], conf: float) -> list[Detections]:
        net.setInput(host.blob(setup, frames))
        heads = [rows.reshape(len(frames), -1, rows.shape[-1]) for rows in net.forward(layers)]
        passing = (np.concatenate([rows[n][rows[n, :, 4] > conf] for rows in heads]) for n in range(len(frames)))
        return [
            host.suppress(setup, x[:, :4] * scale, x[:, 5:], frame, conf)
            for x, frame in zip(passing, frames, strict=True)
        ]

    return detect


def pytorch(setup: Setup, *, compiled: bool = False) -> Contender:
    """On a GPU the frames go up as bytes, and only the boxes whose objectness passes come back."""
    import torch
    import torch.nn.functional as F

    from yolo_bench import host
    from yolov3.cfg import read_cfg
    from yolov3.loading.weights import read_header, read_weights
    from yolov3.nn.fit import Fit
    from yolov3.nn.network import Darknet

    cfg, weights = read_cfg(setup.folder / "model.cfg"), setup.folder / "model.weights"
    network: Any = Darknet(cfg).eval()
    read_weights(weights, network, read_header(weights, cfg))
    device, dtype = "cuda" if setup.on_gpu else "cpu", torch.float16 if setup.precision == "fp16" else torch.float32
    network = network.to(device, dtype, memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, setup.precision != "fp32"
    network = torch.compile(network, mode="reduce-overhead", dynamic=False) if compiled else network

    def fitted(frames: Sequence[Pixels]) -> torch.Tensor:
        if not setup.on_gpu:
            return torch.from_numpy(host.blob(setup, frames))
        at, images = (
            host.window(setup, frames[0]),
            torch.stack([torch.from_numpy(frame).to(device) for frame in frames]),
        )
        pixels = F.interpolate(images.permute(0, 3, 1, 2).to(dtype), (at.height, at.width), mode="bilinear")
        pads = at.left, setup.shape[1] - at.left - at.width, at.top, setup.shape[0] - at.top - at.height
        return F.pad(Fit.of(cfg).normalise(pixels), pads, value=setup.fill)

    @torch.inference_mode()
    def detect(frames: Sequence[Pixels], conf: float) -> list[Detections]:
        survivors = []
        for head, features in zip(
            setup.heads, network(fitted(frames).to(dtype, memory_format=torch.channels_last)), strict=True
        ):
            rows = features.permute(0, 2, 3, 1).unflatten(3, (len(head.anchors), -1))
            where = (rows[..., 4] > host.objectness_floor(setup, conf)).nonzero()
            survivors.append((where.cpu().numpy(), rows[where.unbind(1)].cpu().numpy()))
        return host.from_survivors(setup, survivors, frames, conf)

    return detect


def _around(setup: Setup, network: Callable[[Any], Sequence[Any]]) -> Contender:
    from yolo_bench import host

    return lambda frames, conf: host.from_maps(setup, network(host.blob(setup, frames)), frames, conf)


CONTENDERS: dict[str, Callable[[Setup], Contender]] = {
    OURS: ours,
    "PyTorch eager": pytorch,
    "torch.compile": functools.partial(pytorch, compiled=True),
    "onnxruntime": onnxruntime_plain,
    "onnxruntime int8": onnxruntime_plain,
    "OpenCV DNN": opencv_dnn,
    "OpenVINO": openvino_plain,
    "OpenVINO NNCF int8": openvino_plain,
}


def peers_for(setup: Setup) -> dict[str, list[str]]:
    """The peers of this device and precision, each with the modules that it lacks here."""
    needs: dict[str, tuple[str, ...]]
    if setup.on_gpu:
        needs = {} if setup.precision == "int8" else {"PyTorch eager": (), "torch.compile": (), "onnxruntime": ()}
    elif setup.precision == "int8":
        needs = {"onnxruntime int8": (), "OpenVINO NNCF int8": ("openvino", "nncf")}
    else:
        needs = {"PyTorch eager": (), "onnxruntime": (), "OpenCV DNN": (), "OpenVINO": ("openvino",)}
    shared = "torch", "onnxscript", "cv2"
    return {name: [m for m in (*shared, *own) if not importlib.util.find_spec(m)] for name, own in needs.items()}
