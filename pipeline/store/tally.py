"""The running totals of an arm's rows: enough for its curve, in constant memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

COLUMNS = ["k", "reached", "passes", "error"]


@dataclass
class Tally:
    pairs: int = 0
    errors: int = 0  # pairs with an error row
    passes: float = 0.0
    reached: Counter[int] = field(default_factory=Counter)  # by k
    example_error: str | None = None

    @classmethod
    def of(cls, outcomes: pa.Table) -> Self:
        lengths = outcomes["k"].to_numpy()
        # A pair that fails has an error at k = 0 or, if it got further, at the first length.
        failed = Counter(lengths[outcomes["error"].is_valid().to_numpy()].tolist())
        return cls(
            pairs=int((lengths == 0).sum()),
            errors=max(failed.values(), default=0),
            passes=pc.sum(outcomes["passes"]).as_py() or 0.0,
            reached=Counter(lengths[outcomes["reached"].to_numpy()].tolist()),
            example_error=next(iter(outcomes["error"].drop_null()[:1].to_pylist()), None),
        )

    def add(self, other: "Tally") -> None:
        self.pairs += other.pairs
        self.errors += other.errors
        self.passes += other.passes
        self.reached += other.reached
        self.example_error = self.example_error or other.example_error
