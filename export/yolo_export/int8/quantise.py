"""Turning a float network graph into one with QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_export.graph.assemble import runnable
from yolo_export.graph.editing import Ops, array_of, inputs_of, is_constant, nodes_of, set_array, tidy, traced_shape
from yolo_runtime.engines.sessions import open_session

Floats = NDArray[np.float32]
SELECTING = ("MaxPool", "Resize")  # their outputs are among their inputs, so they keep the input's grid
SCALE_FREE = ("LeakyRelu", "Relu", *SELECTING)  # f(s * x) = s * f(x) for each channel
ON_INTEGERS = (*SCALE_FREE, "Add", "Concat", "Clip")


@dataclass
class Statistics:
    """One tensor's values, each as (calibration frame, channel)."""

    low: Floats
    high: Floats
    mean: Floats

    def divide(self, scales: Floats) -> None:
        self.low = self.low / scales
        self.high = self.high / scales
        self.mean = self.mean / scales

    def range(self) -> tuple[float, float]:
        """What most frames stay within: one frame's outlier should not coarsen every value."""
        low = np.quantile(self.low.min(1), 0.25)
        high = np.quantile(self.high.max(1), 0.75)
        return min(float(low), 0), max(float(high), 1e-6)


Observed = dict[str | None, Statistics]  # by tensor name


def observe(network: ir.Graph, inputs: Iterable[Floats]) -> Observed:
    tapped = network.clone()
    values = [node.outputs[0] for node in tapped if node.op_type not in ("Constant", "Transpose")]
    tapped.outputs.clear()
    tapped.outputs.extend(values)
    session = open_session(runnable(tapped))
    names = [value.name for value in (*tapped.inputs, *values)]
    frames = []
    for pixels in inputs:
        tensors = pixels, *session.run(None, {"pixels": pixels})
        frames.append([(x.min((0, 2, 3)), x.max((0, 2, 3)), x.mean((0, 2, 3))) for x in tensors])
    return {name: Statistics(*np.stack(rows, 1)) for name, *rows in zip(names, *frames, strict=True)}


def equalise(network: ir.Graph, observed: Observed) -> None:
    """Even out the channels of each tensor between convolutions, which must share one 8-bit grid.

    The producer's channel is divided by a factor and the readers' weights multiplied by it, so the float result stays.
    A depthwise reader has a scale per channel and absorbs any factor; a dense one shares the burden by a square root.
    """
    for conv in nodes_of(network, "Conv"):
        values = list(_scale_free_reach(conv.outputs[0]))
        ends = [node for value in values for node in value.consumers() if node.op_type not in SCALE_FREE]
        if not ends or any(node.op_type != "Conv" for node in ends):
            continue
        depthwise = all(array_of(inputs_of(node)[1]).shape[1] == 1 for node in ends)
        seen = observed[_visible(conv.outputs[0]).name]  # before a leaky ReLU, where the range is widest
        extent = np.quantile(np.maximum(seen.high, -0.5 * seen.low), 0.9, axis=0)
        scales = (np.maximum(extent / max(extent.max(), 1e-9), 0.02) ** (1 if depthwise else 0.5)).astype(np.float32)
        for value in inputs_of(conv)[1:]:
            set_array(value, (array_of(value).T / scales).T)
        for kernel in (inputs_of(node)[1] for node in ends):
            set_array(kernel, array_of(kernel) * _by_input_channel(scales, array_of(kernel)))
        for value in values:
            observed[value.name].divide(scales)


def hidden_convolutions(network: ir.Graph) -> list[str | None]:
    """Those that may be quantised. The heads' outputs stay in float: 256 levels are too few for offsets and logits."""

    def feeds_a_convolution(value: ir.Value) -> bool:
        return any(node.op_type == "Conv" or feeds_a_convolution(node.outputs[0]) for node in value.consumers())

    return [conv.name for conv in nodes_of(network, "Conv") if feeds_a_convolution(conv.outputs[0])]


def quantised(network: ir.Graph, observed: Observed, chosen: Collection[str | None], *, tensorrt: bool) -> ir.Graph:
    """A copy with the `chosen` convolutions in int8.

    onnxruntime fuses a node into an integer kernel when all its inputs and its output are quantised, and is fastest
    with unsigned activations. TensorRT wants signed, symmetric inputs of convolutions and residual sums, and no more.
    """
    graph = network.clone()
    grids = _Grids(Ops(graph), observed, symmetric=tensorrt)
    hidden = set(hidden_convolutions(graph))
    for node in list(graph):
        maps = [(index, value) for index, value in enumerate(node.inputs) if value and not is_constant(value)]
        on_integers = node.op_type in ON_INTEGERS and all(value in grids.outputs for _, value in maps)
        # A head whose input is in 8 bits already can multiply in integers too, and still give floats.
        is_integer_head = node.op_type == "Conv" and node.name not in hidden and node.inputs[0] in grids.outputs
        if node.name in chosen or is_integer_head:
            _quantise_weights(grids, node)
        elif node.op_type == "Add" and tensorrt:
            maps = maps[1:] if any(reader.name in chosen for reader in maps[-1][1].consumers()) else []
        else:
            maps = [(index, value) for index, value in maps if value in grids.outputs]
        for index, value in maps:
            node.replace_input_with(index, grids.rounded(value))
        if not tensorrt and (on_integers or node.name in chosen):
            grids.outputs.add(node.outputs[0])
            if node.op_type in SELECTING:
                grids.keep(maps[0][1], node.outputs[0])
    if not tensorrt:
        pad_image_channels(graph)
    tidy(graph)
    return graph


