"""Joining the traced network and its surroundings into the graph of the file."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from yolo_export.graph.editing import forget_the_trace, tidy, traced_shape
from yolo_export.graph.trace import THRESHOLDS


def assemble(surroundings: ir.Graph, network: ir.Graph, outputs: Mapping[str, Sequence[int | str]]) -> ir.Model:
    """Both graphs are used up. `outputs` gives each output's name and shape."""
    graph, (images, conf, iou, *maps) = surroundings, surroundings.inputs
    pixels = graph.outputs.pop(0)
    heads = list(network.outputs)
    network.outputs.clear()
    network.inputs.pop().replace_all_uses_with(pixels)
    weights, nodes = list(network.initializers.values()), list(network)
    network.initializers.clear()
    network.remove(nodes)
    for value in (*weights, *(output for node in nodes for output in node.outputs)):
        value.name = f"network/{value.name}"
    for node in nodes:
        node.name = f"network/{node.name}"
    for weight in weights:
        graph.register_initializer(weight)
    graph.extend(nodes)
    graph.inputs.clear()
    graph.inputs.append(images)
    for placeholder, head in zip(maps, heads, strict=True):
        placeholder.replace_all_uses_with(head)
        head.name = placeholder.name

    for value, default in zip((conf, iou), THRESHOLDS.values(), strict=True):
        if value.uses():  # an input that is also an initializer may be left out of the feed
            value.const_value = ir.tensor(np.array(default, np.float32))
            graph.inputs.append(value)
            graph.register_initializer(value)
    images.shape = ir.Shape(["batch", "height", "width", 3])
    for value, (name, shape) in zip(graph.outputs, outputs.items(), strict=True):
        value.name, value.shape = name, ir.Shape(shape)
    graph.name = "yolo"
    model = tidy(graph)
    forget_the_trace(graph)
    return model


def runnable(network: ir.Graph) -> bytes:
    """A copy of the network alone that takes any size, serialised."""
    copy = network.clone()
    model = tidy(copy)
    forget_the_trace(copy)
    copy.inputs[0].shape = ir.Shape([None, traced_shape(network.inputs[0])[1], None, None])
    for value in copy.outputs:
        value.shape = None
    return ir.to_proto(model).SerializeToString()  # type: ignore[no-any-return]
