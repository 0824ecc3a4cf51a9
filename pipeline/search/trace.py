"""The course of one pair's search: its best loss and margin at each length, against its passes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

MOST_POINTS = 32  # for one pair and length


class Point(NamedTuple):
    passes: float
    loss: float
    margin: float


class Trace:
    def __init__(self) -> None:
        self._points: dict[int, list[Point]] = defaultdict(list)

    def add(self, k: int, passes: float, loss: float, margin: float) -> None:
        points = self._points[k]
        if points:
            last = points[-1]
            if not (loss < last.loss or margin > last.margin):
                return
            loss, margin = min(last.loss, loss), max(last.margin, margin)
        elif not math.isfinite(loss):
            return
        points.append(Point(passes, loss, margin))
        if len(points) > MOST_POINTS:
            # Drops the point whose neighbours are closest on a logarithmic axis.
            inner = range(1, len(points) - 1)
            del points[min(inner, key=lambda i: points[i + 1].passes / points[i - 1].passes)]

    def add_replay(self, k: int, passes: float, loss: float, margin: float) -> None:
        """A replay's loss is not the method's objective, so it only ever opens a trace."""
        self.add(k, passes, math.inf if self._points[k] else loss, margin)

    def __iter__(self) -> Iterator[tuple[int, Point]]:
        return ((k, point) for k in sorted(self._points) for point in self._points[k])
