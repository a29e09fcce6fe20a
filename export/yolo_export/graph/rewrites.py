"""Graph rewrites that keep the result and change the cost."""

import numpy as np
import onnx_ir as ir

from yolo_export.graph.editing import OPSET, Ops, array_of, inputs_of, nodes_of, replace_value, set_array
from yolo_runtime.metadata import GATHER_SETTING

GATHER_FROM_RATIO = 12  # frame pixels per resized pixel, above which onnxruntime gathers faster than it casts them all


def pool_before_activation(graph: ir.Graph) -> None:
    """A rising function commutes with max, so after a strided pool the activation has a quarter of the values."""
    op = Ops(graph)
    for pool in nodes_of(graph, "MaxPool"):
        activated = inputs_of(pool)[0]
        activation = activated.producer()
        strided = max(pool.attributes.get_ints("strides", [1])) > 1
        if strided and activation and activation.op_type in ("LeakyRelu", "Relu") and len(activated.consumers()) == 1:
            pooled = op("MaxPool", inputs_of(activation)[0], **pool.attributes)
            pooled.shape = pool.outputs[0].shape
            replace_value(pool.outputs[0], op(activation.op_type, pooled, **activation.attributes))


def pad_inside_pool(graph: ir.Graph) -> None:
    """MaxPool pads with minus infinity by itself, which saves a copy and two changes of layout."""
    for pool in nodes_of(graph, "MaxPool"):
        pad = inputs_of(pool)[0].producer()
        if pad and pad.op_type == "Pad" and np.isneginf(array_of(inputs_of(pad)[2])):
            pool.attributes["pads"] = ir.AttrInt64s("pads", array_of(inputs_of(pad)[1])[[2, 3, 6, 7]].tolist())
            pool.replace_input_with(0, inputs_of(pad)[0])


def upsample_by_depth_to_space(graph: ir.Graph) -> None:
    """CUDA's Resize is channels-first only, and costs three transposes; DepthToSpace stays channels-last."""
    op = Ops(graph)
    for resize in nodes_of(graph, "Resize"):
        x, scales = inputs_of(resize)[0], array_of(inputs_of(resize)[-1])
        factor = int(scales[2])
        copies = op("Concat", *[x] * factor**2, axis=1)
        replace_value(resize.outputs[0], op("DepthToSpace", copies, blocksize=factor, mode="DCR"))


def to_half(graph: ir.Graph) -> None:
    """Run the network in fp16 between an fp32 input and fp32 outputs."""
    op = Ops(graph)
    for value in (output for node in graph for output in node.outputs if output.dtype == ir.DataType.FLOAT):
        value.type = ir.TensorType(ir.DataType.FLOAT16)  # a new object: clones of a graph share the old one
    for value in graph.initializers.values():
        if value.dtype == ir.DataType.FLOAT and not any(node.op_type == "Resize" for node in value.consumers()):
            with np.errstate(over="ignore"):  # the parity check refuses weights that overflow
                set_array(value, array_of(value).astype(np.float16))
    pixels = graph.inputs[0]
    uses, half = pixels.uses(), op("Cast", pixels, to=ir.DataType.FLOAT16)
    for node, index in uses:
        node.replace_input_with(index, half)
    for index, head in enumerate(graph.outputs):
        graph.outputs[index] = op("Cast", head, to=ir.DataType.FLOAT)
        graph.outputs[index].dtype = ir.DataType.FLOAT


def gather_large_frames(graph: ir.Graph) -> None:
    """Bilinear resizing reads four pixels per output, so on a large frame pick those out while they are still bytes."""
    (resize,), op = nodes_of(graph, "Resize"), Ops(graph)
    images, sizes = graph.inputs[0], inputs_of(resize)[-1]
    frame, wanted = op("Shape", images, start=1, end=3), op("Slice", sizes, [2], [4])

    whole, gathered = (
        Ops(ir.Graph([], [], nodes=[], name=name, opset_imports={"": OPSET})) for name in ("all", "some")
    )
    planes = whole("Cast", whole("Transpose", images, perm=[0, 3, 1, 2]), to=ir.DataType.FLOAT)
    whole.graph.outputs.append(whole("Resize", planes, None, None, sizes, **resize.attributes))
    gathered.graph.outputs.append(_resize_by_gathering(gathered, images, frame, wanted))
    for branch in (whole, gathered):
        branch.graph.outputs[0].dtype = ir.DataType.FLOAT

    ratio = op.constant(GATHER_FROM_RATIO, GATHER_SETTING)
    large = op("Greater", op("ReduceProd", frame), op("Mul", op("ReduceProd", wanted), ratio))
    replace_value(resize.outputs[0], op("If", large, then_branch=gathered.graph, else_branch=whole.graph))


def _resize_by_gathering(op: Ops, images: ir.Value, frame: ir.Value, wanted: ir.Value) -> ir.Value:
    def taps(axis: int) -> tuple[ir.Value, ir.Value, ir.Value]:
        """For each output index, the two source indices and the second one's weight, as (n, 1) columns."""
        have, want = (op("Cast", op("Gather", sizes, axis), to=ir.DataType.FLOAT) for sizes in (frame, wanted))
        last, centres = op("Sub", have, 1.0), op("Unsqueeze", op("Range", 0.5, want, 1.0), [1])
        position = op("Clip", op("Sub", op("Mul", centres, op("Div", have, want)), 0.5), 0.0, last)
        before = op("Floor", position)
        after = op("Min", op("Add", before, 1.0), last)
        first, second = (op("Cast", index, to=ir.DataType.INT64) for index in (before, after))
        return first, second, op("Sub", position, before)

    top, bottom, down = taps(0)
    left, right, across = taps(1)
    rows = op("Gather", images, op("Concat", top, bottom, axis=1), axis=1)  # (batch, rows, 2, frame width, 3)
    vertical = op("Unsqueeze", op("Concat", op("Sub", 1.0, down), down, axis=1), [1])  # (rows, 1, 2)

    def blend_rows(columns: ir.Value) -> ir.Value:
        pixels = op("Cast", op("Gather", rows, columns, axis=3), to=ir.DataType.FLOAT)
        return op("MatMul", vertical, op("Reshape", pixels, [0, 0, 2, -1]))  # (batch, rows, 1, columns * 3)

    near, far = blend_rows(left), blend_rows(right)
    weights = op("Reshape", op("Tile", across, [1, 3]), [-1])  # spelt out: broadcasting over threes is slow
    blended = op("Add", near, op("Mul", op("Sub", far, near), weights))
    return op("Transpose", op("Reshape", blended, [0, 0, -1, 3]), perm=[0, 3, 1, 2])
