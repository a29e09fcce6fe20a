"""Deciding which frame shapes earn buffers and a captured graph of their own."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
CAPACITY = 4
REPEATS, WINDOW = 3, 12  # a shape is hot once it has come this often within this many calls
IDLE_CALLS = 256


class HotShapes(Generic[T]):
    """A bounded cache. An entry is costly to build, so odd sizes never get one and busy entries are never evicted."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()  # with the call that last used each
        self._recent: deque[Hashable] = deque(maxlen=WINDOW)
        self._calls = 0

    def get(self, shape: Hashable, build: Callable[[], T]) -> T | None:
        self._calls += 1
        self._recent.append(shape)
        if shape in self._entries:
            entry = self._entries.pop(shape)[0]
        elif self._recent.count(shape) >= REPEATS and self._make_room():
            entry = build()
        else:
            return None
        self._entries[shape] = entry, self._calls
        return entry

    def _make_room(self) -> bool:
        if len(self._entries) == CAPACITY and self._calls - next(iter(self._entries.values()))[1] > IDLE_CALLS:
            self._entries.popitem(last=False)
        return len(self._entries) < CAPACITY
