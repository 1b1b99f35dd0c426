"""Which of a job's written tiles can be recorded in its journal."""

import threading
from collections.abc import Iterable

from distgemm.core.geometry import Box, Shape, round_up
from distgemm.planning.plan import Plan


class TileProgress:
    """The tiles of a plan that have been written, and those that are complete.

    A tile is identified by its part of the sum and its number in that part's tiling. An output such
    as a Zarr array stores a chunk only once all of it is there. So a written tile is complete only
    when every tile that shares a chunk with it has been written too.
    """

    def __init__(self, plan: Plan) -> None:
        self.tilings = [part.schedule.grid.tiling for part in plan.parts]
        self.complete: list[set[int]] = [set() for _ in self.tilings]  # tile numbers, by part
        self.chunk_shape: Shape | None = None  # of the output, if it is stored in chunks
        self._written: list[set[int]] = [set() for _ in self.tilings]  # and not yet complete
        self._reported: list[tuple[int, Iterable[Box]]] = []  # since the last `take_completed`
        self._lock = threading.Lock()

    @property
    def complete_count(self) -> int:
        return sum(map(len, self.complete))

    def complete_boxes(self, part: int) -> Iterable[Box]:
        return map(self.tilings[part].box, self.complete[part])

    def add_written(self, part: int, boxes: Iterable[Box]) -> None:
        """Note that these tiles have been written. Any thread may call this."""
        with self._lock:
            self._reported.append((part, boxes))

    def take_completed(self) -> list[tuple[int, list[int]]]:
        """Return the tiles completed since the last call, as pairs of a part and tile numbers."""
        with self._lock:
            reported, self._reported = self._reported, []
        candidates: list[set[int]] = [set() for _ in self.tilings]
        for part, boxes in reported:
            for box in boxes:
                self._written[part].add(number := self.tilings[part].number(box))
                candidates[part] |= self._sharing_chunks(part, number)
        completed = []
        for part, (written, complete) in enumerate(zip(self._written, self.complete, strict=True)):
            numbers = [
                number
                for number in (candidates[part] & written) - complete
                if all(n in written or n in complete for n in self._sharing_chunks(part, number))
            ]
            complete.update(numbers)
            written -= complete & candidates[part]
            if numbers:
                completed.append((part, sorted(numbers)))
        return completed

    def _sharing_chunks(self, part: int, number: int) -> set[int]:
        """Return the tiles that touch any of the chunks that this one does, itself included."""
        tiling, edges = self.tilings[part], self.chunk_shape
        if edges is None:
            return {number}
        whole_chunks = tuple(
            range(span.start - span.start % edge, min(length, round_up(span.stop, edge)))
            for span, edge, length in zip(tiling.box(number), edges, tiling.shape, strict=True)
        )
        return {tile.number for tile in tiling.intersections(whole_chunks)}
