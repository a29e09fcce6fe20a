"""Writing a plain graph for an older opset. ONNX's own converter has no way down for Pad, Resize or Mish."""

import onnx_ir as ir

from yolo_export.graph.editing import Ops, array_of, inputs_of, nodes_of, replace_value, tidy

# Attributes that later opsets added. The trace leaves each at the value that means what the older operator did.
LATER_ATTRIBUTES = {
    "Resize": ("antialias", "keep_aspect_ratio_policy"),
    "Reshape": ("allowzero",),
    "ReduceMean": ("noop_with_empty_axes",),
}


def commonest_operators(graph: ir.Graph) -> None:
    """Spell out Mish and the mean over a map, whose operators changed in opset 18 and which many compilers lack."""
    op = Ops(graph)
    for mish in nodes_of(graph, "Mish"):
        (x,) = inputs_of(mish)
        replace_value(mish.outputs[0], op("Mul", x, op("Tanh", op("Softplus", x))))
    for mean in nodes_of(graph, "ReduceMean"):
        x, axes = inputs_of(mean)
        assert sorted(array_of(axes) % 4) == [2, 3]
        replace_value(mean.outputs[0], op("GlobalAveragePool", x))
    tidy(graph)


def set_opset(model: ir.Model, opset: int) -> None:
    """For graphs of `commonest_operators`, which mean the same from opset 13 to 18."""
    for node in model.graph:
        for name in LATER_ATTRIBUTES.get(node.op_type, ()):
            node.attributes.pop(name, None)
    model.graph.opset_imports[""] = opset
