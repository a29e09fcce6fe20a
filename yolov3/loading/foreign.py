"""Checkpoints from PyTorch-YOLOv3 (.pth) and keras-yolo3 (.h5), as each convolution's arrays in Darknet's order."""

import logging
import pickle
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import require_file
from yolov3.cfg import Cfg

log = logging.getLogger("yolo")
KERAS_EPSILON = 1e-3
OUR_EPSILON = 1e-5
Arrays = dict[str, Tensor]  # a layer's, by name


@dataclass(frozen=True)
class Checkpoint:
    kind: Literal["pth", "h5"]
    convolutions: list[list[Tensor]]  # in cfg order: beta, gamma, mean, variance, kernel; or bias, kernel
    anchors: list[list[tuple[float, float]]] = field(default_factory=list)  # by head, where the file has them

    @property
    def floats(self) -> int:
        return sum(array.numel() for arrays in self.convolutions for array in arrays)


def read_checkpoint(path: Path, cfg: Cfg) -> Checkpoint | None:
    """Read a .pth or .h5 file, known by its content. Any other file gives None."""
    require_file(path)
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"\x89HDF":
        return _read_h5(path, cfg)
    return _read_pth(path) if start in (b"PK\x03\x04", b"\x80\x02\x8a\x0a") else None


def load_tensors(path: Path, way: str) -> Any:
    """A PyTorch file's tensors and plain values. None of its code is run. `way` ends a refusal."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a cut file fails in the zip reader, the unpickler or the system, by where it ends
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            cause = "it holds Python objects, and loading those would run their code"
        else:
            cause = "it is damaged, or not a PyTorch file"
        raise YoloError(f"{path}: {cause}; {way}") from error


def _read_pth(path: Path) -> Checkpoint:
    way = "save it with torch.save(model.state_dict(), ...) from PyTorch-YOLOv3"
    state = load_tensors(path, way)
    if isinstance(state, dict):
        state = state.get("state_dict", state.get("model", state))
    layers: dict[int, Arrays] = {}
    for key, value in state.items() if isinstance(state, dict) else ():
        match = re.fullmatch(r"(?:module\.)?module_list\.(\d+)\.(conv|batch_norm|yolo)_\d+\.(\w+)", str(key))
        if match and isinstance(value, Tensor):
            layers.setdefault(int(match[1]), {})[f"{match[2]}.{match[3]}"] = value.detach().float()
    ordered = [layers[index] for index in sorted(layers)]
    order = [f"batch_norm.{part}" for part in ("bias", "weight", "running_mean", "running_var")]
    order += ["conv.bias", "conv.weight"]
    convolutions = [[layer[key] for key in order if key in layer] for layer in ordered if "conv.weight" in layer]
    if not convolutions:
        raise YoloError(f"{path}: it has no module_list.N.conv_N weights; {way}")
    heads = [layer["yolo.anchors"].view(-1, 2).tolist() for layer in ordered if "yolo.anchors" in layer]
    return Checkpoint("pth", convolutions, [[(width, height) for width, height in head] for head in heads])


def _read_h5(path: Path, cfg: Cfg) -> Checkpoint:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            only_converted = "model_config" in file.attrs and "training_config" not in file.attrs
            layers = _keras_layers(file.get("model_weights", file))
        shift = 0 if only_converted else KERAS_EPSILON - OUR_EPSILON
        norms = deque(layer for layer in layers if "gamma" in layer)
        convolutions = []
        for layer in _in_cfg_order(layers, cfg):
            if "bias" in layer:
                vectors = [layer["bias"]]
            else:
                norm = norms.popleft()
                vectors = [norm["beta"], norm["gamma"], norm["moving_mean"], norm["moving_variance"] + shift]
            convolutions.append([*vectors, layer["kernel"].permute(3, 2, 0, 1)])
        if not convolutions:
            raise KeyError("no convolutions")
    except (OSError, KeyError, IndexError, RuntimeError) as error:
        raise YoloError(
            f"{path}: it is damaged, or not a keras-yolo3 file; save it with Keras 2's save_weights"
        ) from error
    epsilon = "Darknet's epsilon, as the file was only converted" if only_converted else "Keras's epsilon"
    log.info("batch norm: %s", epsilon)
    return Checkpoint("h5", convolutions)


def _keras_layers(root: Any) -> list[Arrays]:
    """Keras lists layers by graph depth; the number in a name gives the cfg's order among its kind."""

    def number(name: str) -> int:
        suffix = name.rpartition("_")[2]
        return int(suffix) if suffix.isdecimal() else 0

    return [_keras_arrays(root[name]) for name in sorted(root, key=number) if "weight_names" in root[name].attrs]


def _keras_arrays(group: Any) -> Arrays:
    arrays = {}
    for weight in np.array(group.attrs["weight_names"]).astype(str):  # such as conv2d_1/kernel:0
        name = weight.rpartition("/")[2].partition(":")[0]
        arrays[name] = torch.from_numpy(np.array(group[weight], np.float32))
    return arrays


def _in_cfg_order(layers: list[Arrays], cfg: Cfg) -> list[Arrays]:
    """The convolutions. Keras numbers depthwise ones apart from the others, so only the cfg can interleave them."""
    dense = deque(layer for layer in layers if "kernel" in layer)
    depthwise = deque(_as_grouped(layer) for layer in layers if "depthwise_kernel" in layer)
    ordered = []
    for layer in cfg.convolutions.values():
        queue = depthwise if depthwise and 1 < layer.groups == layer.in_channels else dense
        if not queue:
            break
        ordered.append(queue.popleft())
    return [*ordered, *dense, *depthwise]


def _as_grouped(layer: Arrays) -> Arrays:
    """(height, width, inputs, outputs of each) to the (height, width, 1, outputs) of a group for each input."""
    return layer | {"kernel": layer["depthwise_kernel"].flatten(2)[:, :, None]}
