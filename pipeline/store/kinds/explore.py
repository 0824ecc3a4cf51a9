"""The table of `reach explore`, which has a row for each token that a state can reach."""

from collections.abc import Iterator

import pyarrow.dataset as ds

from pipeline.core.records import Claim
from pipeline.store.kinds.kind import TableKind, claim_of, rows_where


def _claims(rows: ds.Dataset, _misses: bool) -> Iterator[Claim]:
    for row in rows_where(rows, ds.field("margin") > 0):
        pair = {"target": row["token"], "target_ids": [row["token_id"]]}
        yield claim_of(row | pair | {"pair_id": f"{row['state_id']}-{row['token_id']}"})


EXPLORE = TableKind("explore", key="state_id", unit="states", claims=_claims)
