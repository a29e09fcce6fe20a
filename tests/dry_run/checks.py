"""Checks that run in the onnxruntime-gpu environment, on placeholder CUDA libraries: `python checks.py NAME FILE`.

No kernel runs there, but "device" memory is real. So after each real replay, the CPU provider computes from the bound
input buffers into the bound output buffers, and the `Detector`'s answers can be compared with the CPU's.
"""

import ctypes
import json
import math
import os
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from yolo_runtime import Detector, YoloError
from yolo_runtime.engines import hot_shapes
from yolo_runtime.engines.gpu import cuda, slots
from yolo_runtime.engines.sessions import open_session, ort
from yolo_runtime.metadata import read_info


def frame(seed, height=40, width=56):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def device_view(block, name):
    shape, dtype = block.layout[name]
    memory = (ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize)).from_address(block.address(name))
    return np.frombuffer(memory, dtype).reshape(shape)


def compute_on_the_cpu(path):
    """Returns the set of threads that launched work."""
    session, threads, create = open_session(path), set(), slots.Slot.__init__

    class Replaying:
        def __init__(self, slot):
            self.slot, self.real = slot, slot.session

        def run_with_iobinding(self, binding, options):
            threads.add(threading.get_ident())
            self.real.run_with_iobinding(binding, options)
            feed = {name: device_view(self.slot.inputs, name) for name in self.slot.inputs.layout}
            for block in (self.slot.results, self.slot.candidates):
                for name, array in zip(block.layout, session.run(list(block.layout), feed), strict=True):
                    device_view(block, name)[...] = array

    def create_replaying(slot, *arguments, **options):
        create(slot, *arguments, **options)
        slot.session = Replaying(slot)

    slots.Slot.__init__ = create_replaying
    return threads


def same(found, expected):
    return all(
        len(a) == len(b) > 0 and (a.boxes == b.boxes).all() and (a.scores == b.scores).all()
        for a, b in zip(found, expected, strict=True)
    )


def placement(path):
    """The optimised graph's operators, for sessions built exactly as the engine builds them."""
    graphs = {}
    for shape in ((1, 720, 1280, 3), (3, 333, 250, 3)):
        with tempfile.TemporaryDirectory() as folder:
            options = cuda.fixed_shape_options(shape)
            options.optimized_model_filepath = f"{folder}/optimised.onnx"
            open_session(path, [cuda.cuda_provider(read_info(path), 0, 64, capture=True)], options)
            nodes = onnx.load(options.optimized_model_filepath).graph.node
        graphs[str(shape)] = Counter(f"{node.domain}:{node.op_type}".lstrip(":") for node in nodes)
    return {"provider": Detector(path).provider, "graphs": graphs}


def loads(path):
    return Detector(path, "cuda").provider


def trace(path):
    """Marks each call on stderr, between the placeholder's lines."""
    detector = Detector(path, "cuda")
    compute_on_the_cpu(path)
    for call in range(hot_shapes.REPEATS + 2):
        print(f"@call {call}", file=sys.stderr, flush=True)
        detector(frame(call), conf=0.45)
    print("@call end", file=sys.stderr, flush=True)
    return {}


def answers(path):
    gpu, cpu, threads = Detector(path, "cuda"), Detector(path, "cpu"), compute_on_the_cpu(path)
    frames, others = [frame(seed) for seed in range(12)], [frame(seed, 50, 30) for seed in range(3)]
    for _ in range(hot_shapes.REPEATS):
        gpu.batch([frames[0], *others])
    expected = [cpu(one, 0.45) for one in frames]

    class OnTheGpu:
        def __init__(self, array):
            self.value, self.streams = ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0), []

        def __dlpack_device__(self):
            return self.value.__dlpack_device__()

        def __dlpack__(self, stream=None):
            self.streams.append(stream)
            return self.value.__dlpack__()

    def reusing_one_buffer():
        buffer = np.empty_like(frames[0])
        for one in frames:
            buffer[...] = one
            yield buffer

    def refused(call):
        try:
            call()
        except YoloError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(8) as pool:
        streams = [pool.submit(lambda: list(gpu.stream(frames, 0.45))) for _ in range(4)]
        threaded = list(pool.map(lambda one: gpu(one, 0.45), frames))
    tensors = [OnTheGpu(one) for one in frames]
    gpu(OnTheGpu(frame(0, 9, 9)))  # a shape with no buffers of its own
    return {
        "different frames": same([gpu(one, 0.45) for one in frames], expected),
        "thresholds": same([gpu(frames[0], 0.48, 0.1)], [cpu(frames[0], 0.48, 0.1)]),
        "inexact frames": same([gpu(frames[1], 0.01, 0.1)], [cpu(frames[1], 0.01, 0.1)]),
        "inexact batches": same(gpu.batch(others, 0.01, 0.1), cpu.batch(others, 0.01, 0.1)),
        "mixed batches": same(
            gpu.batch([others[0], frames[2], *others[1:]], 0.45), cpu.batch([others[0], frames[2], *others[1:]], 0.45)
        ),
        "streams": same(list(gpu.stream(reusing_one_buffer(), 0.45)), expected),
        "threads": same(threaded, expected) and all(same(stream.result(), expected) for stream in streams),
        "one owner": len(threads) == 1 and threading.get_ident() not in threads,
        "dlpack": same([gpu(tensor, 0.45) for tensor in tensors], expected) and all(t.streams[0] for t in tensors),
        "float dlpack": "uint8" in refused(lambda: gpu(OnTheGpu(frames[0].astype(np.float32)))),
        "second gpu": "no GPU 1" in refused(lambda: Detector(path, "cuda", device=1)),
        "no tensorrt": "libnvinfer.so.10 is missing" in refused(lambda: Detector(path, "tensorrt")),
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))), flush=True)
    os._exit(0)  # the placeholder libraries cannot take onnxruntime's shutdown
