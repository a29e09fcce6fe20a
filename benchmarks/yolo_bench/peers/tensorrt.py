"""A plain TensorRT engine of the network as a peer, inside the same captured graph as PyTorch's fit and decoding."""

import torch
from torch import Tensor

from yolo_bench.peers.pytorch import CapturedGraph
from yolo_bench.setup import Contender, Setup
from yolo_runtime.engines.gpu.tensorrt_build import load_tensorrt


def captured(setup: Setup) -> Contender:
    return CapturedGraph(setup, _Engine(setup))


class _Engine:
    def __init__(self, setup: Setup) -> None:
        trt, logger = load_tensorrt()
        self.runtime = trt.Runtime(logger)
        self.engine = self.runtime.deserialize_cuda_engine(setup.file("plain", ".engine").read_bytes())
        self.context = self.engine.create_execution_context()
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.tensors = {name: torch.empty(tuple(self.engine.get_tensor_shape(name)), device="cuda") for name in names}
        for name, tensor in self.tensors.items():
            self.context.set_tensor_address(name, tensor.data_ptr())

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        self.tensors["pixels"].copy_(pixels)
        if not self.context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT did not run the engine")
        return [tensor for name, tensor in self.tensors.items() if name != "pixels"]
