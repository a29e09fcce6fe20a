"""Enlarging the kernels of a CPU file's Winograd layers.

The file does this in its graph. Left to fold those nodes, a runtime holds each result in several copies, which takes
yolov3 four seconds and an extra gigabyte. So they are worked out here, and fed to the network as inputs, in place.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.engines.onnx_file import OnnxFile
from yolo_runtime.support.heap import release_mapped_pages

TAPS = 9


def enlarged_kernels(file: OnnxFile) -> dict[str, NDArray[Any]]:
    """By tensor name, each Reshape(Gemm(transform, Reshape(kernel))), where the kernel may be transposed first."""
    makers = file.makers()
    enlarged = {}
    for node in file.nodes:
        product = makers.get(node.inputs[0]) if node.op_type == "Reshape" else None
        if product is None or product.op_type != "Gemm" or file.raw_data(product.inputs[0]) is None:
            continue
        transform, taps = product.inputs
        source = makers[taps].inputs[0]
        kernel = file.floats(makers[source].inputs[0]).swapaxes(0, 1) if source in makers else file.floats(source)
        cells = file.floats(transform) @ np.array(kernel, order="C").reshape(-1, TAPS).T  # the copy is aligned
        enlarged[node.outputs[0]] = cells.reshape(-1, *kernel.shape[:2])
        release_mapped_pages(file.bytes)
    return enlarged
