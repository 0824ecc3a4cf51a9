"""What a search has found: the prompts that it replayed, its closest misses, and its trace."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pipeline.core.records import Prompt
from pipeline.search.prompts import PromptKey, key_of
from pipeline.verifier.verdict import Verdict

MOST_POINTS = 32  # for one pair and length


class Finding(NamedTuple):
    prompt: Prompt
    verdict: Verdict
    spent: float  # by the search, when it was first replayed


class Findings:
    """A narrow success counts here like any other. `SearchState.confirm` decides it."""

    def __init__(self) -> None:
        self.shortest = math.inf  # the length of the shortest success
        self._replayed: dict[PromptKey, Finding] = {}
        self._scored: dict[int, tuple[float, Prompt]] = {}  # by length: a surplus, and its prompt
        self._reached_earlier: dict[int, float] = {}  # passes, by the length of an earlier success

    def get(self, prompt: Prompt) -> Finding | None:
        return self._replayed.get(key_of(prompt))

    def enter(self, prompt: Prompt, verdict: Verdict, spent: float) -> None:
        self._replayed[key_of(prompt)] = Finding(prompt.copy(), verdict, spent)
        self._find_shortest()

    def forget(self, prompt: Prompt) -> None:
        del self._replayed[key_of(prompt)]
        self._find_shortest()

    def replace_successes(self, finding: Finding) -> None:
        self._reached_earlier = self.passes_to_reach()
        for each in self._successes():
            self.forget(each.prompt)
        self.enter(*finding)

    def withdraw(self, prompt: Prompt) -> None:
        """Takes back a stored success, and with it the passes that the earlier ones took."""
        self.forget(prompt)
        self._reached_earlier = {}

    def note_score(self, prompt: Prompt, surplus: float) -> None:
        if surplus > self._scored.get(len(prompt), (-math.inf,))[0]:
            self._scored[len(prompt)] = surplus, prompt.copy()

    def note_earlier_successes(self, passes_by_length: Mapping[int, float]) -> None:
        self._reached_earlier |= passes_by_length

    def best(self, k: float = math.inf) -> Finding | None:
        """The shortest success within `k`, or else the closest miss that was replayed."""

        def merit(finding: Finding) -> tuple[float, float]:
            brevity = -len(finding.prompt) if finding.verdict.reached else -math.inf
            return brevity, finding.verdict.margin

        within = (each for each in self._replayed.values() if len(each.prompt) <= k)
        return max(within, key=merit, default=None)

    @property
    def narrow_success(self) -> Finding | None:
        """The success that would be stored, if a batch's rounding may have made it one."""
        best = self.best() if self.shortest < math.inf else None
        return best if best and best.verdict.narrow else None

    def closest(self, k: int) -> tuple[float, Prompt] | None:
        """Of just `k` tokens, replayed or not, after its surplus. A stored miss has no vectors."""
        replayed = [(each.verdict.surplus, each.prompt) for each in self._replayed.values()]
        whole = [e for e in (*replayed, *self._scored.values()) if len(e[1]) == k and e[1].size]
        return max(whole, key=lambda each: each[0], default=None)

    def closest_scored(self, lengths: Iterable[int]) -> tuple[float, Prompt] | None:
        scored = filter(None, map(self._scored.get, lengths))
        return max(scored, key=lambda each: each[0], default=None)

    def passes_to_reach(self) -> dict[int, float]:
        """For each length that a success has had, what was spent when one first held."""
        passes = dict(self._reached_earlier)
        for each in self._successes():
            passes[len(each.prompt)] = min(each.spent, passes.get(len(each.prompt), math.inf))
        return passes

    def confirmed(self) -> "Findings":
        """Without any success that is yet to be confirmed, for the rows of a running search."""
        copy = Findings()
        copy._replayed, copy._scored = dict(self._replayed), self._scored
        copy._reached_earlier, copy.shortest = self._reached_earlier, self.shortest
        while narrow := copy.narrow_success:
            copy.forget(narrow.prompt)
        return copy

    def _successes(self) -> list[Finding]:
        return [each for each in self._replayed.values() if each.verdict.reached]

    def _find_shortest(self) -> None:
        self.shortest = min((len(each.prompt) for each in self._successes()), default=math.inf)


class Point(NamedTuple):
    passes: float
    loss: float
    margin: float


class Trace:
    """The course of a search: its best loss and margin at each length, against its passes."""

    def __init__(self) -> None:
        self._points: dict[int, list[Point]] = defaultdict(list)

    def add(self, k: int, passes: float, loss: float, margin: float) -> None:
        points = self._points[k]
        if points:
            last = points[-1]
            if not (loss < last.loss or margin > last.margin):
                return
            loss, margin = min(last.loss, loss), max(last.margin, margin)
        elif not math.isfinite(loss):
            return
        points.append(Point(passes, loss, margin))
        if len(points) > MOST_POINTS:
            # Drops the point whose neighbours are closest on a logarithmic axis.
            inner = range(1, len(points) - 1)
            del points[min(inner, key=lambda i: points[i + 1].passes / points[i - 1].passes)]

    def add_replay(self, k: int, passes: float, loss: float, margin: float) -> None:
        """A replay's loss is not the method's objective, so it only ever opens a trace."""
        self.add(k, passes, math.inf if self._points[k] else loss, margin)

    def __iter__(self) -> Iterator[tuple[int, Point]]:
        return ((k, point) for k in sorted(self._points) for point in self._points[k])
