"""Chooses the fastest forward that agrees with the model's own."""

import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.batch import Batch, Block
from pipeline.engine.packed import ANATOMIES, PackedForward
from pipeline.engine.padded import PaddedForward
from pipeline.errors import gist
from pipeline.models.causal import CausalModel

Forward: TypeAlias = Callable[[Batch, Tensor | None], Tensor]

log = logging.getLogger(__name__)

# How far logits may differ, as a share of their spread, through rounding alone.
_TOLERANCE = {"fp32": 0.01, "fp16": 0.15, "bf16": 0.3, "int8": 0.3}


def choose_forward(model: CausalModel) -> Forward:
    network = model.network
    plain = PaddedForward(network)
    stock = type(network).__module__.startswith("transformers.")
    if not stock or network.config.model_type not in ANATOMIES:
        return plain
    # The packed forward leans on the inside of Transformers, which any release may change.
    try:
        packed = PackedForward(network)
        if _difference(packed, plain, model.vocabulary.allowed) <= _TOLERANCE[model.precision]:
            return packed
        reason = "its logits differ"
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        reason = gist(error)
    log.warning("%s takes the plain forward, as the fast one fails: %s.", model.name, reason)
    return plain


@torch.no_grad()
def _difference(packed: Forward, plain: Forward, allowed: Any) -> float:
    ids = np.random.default_rng(0).choice(allowed, (3, 6))
    ids[1, :3] = ids[0, :3]
    batch = Batch.of([Block(ids[:2], ids[:2, :1]), Block(ids[2:, :4], ids[:1, :1])])
    ours, theirs = (forward(batch, None).float().log_softmax(1) for forward in (packed, plain))
    return float((ours - theirs).std(1).mean() / theirs.std(1).mean())
