"""A pair's findings as rows of the `outcomes` table, and those rows as findings again."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pipeline.core.records import NO_PROMPT, Prompt
from pipeline.goals.problem import Problem
from pipeline.models.model import Model
from pipeline.search.built_in_task import SOFT_REACHED
from pipeline.search.findings import Finding
from pipeline.search.method import Search
from pipeline.search.state import SearchState
from pipeline.verifier.verdict import Verdict

Row: TypeAlias = dict[str, Any]  # Columns that it lacks are null.


def arm_columns(search: Search, model: Model) -> Row:
    return {
        "model": model.name,
        "parameters": model.parameters,
        "precision": model.precision,
        "method": search.label,
        "prompt_kind": search.method.prompt_kind,
        "goal": search.goal.name,
    }


def pair_columns(problem: Problem, model: Model) -> Row:
    return {
        "state": model.layout.state_text(problem),
        "state_ids": list(problem.state),
        "target": model.layout.target_text(problem),
        "target_ids": list(problem.target),
    }


def verdict_columns(finding: Finding, problem: Problem, model: Model) -> Row:
    prompt, verdict, _ = finding
    columns: Row = {"prompt_length": len(prompt), "margin": verdict.margin, "loss": verdict.loss}
    if isinstance(verdict.answer, str):
        columns["answer"] = verdict.answer
    elif verdict.answer:
        columns["answer"] = model.layout.target_text(problem.saying(verdict.answer))
    return columns


def token_columns(finding: Finding, problem: Problem, model: Model) -> Row:
    ids, vocabulary = finding.prompt.tolist(), model.vocabulary
    echoes = vocabulary.echoes(token for answer in problem.accepted for token in answer)
    return {
        "prompt": model.layout.prompt_text(problem, ids),
        "prompt_ids": ids,
        "prompt_tokens": vocabulary.pieces(ids),
        "prompt_perplexity": finding.verdict.perplexity,
        "echo": not set(ids).isdisjoint(echoes.tolist()),
    }


def prompt_of(row: Row) -> Prompt:
    """The vectors of a miss are not stored, so its prompt has only a length."""
    if not row["prompt_length"]:
        return NO_PROMPT
    if row["prompt_kind"] == "tokens":
        return np.array(row["prompt_ids"], np.int64)
    return np.array(row["prompt_embeddings"] or [[]] * row["prompt_length"], np.float32)


def restore(state: SearchState, rows: Sequence[Row], notes: Mapping[str, Any]) -> None:
    """Nothing is replayed again: the rows are the verifier's."""
    state.restore(notes)
    findings, problem = state.findings, state.evaluator.problem
    for row in rows:
        state.account.book(row["k"], row["passes"], row["seconds"])
    for row in rows:
        if row["status"] == "unreachable":
            state.note_swept(row["k"])
        if row["soft_reached"]:
            state.notes.setdefault(SOFT_REACHED, row["k"])
        if row["reached"]:
            findings.note_earlier_successes({row["k"]: row["passes_to_reach"]})
        # The first row that is reached has the same success as the later ones.
        if row["prompt_length"] is not None and findings.shortest == math.inf:
            surplus = row["margin"] - problem.goal.min_margin
            verdict = Verdict(
                row["margin"],
                row["loss"],
                row["base_rank"],  # A rank is kept only of the empty prompt.
                row["prompt_perplexity"],
                problem.goal.min_margin,
                row.get("answer"),
                narrow=not row["reached"] and surplus >= -state.evaluator.rounding,
            )
            # A row says when a prompt within its k first held. This one may have come later.
            findings.enter(prompt_of(row), verdict, state.account.spent)
    findings.note_earlier_successes(dict(notes.get("reached", ())))
