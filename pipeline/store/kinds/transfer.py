"""The table of `reach transfer`: an arm's shortest prompts, replayed under another model."""

from collections.abc import Hashable
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from pipeline.store.arm import Arm
from pipeline.store.kinds.kind import FollowUp
from pipeline.store.kinds.outcomes import OUTCOMES, schema_of
from pipeline.store.kinds.sql import STATE_KEY, estimated, with_interval

# A source with no pair to count still has its row, as does an arm that is stale.
_SIDES = "condition, source, source_precision, model, precision, method, goal"
_MATRIX = f"""
    WITH marked AS (
        SELECT *, (condition, model, precision, concat_ws(', ', source, source_precision, method))
            IN (SELECT condition, model, precision, method FROM internal.stale) AS stale
        FROM internal.transfer
    ), chosen AS (
        SELECT {_SIDES}, {STATE_KEY} AS state, holds::int AS value
        FROM marked WHERE needs_prompt AND error IS NULL AND NOT stale
    ), {estimated(_SIDES)}
    SELECT condition, source, source_precision, model, precision, method,
        coalesce(pairs, zero) AS pairs, coalesce(states, zero) AS states,
        coalesce(total, zero) AS held, total / pairs AS share, ends[1] AS share_low,
        ends[2] AS share_high, errors, goal
    FROM (SELECT {_SIDES}, count(error) AS errors, min(0) FILTER (NOT stale) AS zero
        FROM marked GROUP BY ALL)
    LEFT JOIN estimated USING ({_SIDES}) ORDER BY {_SIDES}"""
_SUMMARY = f"""
    SELECT source, source_precision AS "found in", method, model, precision, pairs, held,
        {with_interval("share")} AS share
    FROM transfer_matrix"""


class Transfer(FollowUp):
    def basis(self, source: ds.Dataset) -> set[Any]:
        return _prompts(source.filter(ds.field("reached") & (ds.field("prompt_length") > 0)))

    def changed(self, arm: Arm, rows: ds.Dataset, basis: set[Any], pairs: list[str]) -> set[str]:
        """The pairs whose shortest prompt is not the one that was replayed."""
        return {pair_id for pair_id, _ in basis ^ _prompts(rows)}

    def flags(self, arm: Arm) -> list[str]:
        return ["--model", arm.model, "--precision", arm.precision]

    def tie(self, arm: Arm) -> Hashable:
        """Its model is the one that replays. Its method names the arm that found the prompts."""
        return (
            arm.method if arm.table == self.name else f"{arm.model}, {arm.precision}, {arm.method}"
        )


def _prompts(rows: ds.Dataset) -> set[tuple[str, tuple[int, ...]]]:
    table = rows.to_table(["pair_id", "prompt_ids"])
    return set(zip(table[0].to_pylist(), map(tuple, table[1].to_pylist()), strict=True))


TRANSFER = Transfer(
    "transfer",
    schema_of(
        "source source_precision method model precision pair_id state state_ids target prompt "
        "prompt_ids needs_prompt holds margin claimed_margin replayed_as error goal",
        needs_prompt=pa.bool_(),
        holds=pa.bool_(),
        claimed_margin=pa.float64(),
    ),
    unit="prompts",
    command="reach transfer",
    views={"transfer_matrix": _MATRIX},
    summary=_SUMMARY,
    heading="Of the pairs that need a prompt on both sides, those whose prompt held (95% interval)",
    source=OUTCOMES,
)
