"""A kernel launch as data, before its memory has addresses."""

from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 1024
WARPS = 4
POINTER_TYPES = {"float16": "*fp16", "float32": "*fp32", "int8": "*i8", "int32": "*i32", "int64": "*i64"}
HEADER = -1  # this buffer and the next outlast a plan, whose own are counted from 0
WEIGHTS = -2


class Pointer(NamedTuple):
    buffer: int
    offset: int  # in bytes
    dtype: str


Argument = Pointer | int | float
Constants = tuple[tuple[str, int | str], ...]


class Variant(NamedTuple):
    """All that a compiled kernel depends on, besides the GPU."""

    kernel: str
    types: tuple[str, ...]
    constants: Constants
    stages: int  # of software pipelining


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    arguments: Sequence[Argument]
    constants: dict[str, int | str]
    stages: int = 1

    @property
    def variant(self) -> Variant:
        return Variant(self.kernel, tuple(map(_type, self.arguments)), tuple(self.constants.items()), self.stages)


def round_up(value: int, multiple: int) -> int:
    return blocks(value, multiple) * multiple


def blocks(count: int, size: int) -> int:
    """How many blocks of `size` it takes to hold `count`."""
    return -(-count // size)


def share_memory(launches: Sequence[Launch], sizes: Sequence[int]) -> tuple[dict[int, int], int]:
    """Each buffer's offset in one block, and the block's size. A buffer's room is reused after its last launch."""
    used = [[a.buffer for a in launch.arguments if isinstance(a, Pointer) and a.buffer >= 0] for launch in launches]
    last_use = {buffer: step for step, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # the start, the end and the last use
    total = 0
    for step, buffers in enumerate(used):
        live = [span for span in live if span[2] >= step]
        for buffer in buffers:
            if buffer not in offsets:
                size = round_up(sizes[buffer], ALIGNMENT)
                offsets[buffer] = _first_gap(live, size)
                live.append((offsets[buffer], offsets[buffer] + size, last_use[buffer]))
                total = max(total, offsets[buffer] + size)
    return offsets, total


def _first_gap(live: Sequence[tuple[int, int, int]], size: int) -> int:
    position = 0
    for start, end, _ in sorted(live):
        if start - position >= size:
            break
        position = end
    return position


def _type(argument: Argument) -> str:
    if isinstance(argument, Pointer):
        return POINTER_TYPES[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i32"
