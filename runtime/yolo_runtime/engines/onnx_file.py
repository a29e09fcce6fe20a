"""An exported file of any format as the engines want it: one graph to run, or its weights by name."""

from pathlib import Path

from yolo_runtime.metadata import DECODED_OUTPUTS, THRESHOLDS, map_file
from yolo_runtime.support.protobuf import Field, contents, encode, heading, read_fields, text

# Field numbers in onnx.proto.
MODEL_GRAPH = 7
GRAPH_NODE, GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT = 1, 5, 11, 12
NODE_INPUT, NODE_OUTPUT, NODE_OP_TYPE = 1, 2, 4
TENSOR_NAME, TENSOR_RAW_DATA = 8, 9
VALUE_NAME = 1


def read_model(path: Path) -> bytes:
    """The model with `conf` and `iou` as plain inputs, if it has them, and with DECODED_OUTPUTS among its outputs.

    Format 1 gave those inputs defaults, which TensorRT and OpenVINO take for constants.
    """
    model = list(read_fields(map_file(path)))
    graph = [part for field in model if field.number == MODEL_GRAPH for part in read_fields(field.content)]
    inputs = {text(part.content, VALUE_NAME) for part in graph if part.number == GRAPH_INPUT}
    thresholds = inputs.intersection(THRESHOLDS)
    parts: list[bytes | memoryview] = [part.encoded for part in graph if _initializer_name(part) not in thresholds]
    parts += _nms_taps([part.content for part in graph if part.number == GRAPH_NODE])
    others = [field.encoded for field in model if field.number != MODEL_GRAPH]
    return b"".join([*others, heading(MODEL_GRAPH, sum(map(len, parts))), *parts])


def read_initializers(path: Path) -> dict[str, memoryview]:
    """Each constant's little-endian bytes, in place in the file."""
    graphs = contents(map_file(path), MODEL_GRAPH)
    tensors = [tensor for graph in graphs for tensor in contents(graph, GRAPH_INITIALIZER)]
    return {text(tensor, TENSOR_NAME): data for tensor in tensors for data in contents(tensor, TENSOR_RAW_DATA)}


def _initializer_name(part: Field) -> str | None:
    return text(part.content, TENSOR_NAME) if part.number == GRAPH_INITIALIZER else None


def _nms_taps(nodes: list[memoryview]) -> list[bytes]:
    """Nodes and outputs that show what a CPU file gives to NonMaxSuppression. GPU files have these outputs already."""
    nms = next((node for node in reversed(nodes) if text(node, NODE_OP_TYPE) == "NonMaxSuppression"), None)
    if nms is None:
        return []
    boxes, scores_by_class = (bytes(name).decode() for name in contents(nms, NODE_INPUT)[:2])
    transpose = next(node for node in reversed(nodes) if text(node, NODE_OUTPUT) == scores_by_class)
    taps = []
    for source, output in zip((boxes, text(transpose, NODE_INPUT)), DECODED_OUTPUTS, strict=True):
        identity = encode(NODE_INPUT, source) + encode(NODE_OUTPUT, output) + encode(NODE_OP_TYPE, "Identity")
        taps += [encode(GRAPH_NODE, identity), encode(GRAPH_OUTPUT, encode(VALUE_NAME, output))]
    return taps
