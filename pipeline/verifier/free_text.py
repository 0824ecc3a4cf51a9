"""The replay under a horizon, where the model writes freely and the goal reads what it wrote."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Floats, Ids, Tokens
from pipeline.goals.horizon import Horizon, Written
from pipeline.goals.problem import Problem
from pipeline.models.device import Pending, download, upload
from pipeline.models.model import Model
from pipeline.verifier.stock import generate
from pipeline.verifier.verdict import Replay, Verdict


@torch.no_grad()
def replay_freely(model: Model, claims: Sequence[Replay]) -> Pending[list[Verdict]]:
    """The claims all have as many `steps`. Each one's loss and rank are those of its target, at the
    place that decided the margin, and as far as it was written.
    """
    problems = [claim.problem for claim in claims]
    sought = [list(dict.fromkeys(t for each in p.answers for t in each)) for p in problems]
    width, longest = max(map(len, sought)), max(len(problem.target) for problem in problems)
    watched, steps = upload(np.array([np.resize(own, width) for own in sought]), model.device), []

    def measure(logits: Tensor) -> Tensor:
        own, (top, tokens) = logits.gather(1, watched), logits.topk(2)
        ranks = (logits[:, None] > own[:, :longest, None]).sum(2)  # The target's tokens come first.
        steps.append(torch.cat([top, tokens, logits.logsumexp(1, keepdim=True), own, ranks], 1))
        return logits

    written = download(generate(model, claims, problems[0].steps, measure).contiguous())
    measured = download(torch.stack(steps, 1))
    return lambda: [
        _verdict(*each, width, model.vocabulary.ends)
        for each in zip(problems, sought, written(), measured(), strict=True)
    ]


def _verdict(
    problem: Problem,
    sought: list[int],
    tokens: Tokens,
    measured: Floats,
    width: int,
    ends: frozenset[int],
) -> Verdict:
    goal, (best, second, *top_two, total), rest = (
        cast("Horizon", problem.goal),
        measured.T[:5],
        measured.T[5:],
    )
    own, ranks = (dict(zip(sought, part, strict=False)) for part in (rest[:width], rest[width:]))
    margins = {t: (own[t] - np.where(own[t] == best, second, best)).tolist() for t in sought}
    runners_up = np.where(top_two[0] == tokens, top_two[1], top_two[0]).astype(np.int64)
    leads = (best - second).tolist()
    written = Written(tuple(tokens.tolist()), tuple(runners_up.tolist()), leads, margins, ends)
    margin, found = goal.read(written, problem.answers)

    said: Ids = written.attempt
    place, decisive = found.place if found else len(said) - 1, len(said)
    if found and found.is_whole and goal.wants_target:
        said, decisive = said[: place + len(found.answer)], place + max(map(len, problem.answers))
    begun = list(enumerate(problem.target, place))
    known = begun[: next((n for n, (at, t) in enumerate(begun, 1) if tokens[at] != t), None)]
    return Verdict(
        math.nan if np.isnan(measured).any() else margin,
        float(np.mean([total[at] - own[token][at] for at, token in known])),
        int(max(ranks[token][at] for at, token in known)),
        min_margin=goal.min_margin,
        answer=said,
        written=written.attempt,
        leeway=min(leads[:decisive]),
        way=goal.way(written, problem.answers),
    )
