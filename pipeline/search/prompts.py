"""The tokens that one pair's prompts may hold, and sets of prompts."""

from functools import cached_property
from itertools import filterfalse, islice
from typing import Any, TypeAlias

import numpy as np

from pipeline.core.records import NO_PROMPT, Prompt, Tokens

PromptKey: TypeAlias = tuple[tuple[int, ...], bytes]

SWEEP_CHUNK = 1024
_SPARE_STEP = 32  # Pairs whose `spare` is the same share a look-up.


class AllowedTokens:
    """Those of the study, less a few that one pair alone may not use. Nothing here is as large as
    the vocabulary, unless `ids` is asked for.
    """

    def __init__(self, of_study: Tokens, banned: Tokens = NO_PROMPT) -> None:
        self.of_study = of_study
        self.banned = np.unique(banned[_within(of_study, banned)]) if len(banned) else banned

    def __len__(self) -> int:
        return len(self.of_study) - len(self.banned)

    @cached_property
    def ids(self) -> Tokens:
        return self._at(np.arange(len(self))) if len(self.banned) else self.of_study

    @property
    def spare(self) -> int:
        """How many more of the study's tokens to rank, so that enough are left after the bans."""
        return -(-len(self.banned) // _SPARE_STEP) * _SPARE_STEP

    def contain(self, tokens: Tokens) -> Any:
        allowed = _within(self.of_study, tokens)
        return allowed & ~_within(self.banned, tokens) if len(self.banned) else allowed

    def checked(self, prompts: Any, longest: int) -> Tokens:
        """A method may be a user's own, and must not get round the study's limits."""
        tokens = np.asarray(prompts)
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size:
            given = f"{tokens.dtype} of shape {list(tokens.shape)}"
            raise ValueError(f"prompts are token ids of shape [candidates, k], not {given}")
        if tokens.shape[1] > longest:
            raise ValueError(f"a prompt of {tokens.shape[1]} tokens is longer than task.lengths")
        if not (allowed := self.contain(tokens)).all():
            raise ValueError(f"the token {tokens[~allowed][0]} is not in task.allowed")
        return tokens.astype(np.int64, copy=False)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Tokens:
        return self._at(rng.integers(len(self), size=shape))

    def first(self, ranked: Tokens, top: int) -> Tokens:
        """Along the last axis of ranked tokens of the study, the first that are not banned."""
        if not len(self.banned):
            return ranked
        banned_last = np.argsort(_within(self.banned, ranked), kind="stable")
        return np.take_along_axis(ranked, banned_last[..., : min(top, len(self))], axis=-1)

    def _at(self, places: Tokens) -> Tokens:
        gaps = self.of_study.searchsorted(self.banned) - np.arange(len(self.banned))
        tokens: Tokens = self.of_study[places + gaps.searchsorted(places, "right")]
        return tokens


class TriedPrompts:
    """Remembers prompts of one length. Its loops run in C, as there may be many."""

    def __init__(self) -> None:
        self._seen: set[bytes] = set()

    def new_rows(self, prompts: Tokens, most: int | None = None) -> list[int]:
        """Of the first prompts that are new, which from now on are not."""
        row_bytes = f"V{8 * prompts.shape[1]}"
        keys = np.ascontiguousarray(prompts, np.int64).view(row_bytes).ravel().tolist()
        rows = dict(zip(keys, range(len(keys)), strict=True))
        new = list(islice(filterfalse(self._seen.__contains__, rows), most))
        self._seen.update(new)
        return list(map(rows.__getitem__, new))


def numbered_prompts(tokens: Tokens, k: int, start: int, most: int) -> Tokens:
    numbers = np.arange(start, min(start + most, len(tokens) ** k))
    return tokens[np.stack(np.unravel_index(numbers, (len(tokens),) * k), axis=1)]


def key_of(prompt: Prompt) -> PromptKey:
    return prompt.shape, prompt.tobytes()


def _within(ascending: Tokens, tokens: Tokens) -> Any:
    if not len(ascending):
        return np.zeros(tokens.shape, bool)
    return ascending.take(ascending.searchsorted(tokens), mode="clip") == tokens


def swapped(prompt: Tokens, positions: Tokens, tokens: Tokens) -> Tokens:
    """[candidates, k]: the prompt, with one token replaced in each row."""
    return np.where(np.arange(len(prompt)) == positions[:, None], tokens[:, None], prompt)


def random_swaps(rng: np.random.Generator, prompt: Tokens, options: Tokens, count: int) -> Tokens:
    """Candidates that each take one of the `options` [k, top] at one position, with no repeats."""
    picks = rng.choice(options.size, min(count, options.size), replace=False)
    return swapped(prompt, picks // options.shape[1], options.ravel()[picks])
