"""Every kind of table, by its name."""

from functools import cache

from pipeline.store.arm import Arm
from pipeline.store.kinds.calibration import CALIBRATION
from pipeline.store.kinds.explore import EXPLORE
from pipeline.store.kinds.kind import TableKind
from pipeline.store.kinds.outcomes import OUTCOMES, TRACES
from pipeline.store.kinds.transfer import TRANSFER
from pipeline.store.kinds.universal import UNIVERSAL

KINDS = {kind.name: kind for kind in (OUTCOMES, TRACES, UNIVERSAL, CALIBRATION, TRANSFER, EXPLORE)}


@cache
def kind_named(name: str) -> TableKind:
    """Any table that is not listed is a probe's, with rows for each of its texts."""
    return KINDS.get(name) or TableKind(name, key="text_id", unit="texts")


def kind_of(arm: Arm) -> TableKind:
    return kind_named(arm.table)
