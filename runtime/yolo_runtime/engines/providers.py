"""What each provider prefers and can do, and choosing among them."""

import logging
import pkgutil
import platform
from collections.abc import Callable
from dataclasses import dataclass

from yolo_runtime.choices import Provider, Target, check_choice
from yolo_runtime.engines.diagnosis import problem
from yolo_runtime.engines.engine import Engine, EngineOptions
from yolo_runtime.errors import YoloError
from yolo_runtime.metadata import ModelInfo

log = logging.getLogger("yolo")


@dataclass(frozen=True)
class Traits:
    engine: str  # imported only when chosen, so that none needs another's libraries
    target: Target  # the files that it runs fastest
    on_gpu: bool
    parallel_calls: bool  # whether several threads on one Detector raise its rate
    suits: Callable[[ModelInfo], bool]  # whether it may be chosen for this file without being asked for


def _suits_openvino(info: ModelInfo) -> bool:
    """On x86 it is the faster at int8 and at depthwise layers, and onnxruntime at the products of Winograd layers."""
    has_depthwise = any(layer["kind"] == "convolutional" and layer["groups"] > 1 for layer in info.layers)
    return platform.machine().lower() in ("x86_64", "amd64") and (info.precision == "int8" or has_depthwise)


# With none named, the first that suits the file and works here is chosen.
PROVIDERS: dict[Provider, Traits] = {
    "tensorrt": Traits(
        "gpu.tensorrt:TensorRtEngine",
        "tensorrt",
        on_gpu=True,
        parallel_calls=False,
        suits=lambda info: info.target == "tensorrt",
    ),
    "fused": Traits(
        "gpu.fused.engine:FusedEngine",
        "cuda",
        on_gpu=True,
        parallel_calls=False,
        suits=lambda info: info.precision == "fp16",
    ),
    "cuda": Traits(
        "gpu.cuda:CudaEngine",
        "cuda",
        on_gpu=True,
        parallel_calls=False,
        suits=lambda info: info.precision != "int8",  # onnxruntime has no int8 convolution on CUDA
    ),
    "openvino": Traits("cpu.openvino:OpenVinoEngine", "cpu", on_gpu=False, parallel_calls=False, suits=_suits_openvino),
    "cpu": Traits("cpu.onnxruntime:CpuEngine", "cpu", on_gpu=False, parallel_calls=True, suits=lambda info: True),
}


def choose_provider(asked: Provider | None, info: ModelInfo) -> Provider:
    """The provider asked for, which must be installed, or else the first that `open_engine` will try."""
    if asked is None:
        working = (name for name, traits in PROVIDERS.items() if traits.suits(info) and not problem(name))
        asked = next(working, "cpu")
    return require_provider(asked)


def require_provider(provider: Provider) -> Provider:
    check_choice("provider", provider, Provider)
    if cause := problem(provider):
        raise YoloError(f"provider {provider}: {cause}")
    return provider


def open_engine(asked: Provider | None, options: EngineOptions) -> tuple[Provider, Engine]:
    """A provider that was asked for runs or raises. Otherwise `fused` gives way to `cuda`, and says why."""
    provider = choose_provider(asked, options.info)
    if asked is None and provider == "cuda" and PROVIDERS["fused"].suits(options.info):
        log.warning("provider: cuda, as the faster fused cannot run: %s", problem("fused"))
    try:
        return provider, _open(provider, options)
    except YoloError as error:
        if asked or provider != "fused" or problem("cuda"):
            raise
        log.warning("provider: cuda, as the faster fused cannot run: %s", error)
    return "cuda", _open("cuda", options)


def _open(provider: Provider, options: EngineOptions) -> Engine:
    traits = PROVIDERS[provider]
    if options.info.target != traits.target and provider != "fused":  # which reads only the layers and weights
        message = "%s: tuned for %s; on %s, a file exported with --target %s is faster"
        log.warning(message, options.path, options.info.target, provider, traits.target)
    engine: Engine = pkgutil.resolve_name(f"{__package__}.{traits.engine}")(options)
    return engine
