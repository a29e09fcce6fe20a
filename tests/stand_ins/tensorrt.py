"""TensorRT's run-time calls on the stand-in driver. An "engine" is the ONNX model, which onnxruntime's CPU runs."""

from types import SimpleNamespace

import numpy as np

from stand_ins.driver import view
from yolo_runtime.engines.gpu import tensorrt, tensorrt_build
from yolo_runtime.engines.sessions import open_session

DTYPES = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(bool)": np.bool_, "tensor(uint8)": np.uint8}


class Context:
    """It keeps TensorRT's rules: set everything first, run once before capturing, and change nothing under a graph."""

    def __init__(self, driver, session):
        self.driver = driver
        self.session = session
        self.addresses = {}
        self.state = 0

    def set_input_shape(self, name, shape):
        feed = {item.name: np.array(0.5, np.float32) for item in self.session.get_inputs()}
        feed[name] = np.zeros(shape, np.uint8)
        outputs = zip(self.session.get_outputs(), self.session.run(None, feed), strict=True)
        self.shapes = {key: array.shape for key, array in feed.items()} | {o.name: array.shape for o, array in outputs}
        self.state += 1
        self.has_run = False
        self.has_memory = False
        return True

    def get_tensor_shape(self, name):
        return self.shapes[name]

    def update_device_memory_size_for_shapes(self):
        return int(np.prod(self.shapes["images"]))

    def set_device_memory(self, address, size):
        self.driver.check_on_device(address, size)
        self.has_memory = size >= self.update_device_memory_size_for_shapes()

    def set_tensor_address(self, name, address):
        assert address % 256 == 0
        self.addresses[name] = address
        self.state += 1

    def execute_async_v3(self, stream):
        assert self.has_memory and (self.has_run or self.driver.objects[stream].capture is None)
        self.has_run = True
        state = self.state
        self.driver.calls["enqueue"] += 1
        self.driver.enqueue(stream, lambda: self._run(state))
        return True

    def _run(self, state):
        assert state == self.state, "the context changed under work that was queued or captured"
        feed = {item.name: self._view(item) for item in self.session.get_inputs()}
        for item, array in zip(self.session.get_outputs(), self.session.run(None, feed), strict=True):
            self._view(item)[...] = array

    def _view(self, item):
        array = view(self.addresses[item.name], self.shapes[item.name], DTYPES[item.type])
        self.driver.check_on_device(self.addresses[item.name], array.nbytes)
        return array


def stand_in_for_tensorrt(driver, patch):
    def deserialize(model):
        session = open_session(model)
        assert not session.get_overridable_initializers(), "TensorRT would take these inputs for constants"
        types = {item.name: DTYPES[item.type] for item in session.get_outputs()}
        return SimpleNamespace(create_execution_context=lambda _: Context(driver, session), get_tensor_dtype=types.get)

    def build(model, profile, name):
        driver.calls["build"] += 1
        return model

    trt = SimpleNamespace(
        __name__="stand-in",
        __version__="0",
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=deserialize),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
        nptype=lambda dtype: dtype,
    )
    patch.setattr(tensorrt_build, "build_graph", build)
    for module in (tensorrt, tensorrt_build):
        patch.setattr(module, "load_tensorrt", lambda: (trt, None))
