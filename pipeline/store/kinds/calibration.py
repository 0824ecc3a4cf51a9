"""The table of `reach calibrate`: the outcomes of a sweep, on a sample of a study's states."""

from pipeline.store.kinds.kind import TableKind
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.sql import with_interval

_SUMMARY = f"""
    SELECT model, precision, method, k, states, known, missed,
        {with_interval("rate")} AS "miss rate", format('{{:.1f}}%', 100 * epsilon) AS "ε found",
        {with_interval("true_epsilon")} AS "true ε"
    FROM miss_rate"""

CALIBRATION = TableKind(
    "calibration",
    OUTCOMES.schema,
    command="`reach calibrate`",
    has_outcomes=True,
    claims=OUTCOMES.claims,
    summary=_SUMMARY,
    heading="Of the pairs `known` to need a prompt and to have one, those missed (95% interval)",
    source=OUTCOMES,
)
