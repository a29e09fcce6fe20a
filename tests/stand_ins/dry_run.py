"""Checks that run in the onnxruntime-gpu environment, on placeholder CUDA libraries and the stand-in driver.

    python -m stand_ins.dry_run NAME FILE

No kernel runs there, but "device" memory is real. So after each real replay, the CPU provider computes from the bound
input buffers into the bound output buffers, and the `Detector`'s answers can be compared with the CPU's.
"""

import json
import os
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from stand_ins.driver import DeviceTensor, Driver, view
from yolo_runtime import Detector, YoloError
from yolo_runtime.engines import hot_shapes
from yolo_runtime.engines.cpu.onnxruntime import CpuEngine
from yolo_runtime.engines.gpu import cuda
from yolo_runtime.engines.sessions import open_session
from yolo_runtime.metadata import DECODED_OUTPUTS, read_info

DRIVER = Driver().install("libcuda.so.1")
DRIVER.devices = 1
DRIVER.eager = True


def frame(seed, height=40, width=56):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def tensors(layout, address):
    return {name: view(address + layout.offsets[name], *layout.tensors[name]) for name in layout.tensors}


def compute_on_the_cpu(path):
    """Returns the set of threads that replayed."""
    session = open_session(path)
    threads = set()
    replay = cuda.Lane.replay

    def replay_and_compute(lane):
        threads.add(threading.get_ident())
        replay(lane)
        outputs = tensors(lane.outputs, lane.output_memory.address)
        arrays = session.run(list(outputs), tensors(lane.inputs, lane.input_memory.address))
        for output, array in zip(outputs.values(), arrays, strict=True):
            output[...] = array

    def run_whole(engine, request):
        """The `cpu` provider cuts the graph up, which rounds differently."""
        arrays = session.run(None, {"images": request.images()} | engine.thresholds(request.selection))
        outputs = dict(zip((output.name for output in session.get_outputs()), arrays, strict=True))
        return engine.finish(request, outputs, lambda index: [outputs[name][index] for name in DECODED_OUTPUTS])

    cuda.Lane.replay = replay_and_compute
    CpuEngine.run = run_whole
    return threads


def ignore_the_general_sessions_results():
    """They are garbage here, and only their shapes mean anything."""
    run = cuda.CudaEngine._run_general

    def run_and_ignore(engine, request, slot, frames):
        run(engine, request, slot, frames)
        return lambda: [engine.detections(one, np.zeros((0, 4)), np.zeros(0), np.zeros(0)) for one in request.frames]

    cuda.CudaEngine._run_general = run_and_ignore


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
            open_session(path, [cuda.cuda_provider(read_info(path).precision, 0, 64, capture=True)], options)
            nodes = onnx.load(options.optimized_model_filepath).graph.node
        graphs[str(shape)] = Counter(f"{node.domain}:{node.op_type}".lstrip(":") for node in nodes)
    return graphs


def loads(path):
    """Without the warm-up, as no convolution can run."""
    cuda.CudaEngine.run = lambda *_: None
    return Detector(path).provider


def trace(path):
    """Marks the last call on stderr, between the placeholder's lines, and returns what it asked of the driver."""
    detector = Detector(path, "cuda")
    compute_on_the_cpu(path)
    detector.warm(40, 56)
    before = DRIVER.calls.copy()
    print("@call", file=sys.stderr, flush=True)
    detector(frame(0), conf=0.45)
    print("@call end", file=sys.stderr, flush=True)
    return DRIVER.calls - before


def building(path):
    """Calls go on while a lane is being built, and move to it once it is ready."""
    detector = Detector(path, "cuda")
    replayed = compute_on_the_cpu(path)
    may_build = threading.Event()
    detector._engine._builder.submit(may_build.wait)
    for seed in range(2 * hot_shapes.REPEATS):
        detector(frame(seed), 0.45)
    answered_meanwhile = not replayed
    may_build.set()
    detector._engine._last_build.result()
    return [answered_meanwhile, same([detector(frame(0), 0.45)], [Detector(path, "cpu")(frame(0), 0.45)])]


def answers(path):
    gpu = Detector(path, "cuda")
    cpu = Detector(path, "cpu")
    threads = compute_on_the_cpu(path)
    frames = [frame(seed) for seed in range(12)]
    others = [frame(seed, 50, 30) for seed in range(3)]
    gpu.warm(40, 56)
    gpu.warm(50, 30, batch=3)
    expected = [cpu(one, 0.45) for one in frames]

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
    on_gpu = [DeviceTensor(DRIVER, one) for one in frames]
    gpu(DeviceTensor(DRIVER, frame(0, 9, 9)))  # a shape with no buffers of its own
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
        "dlpack": same([gpu(tensor, 0.45) for tensor in on_gpu], expected),
        "float dlpack": "uint8" in refused(lambda: gpu(DeviceTensor(DRIVER, frames[0].astype(np.float32)))),
        "second gpu": "no GPU 1" in refused(lambda: Detector(path, "cuda", device=1)),
        "no faults": not DRIVER.faults,
    }


if __name__ == "__main__":
    ignore_the_general_sessions_results()
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))), flush=True)
    os._exit(0)  # the placeholder libraries cannot take onnxruntime's shutdown
