"""The bounded in-memory cache. Results of pure functions use `functools.lru_cache` instead."""

from __future__ import annotations

import _thread
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from jitcache.core.fork import after_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """A mapping that drops its least recently used items. It is safe in threads, and reading takes no lock.

    It holds at most `max_items` items, whose sizes add up to at most `max_bytes`. With `clear_on_fork`, a forked child
    starts empty, which is right for open files and connections. An instance lives as long as the process.
    """

    def __init__(self, max_items: int, *, max_bytes: float = float("inf"), clear_on_fork: bool = False) -> None:
        self.max_items, self.max_bytes = max_items, max_bytes
        self._clear_on_fork = clear_on_fork
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._bytes = 0
        self._writing = _thread.RLock()
        after_fork(self._reset_in_child)

    def _reset_in_child(self) -> None:
        self._writing = _thread.RLock()
        if self._clear_on_fork:
            self._items.clear()
        self._bytes = sum(size for _, size in self._items.values())  # The fork may have cut a write short.

    def get(self, key: K) -> V | None:
        """The value of `key`, which now counts as the most recently used, or None."""
        try:
            self._items.move_to_end(key)
            return self._items[key][0]
        except KeyError:
            return None

    def put(self, key: K, value: V, size: int = 0) -> V:
        """Store `value`, which takes `size` bytes, and return it."""
        with self._writing:
            self.discard(key)
            self._items[key] = (value, size)
            self._bytes += size
            while self._items and (len(self._items) > self.max_items or self._bytes > self.max_bytes):
                self._bytes -= self._items.popitem(last=False)[1][1]
        return value

    def discard(self, key: K) -> None:
        with self._writing:
            if item := self._items.pop(key, None):
                self._bytes -= item[1]

    def clear(self) -> None:
        with self._writing:
            self._items.clear()
            self._bytes = 0

    def items(self) -> list[tuple[K, V]]:
        """A copy of the items, most recently used first."""
        return [(key, value) for key, (value, _) in reversed(list(self._items.items()))]

    def __len__(self) -> int:
        return len(self._items)
