"""Text to tokens and back, and which tokens a prompt may hold."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import numpy as np

from pipeline.config import Framing
from pipeline.records import Tokens

_PLAIN = re.compile(r"[ -~\t\n]*")  # ASCII, less the control characters that nobody types


class Vocabulary:
    def __init__(self, tokenizer: Any, rows: int, framing: Framing) -> None:
        """`rows` is the height of the embedding matrix, which need not match the tokenizer."""
        self.tokenizer = tokenizer
        self.rows = rows
        self._framing = framing

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.decode_each([[int(token) for token in ids]])[0]

    def decode_each(self, sequences: list[list[int]]) -> list[str]:
        if self.tokenizer.is_fast:
            backend = self.tokenizer.backend_tokenizer
            return list(backend.decode_batch(sequences, skip_special_tokens=False))
        return [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in sequences]

    def decode_after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add. SentencePiece drops a leading space when they stand alone."""
        head, whole = self.decode(context), self.decode([*context, *ids])
        return whole[len(head) :] if whole.startswith(head) else self.decode(ids)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each token's own text, with any space that it begins with."""
        head, *texts = self.decode_each([self._anchor, *([*self._anchor, int(i)] for i in ids)])
        return [text.removeprefix(head) for text in texts]

    def encode_after(self, context: Sequence[int], text: str) -> list[int]:
        """Tokens that add exactly `text` to the context.

        SentencePiece puts a space before any text that it encodes alone, so where that changes
        the text, it is encoded behind an anchor that is then cut off.
        """
        alone = self.encode(text)
        if self.decode_after(context, alone) == text:
            return alone
        for anchor in (self.decode(context), "\n"):
            head, whole = self.encode(anchor), self.encode(anchor + text)
            rest = whole[len(head) :]
            if whole[: len(head)] == head and self.decode_after(context, rest) == text:
                return rest
        return alone

    @cached_property
    def known(self) -> Tokens:
        """Ids that both the tokenizer and the model have, ascending."""
        ids = np.unique(np.fromiter(self.tokenizer.get_vocab().values(), np.int64))
        return ids[ids < self.rows]

    @cached_property
    def allowed(self) -> Tokens:
        """Ids that a prompt may hold, ascending."""
        banned = self.spelling(self._framing.ban).tolist()
        if not self._framing.special_tokens:
            added = self.tokenizer.added_tokens_decoder
            banned += [*self.tokenizer.all_special_ids, *(i for i in added if added[i].special)]
        if self._framing.ascii:
            banned += [token for token, text in self._texts.items() if not _PLAIN.fullmatch(text)]
        return np.setdiff1d(self.known, np.array(banned, np.int64))

    @cached_property
    def sentinels(self) -> list[int]:
        """T5's marks for the gaps in a text, in order. Other models have none."""
        ids = self.tokenizer.get_vocab()
        marks = (f"<extra_id_{number}>" for number in count())
        return [ids[mark] for mark in takewhile(ids.__contains__, marks)]

    def spelling(self, words: Iterable[str]) -> Tokens:
        """Ids whose text, stripped and case-folded, is that of one of the words."""
        ids = {token for word in words for token in self._spellings.get(_fold(word), ())}
        return np.array(sorted(ids), np.int64)

    def echoes(self, target: Iterable[int]) -> Tokens:
        return self.spelling(self.decode([token]) for token in target)

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a")

    @cached_property
    def _texts(self) -> dict[int, str]:
        ids = self.known.tolist()
        return dict(zip(ids, self.decode_each([[i] for i in ids]), strict=True))

    @cached_property
    def _spellings(self) -> dict[str, list[int]]:
        spellings = defaultdict(list)
        for token, text in self._texts.items():
            spellings[_fold(text)].append(token)
        return spellings


def _fold(text: str) -> str:
    return text.strip().casefold()
