"""Winograd's minimal filtering for 3 x 3 convolutions, in plain Gather and MatMul nodes.

F(m, 3) finds an m x m tile of output with (m + 2)**2 multiplications per pair of channels instead of 9 * m**2. It
wants each pixel's channels side by side, so a stretch of the network moves to a (pixel, channel) table: the rewritten
convolutions, and the pointwise layers that follow them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_export.graph.editing import Ops, inputs_of, is_constant, is_dense, replace_value, traced_shape

# Where the polynomials are evaluated, besides infinity. Pairs of reciprocals keep the rounding error low.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.6, -1.6)}
POINTWISE = ("LeakyRelu", "Relu", "Sigmoid", "Mish", "Add")


class Plan(NamedTuple):
    tile: int
    stream_weights: bool  # multiply with the weights on the left, where onnxruntime reads them without repacking


def measured_plan(in_channels: int, out_channels: int, pixels: int) -> Plan | None:
    """The fastest way found for such a layer.

    The transforms cost in proportion to the channels, and the product to their square, so narrow layers stay direct.
    On small maps the enlarged weights take longer to fetch than to use, which favours smaller tiles.
    One-dimensional tiles, and grouped convolutions for the product, are no faster in these operators.
    """
    wide = in_channels * out_channels
    if pixels >= 1000:
        return Plan(4, stream_weights=False) if min(in_channels, out_channels) >= 128 else None
    if pixels >= 300:
        return Plan(4, stream_weights=True) if wide >= 256 * 256 else None
    return Plan(2, stream_weights=True) if wide >= 512 * 512 and pixels >= 64 else None


def transforms(tile: int) -> tuple[NDArray[np.floating], ...]:
    """The 2-D transforms of the input, the kernel and the output, on flattened patches, by Toom and Cook's method."""

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    data = np.linalg.inv(evaluation(tile + 2)).T
    kernel = evaluation(3)
    output = evaluation(tile).T
    return np.kron(data, data), np.kron(kernel, kernel), np.kron(output, output)


def use_winograd(graph: ir.Graph, plan_for: Callable[[int, int, int], Plan | None] = measured_plan) -> None:
    tables = _Tables(Ops(graph))
    for node in list(graph):
        if not node.inputs:
            continue
        x, *others = inputs_of(node)
        if is_dense(node, 3):
            _, channels, rows, columns = traced_shape(x)
            if plan := plan_for(channels, traced_shape(node.outputs[0])[1], rows * columns):
                tables.set(node.outputs[0], _convolve(tables, node, plan))
        elif x not in tables.known:
            continue
        elif is_dense(node, 1):
            kernel = tables.op("Flatten", others[0])
            tables.set(node.outputs[0], tables.op("Gemm", tables.get(x), kernel, *others[1:], transB=1))
        elif node.op_type in POINTWISE and not any(map(is_constant, others)):
            tables.set(node.outputs[0], tables.op(node.op_type, *map(tables.get, inputs_of(node)), **node.attributes))
        elif node.op_type == "Transpose" and node.outputs[0].is_graph_output():
            replace_value(node.outputs[0], tables.channels_last(tables.get(x), x))


class _Tables:
    """The (pixel, channel) form of each map that has one, and the indices that cut a table into tiles."""

    def __init__(self, op: Ops) -> None:
        self.op = op
        self.known: dict[ir.Value, ir.Value] = {}
        self._sizes: dict[tuple[int, ...], ir.Value] = {}  # (batch, rows, columns) at run time, by traced size
        self._tilings: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value]] = {}

    def get(self, x: ir.Value) -> ir.Value:
        if x in self.known:
            return self.known[x]
        moved = self.op("Transpose", x, perm=[0, 2, 3, 1])
        self._sizes.setdefault(traced_shape(x)[2:], self.op("Shape", moved, end=3))
        return self.op("Reshape", moved, [-1, traced_shape(x)[1]])

    def set(self, old: ir.Value, table: ir.Value) -> None:
        """Readers of `old` get a channels-first view of the table, which is dropped if they all take the table."""
        view = self.op("Transpose", self.channels_last(table, old), perm=[0, 3, 1, 2])
        replace_value(old, view)
        self.known[view] = table

    def channels_last(self, table: ir.Value, like: ir.Value) -> ir.Value:
        _, channels, *size = traced_shape(like)
        return self.op("Reshape", table, self.op("Concat", self._sizes[tuple(size)], [channels], axis=0))

    def tiling(self, like: ir.Value, tile: int) -> tuple[ir.Value, ir.Value]:
        key = self._sizes[traced_shape(like)[2:]], tile
        if key not in self._tilings:
            self._tilings[key] = _tiling(self.op, *key)
        return self._tilings[key]


def _tiling(op: Ops, size: ir.Value, tile: int) -> tuple[ir.Value, ir.Value]:
    """Which table row, counted from 1 with 0 for padding, each (patch cell, tile) reads; and where each pixel lands."""
    numbers = op("Reshape", op("Range", 1, op("Add", op("ReduceProd", size, keepdims=0), 1), 1), size)
    patches = op("Pad", numbers, [0, 1, 1, 0, tile, tile])
    for axis in (2, 1):
        starts = op("Unsqueeze", op("Range", 0, op("Gather", size, axis), tile), [1])
        patches = op("Gather", patches, op("Add", starts, np.arange(tile + 2)), axis=axis)
    patches = op("Transpose", patches, perm=[2, 4, 0, 1, 3])  # (cell row, cell column, batch, tile row, tile column)
    tiles = op("Shape", patches, start=2)
    outputs = op("Range", 0, op("Mul", op("ReduceProd", tiles, keepdims=0), tile * tile), 1)
    outputs = op("Transpose", op("Reshape", outputs, op("Concat", [tile, tile], tiles, axis=0)), perm=[2, 3, 0, 4, 1])
    outputs = op("Slice", op("Reshape", outputs, op("Mul", tiles, [1, tile, tile])), [0, 0, 0], size)
    return op("Reshape", patches, [-1]), op("Reshape", outputs, [-1])


def _convolve(tables: _Tables, conv: ir.Node, plan: Plan) -> ir.Value:
    op = tables.op
    x, kernel, bias = inputs_of(conv)
    out_channels, in_channels = traced_shape(kernel)[:2]
    to_patch, to_kernel, to_tile = transforms(plan.tile)
    cells = len(to_patch)
    table = tables.get(x)
    reads, lands = tables.tiling(x, plan.tile)

    patches = op("Gather", op("Concat", np.zeros((1, in_channels)), table, axis=0), reads)
    patches = op("Reshape", op("MatMul", to_patch, op("Reshape", patches, [cells, -1])), [cells, -1, in_channels])
    # The file keeps the 3 x 3 kernel, and it is enlarged once, on loading.
    taps = op("Reshape", kernel if plan.stream_weights else op("Transpose", kernel, perm=[1, 0, 2, 3]), [-1, 9])
    sides = [out_channels, in_channels] if plan.stream_weights else [in_channels, out_channels]
    weights = op("Reshape", op("Gemm", to_kernel, taps, transB=1), [cells, *sides])
    if plan.stream_weights:
        products = op("MatMul", weights, op("Transpose", patches, perm=[0, 2, 1]))
    else:
        products = op("MatMul", patches, weights)
    tiles = op("MatMul", to_tile, op("Reshape", products, [cells, -1]))
    if plan.stream_weights:
        tiles = op("Transpose", op("Reshape", tiles, [plan.tile**2, out_channels, -1]), perm=[0, 2, 1])
    result = op("Gather", op("Reshape", tiles, [-1, out_channels]), lands)
    return op("Add", result, bias)
