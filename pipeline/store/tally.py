"""The running totals of an arm's rows: enough for its curve, in constant memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

COLUMNS = ("k", "reached", "passes", "error", "text_id", "state_id")


@dataclass
class Tally:
    inputs: int = 0  # pairs; in other tables than `outcomes`, states or texts
    errors: int = 0  # inputs with an error row
    passes: float = 0.0
    reached: Counter[int] = field(default_factory=Counter)  # pairs, by k
    example_error: str | None = None

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        example = next(iter(table["error"].drop_null()[:1].to_pylist()), None)
        for name in {"text_id", "state_id"} & set(table.column_names):
            failing = table[name].filter(table["error"].is_valid())
            return cls(len(table[name].unique()), len(failing.unique()), example_error=example)
        lengths = table["k"].to_numpy()
        # A pair that fails has an error at k = 0 or, if it got further, at the first length.
        failed = Counter(lengths[table["error"].is_valid().to_numpy()].tolist())
        return cls(
            inputs=int((lengths == 0).sum()),
            errors=max(failed.values(), default=0),
            passes=pc.sum(table["passes"]).as_py() or 0.0,
            reached=Counter(lengths[table["reached"].to_numpy()].tolist()),
            example_error=example,
        )

    def add(self, other: "Tally") -> None:
        self.inputs += other.inputs
        self.errors += other.errors
        self.passes += other.passes
        self.reached += other.reached
        self.example_error = self.example_error or other.example_error
