"""The table of `reach calibrate`: the outcomes of a sweep, on a sample of a study's states."""

from collections.abc import Hashable, Iterable
from typing import Any

import pyarrow.dataset as ds

from pipeline.store.arm import Arm
from pipeline.store.kinds.kind import FollowUp
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.sql import with_interval

_SUMMARY = f"""
    SELECT model, precision, method, k, states, known, missed,
        {with_interval("rate")} AS "miss rate", format('{{:.1f}}%', 100 * epsilon) AS "ε found",
        {with_interval("true_epsilon")} AS "true ε"
    FROM miss_rate"""


class Calibration(FollowUp):
    def basis(self, source: ds.Dataset) -> set[Any]:
        searched = (ds.field("k") == 0) & (ds.field("prompt_kind") == "tokens")
        return set(source.to_table(["pair_id"], filter=searched)[0].to_pylist())

    def changed(self, arm: Arm, rows: ds.Dataset, basis: set[Any], pairs: list[str]) -> set[str]:
        """The pairs that none of its samples could have drawn."""
        return basis.difference(pairs[: max(sample.rows for sample in arm.samples)])

    def flags(self, arm: Arm) -> list[str]:
        states = [sample.states for sample in arm.samples if sample.state is None][-1]
        return ["--model", arm.model, "--states", str(states)]

    def tie(self, arm: Arm) -> Hashable:
        return arm.model


def strata_ends(arms: Iterable[Arm]) -> list[int]:
    """The rows that part a study's pairs by which exact answers each had a chance to get."""
    ends = set()
    for arm in arms:
        ends |= {sample.rows for sample in arm.samples}
        if arm.method_name == "exhaustive" and arm.additions:
            ends.add(arm.inputs)
    return sorted(ends)


CALIBRATION = Calibration(
    "calibration",
    OUTCOMES.schema,
    command="reach calibrate",
    has_outcomes=True,
    claims=OUTCOMES.claims,
    summary=_SUMMARY,
    heading="Of the pairs `known` to need a prompt and to have one, those missed (95% interval)",
    source=OUTCOMES,
)
