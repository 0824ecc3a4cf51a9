"""The failures that the pipeline expects, each reported without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in what the user gave. The message names the place, the value and the fix."""


class RunError(RuntimeError):
    """The run cannot go on. What was committed is safe, and the same command resumes."""


class LoadError(RunError):
    """A worker cannot load a model. Another worker, or a later try, may."""


class ShortageError(RunError):
    """Memory is short for now. That says nothing about a pair, so its shard is tried again."""


class PairError(Exception):
    """One pair cannot be searched. It gets `error` rows, and its neighbours carry on."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of the choices, or all of them."""
    known = sorted(choices)
    if nearest := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(known)}."


def gist(error: BaseException) -> str:
    """The first line of another library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".: ") if lines else type(error).__name__
