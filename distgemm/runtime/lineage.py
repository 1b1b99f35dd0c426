"""What a resident array was made of, so that its pieces can be made again if they are lost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distgemm.errors import DistgemmError, PiecesLost
from distgemm.storage import fingerprints
from distgemm.storage.operands import Operand, Source

MOST_DEPTH = 16  # freed results in a chain that are remembered, so that a loop's memory is flat


@dataclass(frozen=True)
class Lineage:
    redo: Callable[..., Any] | None = None  # takes an execution, the operands and the output
    sources: tuple[tuple[Source, str], ...] = ()  # each with the fingerprint that it had
    fingerprint: str = ""  # of the result, if it has one
    problem: str = "the chain of freed results that led to it is too long"

    @classmethod
    def of(
        cls,
        description: object,
        redo: Callable[..., Any],
        inputs: Sequence[Operand],
        check: Callable[[], None],
    ) -> "Lineage":
        """It keeps no large array alive."""
        sources = [source for operand in inputs if (source := operand.source())]
        if len(sources) < len(inputs):
            return cls(problem="it came from an operand that cannot be read again")
        prints = fingerprints.of_all(inputs, check)
        own = fingerprints.digest(description, prints) if all(prints) else ""
        return cls(redo, tuple(zip(sources, prints, strict=True)), own)

    @property
    def depth(self) -> int:
        return 1 + max((source.depth for source, _ in self.sources), default=0)

    def operands(self, check: Callable[[], None]) -> list[Operand]:
        """As they were. Raises PiecesLost with the reason if one is not."""
        if self.redo is None:
            raise PiecesLost(self.problem)
        found = []
        for source, fingerprint in self.sources:
            try:
                operand = source.recall()
                same = operand is not None and fingerprints.of(operand, check) == fingerprint
                how = "no longer exists" if operand is None else "has changed since"
            except (DistgemmError, OSError):
                check()
                operand, how = None, "has changed since, or no longer exists"
            if operand is None or not same:
                raise PiecesLost(f"an operand that it came from {how}")
            found.append(operand)
        return found
