"""From logits to how well each continuation fares, without leaving the device.

A continuation is one candidate prompt followed by one answer.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Floats
from pipeline.engine.sequences import Queries, Sequences
from pipeline.models.device import upload

# The columns of `measure`: the objective at the answer and at the prompt, the answer's
# log-likelihood, the least margin of its tokens, the model's first choice where it begins, and how
# many of its tokens are not the first choice.
FIT, FLUENCY, LIKELIHOOD, MARGIN, TOP_TOKEN, WRONG = range(6)
_DIVERGENCE = 2  # among the terms
_AMPLE_MARGIN = 1.0  # beyond which the margin loss asks no more of a position


def measure(logits: Tensor, queries: Queries, sequences: Sequences, opening_loss: Floats) -> Tensor:
    """[continuations, 6], from [reads, vocabulary] logits."""
    logits, device = logits.float(), logits.device
    shape, at_answer = sequences.contexts[queries.contexts], queries.offsets >= 0
    reads, labels = upload(np.stack([queries.reads, queries.labels]), device)
    totals = logits.logsumexp(1)
    top_two, top_tokens = (part.index_select(0, reads) for part in logits.topk(2))
    own, top_token = logits[reads, labels], top_tokens.select(1, 0)
    best, second = top_two.unbind(1)
    margin = own - torch.where(labels == top_token, second, best)
    shortfall = (upload(shape["min_margin"] + np.float32(_AMPLE_MARGIN), device) - margin).relu()
    terms = [totals[reads] - own, shortfall, _divergence(logits, totals, queries, sequences)]

    entries, filled = _by_continuation(queries.starts, len(at_answer))
    weights = upload(_weights(shape, at_answer)[entries] * filled[..., None, None], device)
    sums = (torch.stack(terms, 1)[upload(entries, device), :, None] * weights).sum((1, 2))
    first = np.flatnonzero(queries.offsets == 0)
    of_answer = upload(np.maximum(entries, first[:, None]), device)
    if (opens := opens_input(shape[first])).any():
        weight = opens * shape["fluency"][first] / shape["k"][first].clip(min=1)
        opening = (weight * opening_loss[queries.first_tokens]).astype(np.float32)
        sums[:, FLUENCY] += upload(opening, device)
    margins = margin[of_answer]
    wrong = ((margins <= 0) & upload(filled & at_answer[entries], device)).sum(1)
    return torch.column_stack([sums, margins.amin(1), top_token[of_answer[:, 0]], wrong])


def opens_input(shape: Any) -> Any:
    """Whether a prompt's likelihood is wanted, and no position predicts its first token."""
    return (shape["fluency"] > 0) & (shape["k"] > 0) & (shape["start"] == 0)


def _by_continuation(starts: Any, size: int) -> tuple[Any, Any]:
    """[continuations, most entries]: each one's entries, padded with its last, and which are."""
    ends = np.append(starts[1:], size)[:, None]
    entries = starts[:, None] + np.arange((ends[:, 0] - starts).max())
    return np.minimum(entries, ends - 1), entries < ends


def _weights(shape: Any, at_answer: Any) -> Floats:
    """[entries, 3, 3]: what each of the terms adds to the fit, the fluency and the likelihood."""
    weights = np.zeros((len(shape), 3, 3), np.float32)
    weights[np.arange(len(shape)), shape["term"], FIT] = at_answer / shape["target"]
    weights[:, 0, FLUENCY] = ~at_answer * shape["fluency"] / shape["k"].clip(min=1)
    weights[at_answer, 0, LIKELIHOOD] = -1
    return weights


def _divergence(logits: Tensor, totals: Tensor, queries: Queries, sequences: Sequences) -> Tensor:
    divergence = totals.new_zeros(len(queries.reads))
    wanted = (sequences.contexts["term"][queries.contexts] == _DIVERGENCE) & (queries.offsets >= 0)
    if not wanted.any():
        return divergence
    contexts, which = np.unique(queries.contexts[wanted], return_inverse=True)
    lengths = sequences.contexts["target"][contexts]
    places = [np.flatnonzero(wanted), queries.reads[wanted], queries.offsets[wanted]]
    places[2] += (lengths.cumsum() - lengths)[which]
    entries, reads, rows = upload(np.stack(places), logits.device)
    references: Any = [sequences.objectives[context].reference for context in contexts]
    theirs, ours = torch.cat(references)[rows], logits[reads] - totals[reads, None]
    return divergence.index_copy(0, entries, (theirs.xlogy(theirs) - theirs * ours).sum(1))