def pad_image_channels(graph: ir.Graph) -> None:
    """onnxruntime's direct int8 convolution takes channels in fours, and is twice as fast as its general one."""
    op = Ops(graph)
    pixels = graph.inputs[0]
    channels = traced_shape(pixels)[1]
    for rounding in [node for node in pixels.consumers() if node.op_type == "QuantizeLinear"]:
        convs = [reader for node in rounding.outputs[0].consumers() for reader in node.outputs[0].consumers()]
        if all(conv.op_type == "Conv" and conv.attributes.get_int("group", 1) == 1 for conv in convs):
            rounding.replace_input_with(0, op("Gather", pixels, np.arange(4) % channels, axis=1))  # repeats weigh 0
            for node in filter(None, (inputs_of(conv)[1].producer() for conv in convs)):
                node.replace_input_with(0, op("Pad", inputs_of(node)[0], [0, 0, 0, 0, 0, 4 - channels, 0, 0]))


class _Grids:
    """Each tensor's scale and zero point, and the nodes that round it."""

    def __init__(self, op: Ops, observed: Observed, *, symmetric: bool) -> None:
        self.op = op
        self.observed = observed
        self.symmetric = symmetric
        self.outputs: set[ir.Value] = set()  # of integer kernels, which every reader must take rounded
        self._integers: dict[ir.Value, ir.Value] = {}
        self._grids: dict[ir.Value, tuple[Floats, NDArray[Any]]] = {}

    def grid(self, value: ir.Value) -> tuple[Floats, NDArray[Any]]:
        if value not in self._grids:
            low, high = self.observed[(value if self.symmetric else _visible(value)).name].range()
            if self.symmetric:
                self._grids[value] = np.array(max(-low, high) / 127, np.float32), np.array(0, np.int8)
            else:
                scale = (high - low) / 255
                self._grids[value] = np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)
        return self._grids[value]

    def rounded(self, value: ir.Value) -> ir.Value:
        if value not in self._integers:
            self._integers[value] = self.op("QuantizeLinear", value, *self.grid(value))
        return self.op("DequantizeLinear", self._integers[value], *self.grid(value))

    def keep(self, source: ir.Value, result: ir.Value) -> None:
        self._grids[result] = self.grid(source)


def _quantise_weights(grids: _Grids, conv: ir.Node) -> None:
    op = grids.op
    x, weights, biases = inputs_of(conv)
    kernel = array_of(weights)
    bias = array_of(biases)
    step, _ = grids.grid(x)
    largest = np.abs(kernel).max((1, 2, 3))
    if not grids.symmetric and not kernel.shape[1] == 1 < conv.attributes.get_int("group", 1):
        # x86 CPUs without VNNI add neighbouring products in 16 bits, except in depthwise kernels: 255 * 128 just fits.
        in_order = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)
        largest = np.maximum(largest, np.abs(in_order + np.roll(in_order, 1, axis=1)).max(1))
    # A nearly dead channel's scale is raised until its bias fits in 32 bits.
    scales = np.maximum(largest / 127, np.abs(bias) / step / 2**30 + 1e-12).astype(np.float32)
    integers = np.rint(kernel / scales[:, None, None, None])
    # Rounding the weights shifts each output by their error times the mean input; the bias takes that back.
    error = kernel - integers * scales[:, None, None, None]
    bias = bias + (error * _by_input_channel(grids.observed[x.name].mean.mean(0), kernel)).sum((1, 2, 3))
    set_array(weights, integers.astype(np.int8))
    kernel_scales = op.constant(scales, f"{weights.name}.scale")
    conv.replace_input_with(1, op("DequantizeLinear", weights, kernel_scales, np.zeros(len(kernel), np.int8), axis=0))
    if grids.symmetric:
        set_array(biases, bias)
    else:
        set_array(biases, np.rint(bias / (scales * step)).astype(np.int32))
        bias_scales = op.constant(scales * step, f"{biases.name}.scale")
        conv.replace_input_with(2, op("DequantizeLinear", biases, bias_scales, axis=0))


def _visible(value: ir.Value) -> ir.Value:
    """The part of a tensor that later layers can see: pools and hard rectifiers discard its lowest values."""
    following = value.consumers()
    discarding = len(following) == 1 and following[0].op_type in ("MaxPool", "Relu", "Clip")
    return _visible(following[0].outputs[0]) if discarding else value


def _scale_free_reach(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    for node in value.consumers():
        if node.op_type in SCALE_FREE:
            yield from _scale_free_reach(node.outputs[0])


def _by_input_channel(values: Floats, kernel: Floats) -> Floats:
    """Lay one value per input channel out like a kernel, whose groups each read their own channels."""
    by_group = values.reshape(-1, kernel.shape[1])
    return by_group.repeat(len(kernel) // len(by_group), 0)[:, :, None, None]
