"""A curve that keeps its size however long the training is."""

from collections.abc import Iterable, Sequence

MOST_POINTS = 400


class Curve:
    """When it is full, neighbouring points are merged into their mean, and later ones are merged as they come."""

    def __init__(self, points: Iterable[Sequence[float]] = ()) -> None:
        self._points = [[float(x), float(y), 1.0] for x, y in points]  # each with its weight
        self._width = 0.0

    def add(self, x: float, y: float) -> None:
        if len(self._points) >= MOST_POINTS:
            points, self._points = self._points, []
            self._width = max(2 * self._width, 2 * (points[-1][0] - points[0][0]) / MOST_POINTS) or 1
            for point in points:
                self._put(*point)
        self._put(x, y, 1)

    def _put(self, x: float, y: float, weight: float) -> None:
        last = self._points[-1] if self._points else None
        if last and self._width and last[0] // self._width == x // self._width:
            share = weight / (last[2] + weight)
            last[:] = last[0] + (x - last[0]) * share, last[1] + (y - last[1]) * share, last[2] + weight
        else:
            self._points.append([x, y, weight])

    def cut(self, after: float) -> None:
        """A restart repeats what came after its checkpoint."""
        self._points = [point for point in self._points if point[0] <= after + 1e-6]

    def points(self) -> list[list[float]]:
        return [[round(x, 6), float(f"{y:.5g}")] for x, y, _ in self._points]
