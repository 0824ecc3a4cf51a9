"""Takes a pair's search up where an earlier run left it: from its rows and its bookmark."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from pipeline.core.records import NO_PROMPT, Prompt
from pipeline.models.layout import Layout
from pipeline.search.outcomes import Row
from pipeline.search.prompts import key_of
from pipeline.search.state import SearchState
from pipeline.store.bookmarks import Bookmark, Depth
from pipeline.verifier.verdict import Verdict


def restore(
    state: SearchState, rows: Sequence[Row], bookmark: Bookmark, layout: Layout, retry_errors: bool
) -> None:
    """Nothing is replayed again: the rows are the verifier's."""
    for row in rows:
        _restore_row(state, row, layout)
    notes = bookmark.notes
    state.earlier, state.base_output = [c.passes for c in state.costs], rows[0].get("base_output")
    state.notes, state.cursor = deepcopy(notes.get("method", {})), notes.get("cursor", 0)
    state.swept = max(state.swept, notes.get("swept", 0))
    state.pruned = bookmark.final or "pruned" in notes
    for margin, *prompt in notes.get("closest", ()):
        state.closest[len(prompt)] = margin, np.array(prompt, np.int64)

    added = [k for k in state.ks[1:] if k not in bookmark.depth.lengths]
    missed = [k for k in added if state.status(k) == "not_found"]
    budget = state.config.budget_with(len(missed), state.spent, state.price)
    state.allow(max(budget, notes.get("budget", 0)))
    state.exhausted = bookmark.final and not missed
    state.due = bool(missed) or bookmark.is_behind(Depth(state.config.budget), retry_errors)
    if failed := [row for row in rows if row["status"] == "error"]:
        state.due, state.exhausted = retry_errors, False
        state.error = None if retry_errors else failed[0]["error"]
        state.error_from = failed[0]["k"]
    elif missed and not bookmark.is_behind(Depth(state.config.budget)):
        state.error_from = missed[0]  # such as that the new lengths do not fit the model


def bookmark_of(state: SearchState, earlier: Bookmark | None, *, unfinished: bool) -> Bookmark:
    statuses = [state.status(k) for k in state.ks]
    unpruned = not state.pruned and 1 < state.shortest < math.inf
    final = not (unfinished or unpruned) and (state.exhausted or "not_found" not in statuses[1:])
    missed = range(1, int(min(state.shortest, state.ks[-1] + 1)))
    closest = filter(None, map(state.closest_of_length, missed))
    notes = {
        "closest": [[round(m, 3), *p.tolist()] for m, p in closest if p.ndim == 1 and m < math.inf],
        "pruned": state.pruned and not final,
        "swept": state.swept,
        "cursor": state.cursor,
        "method": deepcopy(state.notes),
        "budget": unfinished and state.budget > state.config.depth.most_passes and state.budget,
    }
    before = earlier.depth.budget if earlier else 0
    depth = Depth(before if unfinished else state.config.budget, state.config.lengths)
    kept = {name: note for name, note in notes.items() if note}
    return Bookmark(depth, final, "error" in statuses, unfinished, kept)


def _restore_row(state: SearchState, row: Row, layout: Layout) -> None:
    cost, k = state.costs[bisect_left(state.ks, row["k"])], row["k"]
    cost.passes, cost.seconds = cost.passes + row["passes"], cost.seconds + row["seconds"]
    state.spent += row["passes"]
    if row["status"] == "unreachable":
        state.swept = k
    if row["soft_reached"]:
        state.shortest_soft = min(state.shortest_soft, k)
    if row["prompt_length"] is None:
        return
    if row["reached"]:
        state.reached_after[k] = row["passes_to_reach"]
    if row["prompt_length"] >= state.shortest:  # The row before it has the same success.
        return
    prompt, problem = _prompt_of(row), state.problem
    answer = row.get("answer")
    said = (a for a in problem.answers if layout.target_text(problem.saying(a)) == answer)
    verdict = Verdict(
        row["margin"],
        row["loss"],
        row["base_rank"],  # A rank is kept only of the empty prompt.
        row["prompt_perplexity"],
        problem.goal.min_margin,
        None if answer is None else next(said, None),
    )
    state.enter(prompt, verdict, row["passes_to_reach"])
    if row["reached"] and row["reached_as_text"] is not None:
        state.as_text[key_of(prompt)] = row["reached_as_text"]


def _prompt_of(row: Row) -> Prompt:
    if not row["prompt_length"]:
        return NO_PROMPT
    if row["prompt_kind"] == "tokens":
        return np.array(row["prompt_ids"], np.int64)
    return np.array(row["prompt_embeddings"] or [[]] * row["prompt_length"], np.float32)
