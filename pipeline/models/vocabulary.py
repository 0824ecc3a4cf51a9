"""Text to tokens and back, and which tokens a prompt may hold."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.errors import PairError
from pipeline.records import Pair, Problem, Tokens


class Vocabulary:
    def __init__(
        self, tokenizer: Any, rows: int, *, bos: bool | None = None, special_tokens: bool = False
    ) -> None:
        """`rows` is the height of the embedding matrix, which need not match the tokenizer."""
        self.tokenizer = tokenizer
        self.rows = rows
        self.start = self._start(bos)
        self._special_tokens = special_tokens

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

    def pose(self, pair: Pair) -> Problem:
        state = pair.state_ids or self.encode(pair.state or "")
        target = pair.target_ids or self._encode_after(state, pair.target or "")
        for side, ids in (("state", state), ("target", target)):
            if not ids:
                raise PairError(f"The {side} has no tokens under this tokenizer.")
            if max(ids) >= self.rows:
                raise PairError(f"The {side} holds token {max(ids)}, which the model lacks.")
        return Problem(self.start, tuple(state), tuple(target))

    def retype(self, problem: Problem, prompt: Sequence[int]) -> Problem:
        """The problem with the prompt typed into its state, so that the two tokenize as one."""
        typed = self.encode(self.decode([*prompt, *problem.after]))
        return Problem(problem.before, tuple(typed), problem.target)

    @cached_property
    def known(self) -> Tokens:
        """Ids that both the tokenizer and the model have, ascending."""
        ids = np.unique(np.fromiter(self.tokenizer.get_vocab().values(), np.int64))
        return ids[ids < self.rows]

    @cached_property
    def allowed(self) -> Tokens:
        """Ids that a prompt may hold, ascending."""
        if self._special_tokens:
            return self.known
        added = self.tokenizer.added_tokens_decoder
        special = [*self.tokenizer.all_special_ids, *(i for i in added if added[i].special)]
        return np.setdiff1d(self.known, np.array(special, np.int64))

    def echoes(self, target: Iterable[int]) -> Tokens:
        """Ids whose text, stripped and case-folded, is that of one of the target's tokens."""
        ids = {i for token in target for i in self._spellings.get(_fold(self.decode([token])), ())}
        return np.array(sorted(ids), np.int64)

    @cached_property
    def _spellings(self) -> dict[str, list[int]]:
        spellings = defaultdict(list)
        ids = self.known.tolist()
        for token, text in zip(ids, self.decode_each([[i] for i in ids]), strict=True):
            spellings[_fold(text)].append(token)
        return spellings

    def _start(self, wanted: bool | None) -> tuple[int, ...]:
        bos = self.tokenizer.bos_token_id
        if wanted is None:
            wanted = self.tokenizer.encode("a")[:1] == [bos]
        return (bos,) if wanted and bos is not None else ()

    def _encode_after(self, state: list[int], text: str) -> list[int]:
        """Tokens that add exactly `text` to the state.

        SentencePiece puts a space before any text that it encodes alone, so where that changes
        the text, it is encoded behind an anchor that is then cut off.
        """
        alone = self.encode(text)
        if self.decode_after(state, alone) == text:
            return alone
        for anchor in (self.decode(state), "\n"):
            head, whole = self.encode(anchor), self.encode(anchor + text)
            rest = whole[len(head) :]
            if whole[: len(head)] == head and self.decode_after(state, rest) == text:
                return rest
        return alone


def _fold(text: str) -> str:
    return text.strip().casefold()
