"""The input of one forward."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.core.records import Tokens


@dataclass(frozen=True)
class Batch:
    """It is padded on the right, which a causal model cannot see."""

    ids: Tokens  # [rows, length]
    filled: NDArray[np.bool_]  # [rows, length], false on padding
    slots: NDArray[np.bool_]  # [rows, length], true at the prompt, where vectors may stand in
    read: NDArray[np.bool_]  # [rows, length], true where logits are wanted
    decoded: Tokens  # [rows], how many of each row's last tokens go to a separate decoder
    opening: tuple[int, ...] = ()  # stands before every row; only the packed forward takes one

    @classmethod
    def of_one(cls, tokens: tuple[int, ...]) -> "Batch":
        """One row, with no prompt, that is read at its end."""
        columns = np.arange(len(tokens))[None]
        last = columns == len(tokens) - 1
        return cls(np.array([tokens]), columns >= 0, columns < 0, last, np.zeros(1, np.int64))
