"""What is still due, from what was asked and what is stored. Nothing here reads or writes.

The rules of deepening: an arm keeps every length that has a stored row, and never lowers the budget
of a step that ended. A length is searched if it is new, if it is missed and the budget has risen or
its search was cut off, or if it has an error and errors are retried. New lengths get their even
share of the budget even where that is spent.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

COLUMNS = ("k", "reached", "prompt_length", "passes", "error")  # of the rows that `work_due` reads


@dataclass(frozen=True)
class Depth:
    """What is asked of every input."""

    budget: int | None = None  # None is no limit
    lengths: tuple[int, ...] = ()

    @property
    def most_passes(self) -> float:
        return math.inf if self.budget is None else self.budget


@dataclass(frozen=True)
class Bookmark:
    """How far the work on one input has come, which its rows alone do not say."""

    depth: Depth  # the lengths of its rows, and the most budget under which a search of it ended
    final: bool = True  # No larger budget could improve its rows.
    failed: bool = False  # Some of its rows have an error that another try may mend.
    unfinished: bool = False  # It was saved in the middle of its search.
    old_texts: bool = False  # An earlier release wrote its rows. See `legacy`.
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False)  # to go on from

    def without_notes(self) -> "Bookmark":
        return replace(self, notes={}) if self.notes else self


class Due(NamedTuple):
    """With no budget, the input is not searched, and only gets rows for its new lengths."""

    lengths: tuple[int, ...]  # that it misses, and is to be searched at
    budget: float  # the most that it may have spent in all, afterwards

    def noted(self, asked: Depth) -> dict[str, Any]:
        """For the bookmark of an unfinished search."""
        return {"lengths": self.lengths, "budget": self.budget > asked.most_passes and self.budget}


def work_due(
    asked: Depth,
    bookmark: Bookmark | None,
    retry_errors: bool = False,
    rows: Sequence[Mapping[str, Any]] = (),
    closing: float = 0.0,
) -> Due | None:
    """None if the input's rows are up to date, which its bookmark alone decides.

    `rows` are its stored ones, and `closing` is the passes that the end of a search takes.
    """
    if bookmark is None:
        return Due(asked.lengths, asked.most_passes)
    new = set(asked.lengths).difference(bookmark.depth.lengths)
    raised = not bookmark.final and bookmark.depth.most_passes < asked.most_passes
    retried = bookmark.failed and retry_errors
    if not (new or raised or retried or bookmark.unfinished):
        return None

    shortest = min((row["prompt_length"] for row in rows if row["reached"]), default=math.inf)
    missed = [k for k in asked.lengths if k < shortest]
    failed = {row["k"] for row in rows if row["error"]}
    cut_off = bookmark.notes.get("lengths", missed) if bookmark.unfinished else ()
    lengths = tuple(
        k for k in missed if k in new or k in cut_off or (retried if k in failed else raised)
    )
    if not (lengths or raised or retried or bookmark.unfinished):
        return Due((), 0)
    budget = max(asked.most_passes, bookmark.notes.get("budget", 0))
    if added := len(new.intersection(missed)):
        share = asked.most_passes * added / len(asked.lengths)
        budget = max(budget, sum(row["passes"] for row in rows) + share + closing)
    return Due(lengths, budget)


def bookmark_after(
    asked: Depth, earlier: Bookmark | None, *, final: bool, failed: bool, unfinished: bool
) -> Bookmark:
    """A search that has not ended has not had the budget that is asked."""
    had = [earlier.depth if earlier else Depth(0), *[asked] * (not unfinished)]
    budget = max(had, key=lambda depth: depth.most_passes).budget
    return Bookmark(Depth(budget, asked.lengths), final and not unfinished, failed, unfinished)


def deepened(asked: Depth, bookmarks: Collection[Bookmark], ended: Depth | None) -> Depth:
    """What an arm with these bookmarks is asked for. `ended` is its last step, if that is done.

    Otherwise the step can be taken back, as far as the least budget that an open search has had.
    """
    had = [b.depth for b in bookmarks if not (b.final or b.failed) and b.depth.budget != 0]
    least = ended or min(had, key=lambda depth: depth.most_passes, default=asked)
    lengths = {k for depth in (asked, *(b.depth for b in bookmarks)) for k in depth.lengths}
    return Depth(max(asked, least, key=lambda d: d.most_passes).budget, tuple(sorted(lengths)))
