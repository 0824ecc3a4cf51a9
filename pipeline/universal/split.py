"""Which pairs a universal prompt is found on, and which it is only tested on."""

import hashlib
from collections.abc import Sequence

from pipeline.core.errors import InputError
from pipeline.core.records import Pair


def split_by_state(
    pairs: Sequence[Pair], holdout: float, seed: int
) -> tuple[list[Pair], list[Pair]]:
    """The pairs to train on, in a random order, and those to test on. No state is in both."""

    def lot(of: object) -> bytes:
        return hashlib.sha256(f"{seed}:{of!r}".encode()).digest()

    lots = [lot(pair.state or pair.state_ids or pair.cells or pair.pair_id) for pair in pairs]
    states = sorted(set(lots))
    if holdout and len(states) < 2:
        raise InputError(
            "holdout: all pairs have one state, so none can be held out. Add pairs with other "
            "states, or give --holdout 0."
        )
    held = set(states[: min(max(round(holdout * len(states)), holdout > 0), len(states) - 1)])
    train = [pair for pair, own in zip(pairs, lots, strict=True) if own not in held]
    test = [pair for pair, own in zip(pairs, lots, strict=True) if own in held]
    return sorted(train, key=lambda pair: lot(pair.pair_id)), test
