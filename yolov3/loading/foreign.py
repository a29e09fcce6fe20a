"""Checkpoints from PyTorch-YOLOv3 (.pth) and keras-yolo3 (.h5), as each convolution's arrays in Darknet's order."""

import logging
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import require_file

log = logging.getLogger("yolo")
KERAS_EPSILON, OUR_EPSILON = 1e-3, 1e-5


@dataclass(frozen=True)
class Checkpoint:
    kind: str  # pth or h5
    convolutions: list[list[Tensor]]  # in cfg order: beta, gamma, mean, variance, kernel; or bias, kernel
    anchors: list[list[tuple[float, float]]] = field(default_factory=list)  # by head, where the file has them


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Read a .pth or .h5 file, known by its content. Any other file gives None."""
    require_file(path)
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"\x89HDF":
        return _read_h5(path)
    return _read_pth(path) if start in (b"PK\x03\x04", b"\x80\x02\x8a\x0a") else None


def _read_pth(path: Path) -> Checkpoint:
    way = "save it with torch.save(model.state_dict(), ...) from PyTorch-YOLOv3"
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise YoloError(f"{path}: it holds Python objects, and loading those would run their code; {way}") from error
    except (RuntimeError, EOFError, OSError) as error:
        raise YoloError(f"{path}: it is damaged, or not a PyTorch file; {way}") from error
    if isinstance(state, dict):
        state = state.get("state_dict", state.get("model", state))
    layers: dict[int, dict[str, Tensor]] = {}
    for key, value in state.items() if isinstance(state, dict) else ():
        match = re.fullmatch(r"(?:module\.)?module_list\.(\d+)\.(conv|batch_norm|yolo)_\d+\.(\w+)", str(key))
        if match and isinstance(value, Tensor):
            layers.setdefault(int(match[1]), {})[f"{match[2]}.{match[3]}"] = value.float()
    ordered = [layers[index] for index in sorted(layers)]
    order = [f"batch_norm.{part}" for part in ("bias", "weight", "running_mean", "running_var")]
    order += ["conv.bias", "conv.weight"]
    convolutions = [[layer[key] for key in order if key in layer] for layer in ordered if "conv.weight" in layer]
    if not convolutions:
        raise YoloError(f"{path}: it has no module_list.N.conv_N weights; {way}")
    heads = [layer["yolo.anchors"].view(-1, 2).tolist() for layer in ordered if "yolo.anchors" in layer]
    return Checkpoint("pth", convolutions, [[(width, height) for width, height in head] for head in heads])


def _read_h5(path: Path) -> Checkpoint:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            only_converted = "model_config" in file.attrs and "training_config" not in file.attrs
            layers = _keras_layers(file.get("model_weights", file))
        norms = [layer for layer in layers if "gamma" in layer][::-1]
        shift = 0 if only_converted else KERAS_EPSILON - OUR_EPSILON
        convolutions = []
        for layer in layers:
            if "kernel" in layer:
                norm = None if "bias" in layer else norms.pop()
                stored = [layer["bias"]] if norm is None else [norm[key] for key in ("beta", "gamma", "moving_mean")]
                variance = [] if norm is None else [norm["moving_variance"] + shift]
                convolutions.append([*stored, *variance, layer["kernel"].permute(3, 2, 0, 1)])
        if not convolutions:
            raise KeyError("no convolutions")
    except (OSError, KeyError, IndexError, RuntimeError) as error:
        raise YoloError(
            f"{path}: it is damaged, or not a keras-yolo3 file; save it with Keras 2's save_weights"
        ) from error
    log.info(
        "batch norm: %s", "Darknet's epsilon, as the file was only converted" if only_converted else "Keras's epsilon"
    )
    return Checkpoint("h5", convolutions)


def _keras_layers(root: Any) -> list[dict[str, Tensor]]:
    """Each layer's arrays by name. Keras lists layers by graph depth; the number in a name gives the cfg's order."""

    def number(name: str) -> int:
        suffix = name.rpartition("_")[2]
        return int(suffix) if suffix.isdecimal() else 0

    return [
        {
            weight.rpartition("/")[2].partition(":")[0]: torch.from_numpy(np.array(root[name][weight], np.float32))
            for weight in np.array(root[name].attrs["weight_names"]).astype(str)
        }
        for name in sorted(root, key=number)
        if "weight_names" in root[name].attrs
    ]
