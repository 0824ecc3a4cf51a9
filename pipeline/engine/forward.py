"""Chooses the fastest forward that agrees with the model's own."""

import logging
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pipeline.core.errors import gist
from pipeline.core.records import Problem
from pipeline.engine.batch import Batch
from pipeline.engine.kernels import multiplies_bf16
from pipeline.engine.packed import PackedForward
from pipeline.engine.padded import EncoderDecoderForward, PaddedForward
from pipeline.engine.requests import Score
from pipeline.engine.sequences import Sequences
from pipeline.models.architectures import ARCHITECTURES
from pipeline.models.model import Model

# From a batch, and any vectors for its slots, to [reads, vocabulary] logits.
Forward: TypeAlias = Callable[[Batch, Tensor | None], Tensor]

log = logging.getLogger(__name__)

# How far logits may differ, as a share of their spread, through rounding alone.
_TOLERANCE = {"fp64": 0.01, "fp32": 0.01, "fp16": 0.15}
_COARSE_TOLERANCE, _SCREENING_TOLERANCE = 0.3, 0.03
_LEAST_WIDTH_TO_SCREEN = 512  # In a narrower model, products are too little of the time.


def plain_forward(model: Model) -> Forward:
    return PaddedForward(model.network) if model.causal else EncoderDecoderForward(model.network)


@torch.no_grad()
def choose_forward(model: Model) -> Forward:
    network, plain = model.network, plain_forward(model)
    stock = type(network).__module__.startswith("transformers.")
    if not stock or network.config.model_type not in ARCHITECTURES:
        return plain
    # The packed forward leans on the inside of Transformers, which any release may change.
    try:
        packed, batch = PackedForward(network), sample_batch(model)
        if agree(packed(batch, None), plain(batch, None), model):
            return packed
        reason = "its logits differ"
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        reason = gist(error)
    log.warning("%s takes the plain forward, as the fast one fails: %s.", model.name, reason)
    return plain


@torch.no_grad()
def screening_forward(model: Model, exact: Forward) -> Forward:
    """A quicker forward for choosing among candidates, where the hardware has one."""
    width = model.network.get_input_embeddings().weight.shape[1]
    on_cpu_in_fp32 = model.device.type == "cpu" and model.precision == "fp32"
    gains = on_cpu_in_fp32 and width >= _LEAST_WIDTH_TO_SCREEN and multiplies_bf16()
    if not gains or not isinstance(exact, PackedForward):
        return exact
    rough, batch = PackedForward(model.network, bf16=True), sample_batch(model)
    close = agree(rough(batch, None), exact(batch, None), model, _SCREENING_TOLERANCE)
    return rough if close else exact


def sample_problem(model: Model, state: list[int], target: list[int]) -> Problem:
    """With no chat template around it, which may be long and may not take any text."""
    if model.causal:
        return Problem((), tuple(state), tuple(target))
    return model.layout.frame(state, target)


def sample_batch(model: Model) -> Batch:
    """Rows of two lengths, two of which share a prefix."""
    prompts = np.random.default_rng(0).choice(model.vocabulary.known, (3, 4))
    prompts[1, :3] = prompts[0, :3]
    long, short = (sample_problem(model, [], [0] * length) for length in (2, 1))
    return Sequences([Score(long, prompts[:2]), Score(short, prompts[2:])]).batch(slice(3))


def agree(ours: Tensor, theirs: Tensor, model: Model, tolerance: float | None = None) -> bool:
    """Whether two sets of [reads, vocabulary] logits differ by no more than rounding."""
    ours, theirs = (each.float().nan_to_num(0, 0, 0) for each in (ours, theirs))
    tolerance = tolerance or _TOLERANCE.get(model.precision, _COARSE_TOLERANCE)
    return bool(((ours - theirs).std(1) <= tolerance * theirs.std(1)).all())
