"""An int8 file is laid out for onnxruntime's integer kernels. This lays it out for OpenVINO's, with less rounding.

OpenVINO computes a convolution, its activation and the rounding after that in one kernel, if nothing lies between.
"""

from yolo_runtime.engines.onnx_file import Node, OnnxFile

ACTIVATIONS = ("LeakyRelu", "Relu", "Clip")


def fuse_activations(file: OnnxFile) -> None:
    makers = file.makers()

    def before_rounding(name: str) -> Node | None:
        """The node whose output was quantised and dequantised to give this tensor."""
        node = makers.get(name)
        for op_type in ("DequantizeLinear", "QuantizeLinear"):
            node = makers.get(node.inputs[0]) if node and node.op_type == op_type else None
        return node

    pools = {}  # by the activation's output
    for activation in (node for node in file.nodes if node.op_type in ACTIVATIONS):
        source = before_rounding(activation.inputs[0])
        pool = source if source and source.op_type == "MaxPool" else None
        convolution = before_rounding(pool.inputs[0]) if pool else source
        readers = [node for node in file.nodes if activation.outputs[0] in node.inputs] if pool else []
        if convolution and convolution.op_type == "Conv" and all(n.op_type == "QuantizeLinear" for n in readers):
            activation.inputs[0] = convolution.outputs[0]
            if pool:
                pools[activation.outputs[0]] = pool

    nodes = []
    for node in file.nodes:  # a pool that came before an activation goes back to after its rounding
        nodes.append(node)
        rounding = makers.get(node.inputs[0]) if node.op_type == "DequantizeLinear" else None
        if rounding and rounding.op_type == "QuantizeLinear" and (pool := pools.get(rounding.inputs[0])):
            (pooled,) = node.outputs
            node.outputs = [f"{pooled}/unpooled"]
            nodes.append(Node("MaxPool", node.outputs, [pooled], pool.attributes))
    file.nodes = nodes
    file.forget_shapes()


def drop_spare_channels(file: OnnxFile, pixels: str) -> None:
    """onnxruntime wants the image in four channels, and the first kernel padded to match."""
    repeating = [node for node in file.nodes if node.op_type == "Gather" and node.inputs[0] == pixels]
    padding = [node for node in file.nodes if node.op_type == "Pad" and node.inputs[0].endswith(".kernel")]
    for node in repeating + padding:
        node.op_type = "Identity"
        node.inputs = node.inputs[:1]
        node.attributes = ()
