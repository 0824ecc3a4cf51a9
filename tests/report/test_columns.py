from collections import Counter
from decimal import Decimal

import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from pipeline.report.by_column import pair_groups

QUARTERS = ["up to 3", "over 3, up to 6", "over 6, up to 9", "over 9"]
RELEASES = [f"2.{minor}" for minor in range(4, 14)]


@pytest.mark.parametrize(
    ("cells", "bands"),
    [
        (["10", "7", "007", "1.20", "1.2", ""], ["1.2", "1.20", "007", "7", "10", "(empty)"]),
        (RELEASES, sorted(RELEASES, key=float)),
        ([f"{n:03}" for n in range(12)], [f"{n:03}" for n in range(12)]),
        (["9007199254740993", "9007199254740992"], ["9007199254740992", "9007199254740993"]),
        ([f"{n:.2f}" for n in range(1, 13)], QUARTERS),
        ([*range(1, 13), None], [*QUARTERS, "(empty)"]),
        ([2.0, 0.5, float("nan")], ["0.5", "2", "(empty)"]),
        ([Decimal("1.10")], ["1.10"]),
        ([True, False], ["False", "True"]),
        ([None], ["(empty)"]),
    ],
    ids=range(10),
)
def test_values_keep_their_spelling_and_measurements_are_cut_at_quartiles(cells, bands):
    pairs = ds.dataset(pa.table({"pair_id": list(map(str, range(len(cells)))), "own": cells}))
    groups = pair_groups({"pairs": pairs, "outcomes": pairs}, "own").sort_by("place")
    assert list(Counter(groups["band"].to_pylist())) == bands
