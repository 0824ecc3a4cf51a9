"""From logits to the loss and the margin, with as little as possible leaving the device."""

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.requests import Scores
from pipeline.records import Floats

# The columns of a summary. The logit of each target follows them.
_TOTAL, _BEST, _SECOND, _CHOICE, _TARGETS = range(5)


def summarise(logits: Tensor, targets: Tensor) -> Tensor:
    """[reads, 4 + targets]: all that is needed to score any of the targets."""
    logits = logits.float()
    best, choice = logits.max(1, keepdim=True)
    second = logits.scatter(1, choice, -torch.inf).amax(1, keepdim=True)
    total = logits.logsumexp(1, keepdim=True)
    return torch.cat([total, best, second, choice.float(), logits.gather(1, targets)], dim=1)


def total_loss(summary: Tensor) -> Tensor:
    """The first target's cross-entropy, summed over all reads."""
    return (summary[:, _TOTAL] - summary[:, _TARGETS]).sum()


def scores(summary: Floats, target: int = 0) -> Scores:
    """Scores one target from a summary of shape [rows, target length, columns]."""
    own, best = summary[..., _TARGETS + target], summary[..., _BEST]
    with np.errstate(invalid="ignore"):
        loss = (summary[..., _TOTAL] - own).mean(1)
        margin = (own - np.where(own == best, summary[..., _SECOND], best)).min(1)
    sound = np.isfinite(loss)
    return Scores(
        loss=np.where(sound, loss, np.float32(np.inf)),
        margin=np.where(sound, margin, np.float32(-np.inf)),
        said=np.where(sound, summary[:, 0, _CHOICE], -1).astype(np.int64),
    )
