"""Rewrites of the fit. Bilinear resizing reads four pixels per output, so they pick those out while they are bytes."""

from typing import NamedTuple

import onnx_ir as ir

from yolo_export.graph.editing import Ops, inputs_of, nodes_of, replace_value
from yolo_export.options import OPSET

GATHER_FROM_RATIO = 12  # frame pixels per resized pixel, above which onnxruntime gathers faster than it casts them all
FLOAT = ir.DataType.FLOAT


class _Taps(NamedTuple):
    """For each output index along one axis, as (n, 1) columns."""

    first: ir.Value
    second: ir.Value
    weight: ir.Value  # of the second


class _Resize:
    """The traced resize of a graph's `images`, and its sizes as (height, width)."""

    def __init__(self, graph: ir.Graph) -> None:
        op = Ops(graph)
        (self.node,) = nodes_of(graph, "Resize")
        self.images = graph.inputs[0]
        self.frame = op("Shape", self.images, start=1, end=3)
        self.wanted = op("Slice", inputs_of(self.node)[-1], [2], [4])

    def taps(self, op: Ops, axis: int) -> _Taps:
        have, want = (op("Cast", op("Gather", sizes, axis), to=FLOAT) for sizes in (self.frame, self.wanted))
        last = op("Sub", have, 1.0)
        centres = op("Unsqueeze", op("Range", 0.5, want, 1.0), [1])
        position = op("Clip", op("Sub", op("Mul", centres, op("Div", have, want)), 0.5), 0.0, last)
        before = op("Floor", position)
        after = op("Min", op("Add", before, 1.0), last)
        first, second = (op("Cast", index, to=ir.DataType.INT64) for index in (before, after))
        return _Taps(first, second, op("Sub", position, before))


def gather_large_frames(graph: ir.Graph) -> None:
    """For CPUs: small frames are cast and resized whole, and large ones gathered."""
    op = Ops(graph)
    resize = _Resize(graph)
    whole = Ops(ir.Graph([], [], nodes=[], name="all", opset_imports={"": OPSET}))
    planes = whole("Cast", whole("Transpose", resize.images, perm=[0, 3, 1, 2]), to=FLOAT)
    whole.graph.outputs.append(
        whole("Resize", planes, None, None, inputs_of(resize.node)[-1], **resize.node.attributes)
    )
    gathered = Ops(ir.Graph([], [], nodes=[], name="some", opset_imports={"": OPSET}))
    gathered.graph.outputs.append(_blend_by_products(gathered, resize))
    for branch in (whole, gathered):
        branch.graph.outputs[0].dtype = FLOAT

    large = op("Greater", op("ReduceProd", resize.frame), op("Mul", op("ReduceProd", resize.wanted), GATHER_FROM_RATIO))
    replace_value(resize.node.outputs[0], op("If", large, then_branch=gathered.graph, else_branch=whole.graph))


def resize_channels_last(graph: ir.Graph) -> None:
    """For CUDA, whose Resize is channels-first: that costs a cast and a transpose of the whole frame, and one back."""
    op = Ops(graph)
    resize = _Resize(graph)
    rows = resize.taps(op, 0)
    columns = resize.taps(op, 1)
    pixels = op("Gather", resize.images, op("Concat", rows.first, rows.second, axis=1), axis=1)
    pixels = op("Gather", pixels, op("Concat", columns.first, columns.second, axis=1), axis=3)
    pixels = op("Cast", pixels, to=FLOAT)  # (batch, rows, 2, columns, 2, 3)

    def blend(pairs: ir.Value, axis: int, weight: ir.Value) -> ir.Value:
        near, far = (op("Gather", pairs, index, axis=axis) for index in (0, 1))
        return op("Add", near, op("Mul", op("Sub", far, near), weight))

    pixels = blend(pixels, 4, columns.weight)
    pixels = blend(pixels, 2, op("Unsqueeze", rows.weight, [2]))
    replace_value(resize.node.outputs[0], op("Transpose", pixels, perm=[0, 3, 1, 2]))


def _blend_by_products(op: Ops, resize: _Resize) -> ir.Value:
    top, bottom, down = resize.taps(op, 0)
    left, right, across = resize.taps(op, 1)
    rows = op("Gather", resize.images, op("Concat", top, bottom, axis=1), axis=1)  # (batch, rows, 2, frame width, 3)
    vertical = op("Unsqueeze", op("Concat", op("Sub", 1.0, down), down, axis=1), [1])  # (rows, 1, 2)

    def blend_rows(columns: ir.Value) -> ir.Value:
        pixels = op("Cast", op("Gather", rows, columns, axis=3), to=FLOAT)
        return op("MatMul", vertical, op("Reshape", pixels, [0, 0, 2, -1]))  # (batch, rows, 1, columns * 3)

    near = blend_rows(left)
    far = blend_rows(right)
    weights = op("Reshape", op("Tile", across, [1, 3]), [-1])  # spelt out: broadcasting over threes is slow
    blended = op("Add", near, op("Mul", op("Sub", far, near), weights))
    return op("Transpose", op("Reshape", blended, [0, 0, -1, 3]), perm=[0, 3, 1, 2])
