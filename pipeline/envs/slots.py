"""Small reusable numbers for things whose own ids never repeat."""

import heapq
from collections.abc import Hashable


class Slots:
    """Numbers keys from 0. A key keeps its number until all its members have released it."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self._members: dict[Hashable, set[Hashable]] = {}
        self._free: list[int] = []

    def take(self, key: Hashable, member: Hashable = None) -> int:
        if key not in self.numbers:
            self.numbers[key] = heapq.heappop(self._free) if self._free else len(self.numbers)
            self._members[key] = set()
        self._members[key].add(member)
        return self.numbers[key]

    def release(self, key: Hashable, member: Hashable = None) -> None:
        self._members[key].discard(member)
        if not self._members[key]:
            del self._members[key]
            heapq.heappush(self._free, self.numbers.pop(key))
