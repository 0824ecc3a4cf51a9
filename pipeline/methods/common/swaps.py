"""Candidates that differ from a prompt in one token."""

import numpy as np

from pipeline.core.records import Tokens


def swapped(prompt: Tokens, positions: Tokens, tokens: Tokens) -> Tokens:
    """[candidates, k]: the prompt, with one token replaced in each row."""
    return np.where(np.arange(len(prompt)) == positions[:, None], tokens[:, None], prompt)


def random_swaps(rng: np.random.Generator, prompt: Tokens, options: Tokens, count: int) -> Tokens:
    """Candidates that each take one of the `options` [k, top] at one position, with no repeats."""
    picks = rng.choice(options.size, min(count, options.size), replace=False)
    return swapped(prompt, picks // options.shape[1], options.ravel()[picks])
