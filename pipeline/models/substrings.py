"""Finds the tokens whose text contains, or lies within, another text."""

import re
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from pipeline.core.records import Tokens

_BETWEEN = "\ud800"  # half of a surrogate pair, which no token's text holds


class SubstringIndex:
    def __init__(self, ids_by_text: Mapping[str, tuple[int, ...]]) -> None:
        self._ids_by_text = ids_by_text
        texts = [text for text, ids in ids_by_text.items() for _ in ids]
        self._ids = np.array([token for ids in ids_by_text.values() for token in ids], np.int64)
        # One scan of all the texts, end to end, stands in for a loop over them.
        self._joined = _BETWEEN.join(texts)
        self._ends = np.cumsum([len(text) + 1 for text in texts])
        self._longest = max(map(len, texts), default=0)
        self.overlapping = lru_cache(maxsize=2**17)(self._overlapping)

    def _overlapping(self, text: str) -> Tokens:
        places = [found.start() for found in re.finditer(re.escape(text), self._joined)]
        containing = self._ids[np.searchsorted(self._ends, places, side="right")]
        parts = {
            text[start:end]
            for start in range(len(text))
            for end in range(start + 1, min(start + self._longest, len(text)) + 1)
        }
        within = [token for part in parts for token in self._ids_by_text.get(part, ())]
        return np.union1d(containing, np.array(within, np.int64))
