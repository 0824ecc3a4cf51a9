"""A finished search as rows of the `outcomes` table."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from pipeline.core.errors import PairError
from pipeline.core.records import Pair, Problem, is_soft
from pipeline.models.model import Model
from pipeline.search.method import Search
from pipeline.search.prompts import key_of
from pipeline.search.state import Finding, SearchState

Row: TypeAlias = dict[str, Any]  # Columns that it lacks are null.


def arm_columns(search: Search, model: Model) -> Row:
    return {
        "model": model.name,
        "parameters": model.parameters,
        "precision": model.precision,
        "method": search.label,
        "prompt_kind": search.method.prompt_kind,
        "goal": search.config.goal.goal_name,
    }


def pair_columns(problem: Problem, model: Model) -> Row:
    return {
        "state": model.layout.state_text(problem),
        "state_ids": list(problem.state),
        "target": model.layout.target_text(problem),
        "target_ids": list(problem.target),
    }


def outcome_rows(state: SearchState, model: Model, *, projects: bool) -> Iterator[Row]:
    base = state.base
    shared = pair_columns(state.problem, model) | {
        "base_rank": base.rank if base else None,
        "base_loss": base.loss if base else None,
        "base_output": state.base_output,
    }
    shown, columns = None, {}
    for k, cost in zip(state.ks, state.costs, strict=True):
        status = state.status(k)
        row = shared | {"k": k, "status": status, "reached": status == "reached"}
        row |= {"passes": cost.passes, "seconds": cost.seconds}
        row["error"] = state.error if status == "error" else None
        if all(len(finding.prompt) > k for finding in state.findings.values()):
            yield row
            continue
        row["passes_to_reach"] = state.passes_to_reach(k)
        if projects:
            row["soft_reached"] = state.shortest == 0 or state.shortest_soft <= k
        if (finding := state.best(k)) is not shown:
            shown, columns = finding, _prompt_columns(state, finding, model)
            if finding.verdict.reached and is_soft(finding.prompt):
                row["prompt_embeddings"] = finding.prompt.tolist()  # on its first row alone
        yield row | columns


def error_rows(
    pair: Pair, lengths: tuple[int, ...], error: PairError, stored: Sequence[Row] = ()
) -> list[Row]:
    """For a pair that could not be put to the model. What its `stored` rows cost still counts."""
    costs = {row["k"]: {name: row[name] for name in ("passes", "seconds")} for row in stored}
    failed = {"status": "error", "reached": False, "passes": 0.0, "seconds": 0.0}
    return [
        vars(pair) | failed | costs.get(k, {}) | {"k": k, "error": str(error)}
        for k in (0, *lengths)
    ]


def _prompt_columns(state: SearchState, finding: Finding, model: Model) -> Row:
    prompt, verdict, problem = finding.prompt, finding.verdict, state.problem
    columns: Row = {"prompt_length": len(prompt), "margin": verdict.margin, "loss": verdict.loss}
    kind = problem.goal.kind
    if verdict.answer and (kind == "among" or (kind == "any_of" and verdict.reached)):
        columns["answer"] = model.layout.target_text(problem.saying(verdict.answer))
    if state.prompt_kind == "embeddings":
        return columns
    ids, vocabulary = prompt.tolist(), model.vocabulary
    echoes = vocabulary.echoes(token for answer in problem.accepted for token in answer)
    return columns | {
        "prompt": vocabulary.decode(ids),
        "prompt_ids": ids,
        "prompt_tokens": vocabulary.pieces(ids),
        "prompt_perplexity": verdict.perplexity,
        "echo": not set(ids).isdisjoint(echoes.tolist()),
        # Null only on the row of an unfinished search, which has yet to try it.
        "reached_as_text": verdict.reached and state.as_text.get(key_of(prompt)),
    }
