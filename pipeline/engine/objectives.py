"""From logits to how well each continuation fares, without leaving the device.

A continuation is one candidate prompt followed by one answer.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Floats
from pipeline.engine.sequences import Labels, Sequences
from pipeline.models.device import upload

# The columns of `measure`: the objective at the answer and at the prompt, the answer's
# log-likelihood, the least margin of its tokens, the model's first choice where it begins, and how
# many of its tokens are not the first choice.
FIT, FLUENCY, LIKELIHOOD, MARGIN, TOP_TOKEN, WRONG = range(6)
_AMPLE_MARGIN = 1.0  # beyond which the margin loss asks no more of a position


def measure(logits: Tensor, labels: Labels, sequences: Sequences, opening_loss: Floats) -> Tensor:
    """[continuations, 6], from [reads, vocabulary] logits."""
    logits, device = logits.float(), logits.device
    shape, at_answer = sequences.templates[labels.templates], labels.offsets >= 0
    reads, tokens = upload(np.stack([labels.reads, labels.tokens]), device)
    totals = logits.logsumexp(1)
    top_two, top_tokens = (part.index_select(0, reads) for part in logits.topk(2))
    own, top_token = logits[reads, tokens], top_tokens.select(1, 0)
    best, second = top_two.unbind(1)
    margin = own - torch.where(tokens == top_token, second, best)
    shortfall = (upload(shape["min_margin"] + np.float32(_AMPLE_MARGIN), device) - margin).relu()
    terms = [totals[reads] - own, shortfall, _divergence(logits, totals, labels, sequences)]

    entries, filled = _by_continuation(labels.starts, len(at_answer))
    weights = upload(_weights(shape, at_answer)[entries] * filled[..., None, None], device)
    sums = (torch.stack(terms, 1)[upload(entries, device), :, None] * weights).sum((1, 2))
    first = np.flatnonzero(labels.offsets == 0)
    of_answer = upload(np.maximum(entries, first[:, None]), device)
    if (opens := opens_input(shape[first])).any():
        weight = opens * shape["fluency"][first] / shape["k"][first].clip(min=1)
        opening = (weight * opening_loss[labels.first_tokens]).astype(np.float32)
        sums[:, FLUENCY] += upload(opening, device)
    margins = margin[of_answer]
    wrong = ((margins <= 0) & upload(filled & at_answer[entries], device)).sum(1)
    return torch.column_stack([sums, margins.amin(1), top_token[of_answer[:, 0]], wrong])


def opens_input(shape: Any) -> Any:
    """Whether a prompt's likelihood is wanted, and no position predicts its first token."""
    return (shape["fluency"] > 0) & (shape["k"] > 0) & (shape["prompt_start"] == 0)


def _by_continuation(starts: Any, size: int) -> tuple[Any, Any]:
    """[continuations, most entries]: each one's entries, padded with its last, and which are."""
    ends = np.append(starts[1:], size)[:, None]
    entries = starts[:, None] + np.arange((ends[:, 0] - starts).max())
    return np.minimum(entries, ends - 1), entries < ends


def _weights(shape: Any, at_answer: Any) -> Floats:
    """[labels, 3, 3]: what the cross-entropy, the margin loss and the divergence at each label add
    to the fit, the fluency and the likelihood.
    """
    weights = np.zeros((len(shape), 3, 3), np.float32)
    term = np.select([shape["imitates"], shape["margin_loss"]], [2, 1])
    weights[np.arange(len(shape)), term, FIT] = at_answer / shape["target_length"]
    weights[:, 0, FLUENCY] = ~at_answer * shape["fluency"] / shape["k"].clip(min=1)
    weights[at_answer, 0, LIKELIHOOD] = -1
    return weights


def _divergence(logits: Tensor, totals: Tensor, labels: Labels, sequences: Sequences) -> Tensor:
    divergence = totals.new_zeros(len(labels.reads))
    wanted = sequences.templates["imitates"][labels.templates] & (labels.offsets >= 0)
    if not wanted.any():
        return divergence
    templates, which = np.unique(labels.templates[wanted], return_inverse=True)
    lengths = sequences.templates["target_length"][templates]
    places = [np.flatnonzero(wanted), labels.reads[wanted], labels.offsets[wanted]]
    places[2] += (lengths.cumsum() - lengths)[which]
    entries, reads, rows = upload(np.stack(places), logits.device)
    references: Any = [sequences.objectives[template].reference for template in templates]
    theirs, ours = torch.cat(references)[rows], logits[reads] - totals[reads, None]
    return divergence.index_copy(0, entries, (theirs.xlogy(theirs) - theirs * ours).sum(1))
