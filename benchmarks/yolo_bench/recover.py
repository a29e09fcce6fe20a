"""Reading the network back out of an exported file, so that other runtimes can be given the same one."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from yolo_export.graph.assemble import weight_names
from yolo_export.graph.editing import array_of
from yolo_runtime.metadata import read_info
from yolov3.cfg import parse_cfg
from yolov3.nn.model import Model
from yolov3.nn.network import Darknet


def recover_model(path: Path) -> Model:
    """Batch norm stays folded, and fp16 or int8 weights keep their rounding."""
    info = read_info(path)
    weights = ir.load(path).graph.initializers
    cfg = parse_cfg(info.cfg, str(path))
    cfg = cfg.with_layers({index: {"batch_normalize": 0} for index in cfg.convolutions})
    network = Darknet(cfg).eval()
    for index, block in network.blocks.items():
        kernel, bias = weight_names(index)
        if kernel in weights:  # a layer that no head reads was never exported
            block.load([_floats(weights, bias), _floats(weights, kernel)])
    return Model(cfg, network, info.names, (path,))


def _floats(weights: Mapping[str, ir.Value], name: str) -> torch.Tensor:
    scale = array_of(weights[f"{name}.scale"]) if f"{name}.scale" in weights else 1
    return torch.from_numpy((array_of(weights[name]).astype(np.float32).T * scale).T)
