"""What a loaded model can be trusted with, found by running a few short sequences through it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pipeline.core.errors import InputError, gist
from pipeline.engine.forward import Forward, agree, sample_batch, sample_problem
from pipeline.models.device import is_out_of_memory, upload
from pipeline.models.model import Model
from pipeline.verifier.replay import (
    Replay,
    batch_logits,
    generated_logits,
    target_positions,
    write_batch,
)

log = logging.getLogger(__name__)

# A batch's margin is trusted if it is further from 0 than so many times the most that the check saw
# a batch move any logit, and than so many rounding steps of the largest logit.
_TIMES_MEASURED, _ROUNDING_STEPS = 4, {4: 256, 2: 2}  # the latter by the bytes of a number
# A last digit can flip the rounding of an int8 activation, which a short check may not chance on.
_LEAST_INT8_BAND = 1.0
_SAME_IN_FP32 = 1e-4  # of the logits' spread, where the arithmetic should be the very same


@dataclass(frozen=True)
class Traits:
    # A batch's margin that is within this of 0 must be checked alone. It is infinite for a model
    # whose logits depend on its batch, or on later tokens.
    band: float
    vectors_fault: str | None = None  # why it cannot take a soft prompt
    gradient_fault: str | None = None

    @property
    def batches(self) -> bool:
        return math.isfinite(self.band)


def check_model(model: Model, forward: Forward) -> Traits:
    """Raises `InputError` for a model that cannot run at all."""
    tokens = np.random.default_rng(0).choice(model.vocabulary.known, 16)
    frame, ids = partial(sample_problem, model), tokens.tolist()
    claims = [Replay(frame(ids[:2], ids[2:4]), tokens[4:6])]
    claims.append(Replay(frame(ids[6:13], ids[13:14]), tokens[14:]))
    alone: list[Tensor] = []
    if fault := _fault(lambda: alone.extend(generated_logits(model, each) for each in claims)):
        raise InputError(f"{model.name} cannot generate text in {model.precision}: {fault}.")
    return Traits(
        _band(model, claims, torch.cat(alone)),
        _fault(lambda: _check_vectors(model, claims[1], alone[1])),
        _fault(lambda: _check_gradient(model, forward)),
    )


def _band(model: Model, claims: list[Replay], alone: Tensor) -> float:
    reads, batched = enumerate(target_positions(model, claim) for claim in claims), []
    fault = _fault(lambda: batched.append(batch_logits(model, claims, reads).float()))
    # These rotary positions are scaled by the longest sequence of a batch, once that is long.
    config = model.network.config.get_text_config()
    rotation = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if fault or rotation in ("longrope", "dynamic") or not agree(batched[0], alone, model):
        log.warning("%s runs one sequence at a time: a batch changes its logits.", model.name)
        return math.inf
    sound = batched[0].isfinite() & alone.isfinite()
    moved = float((batched[0] - alone).where(sound, 0).abs().max())
    kind = torch.finfo(model.network.get_input_embeddings().weight.dtype)
    step = kind.eps * float(alone.where(sound, 0).abs().max())
    least = _LEAST_INT8_BAND if model.precision == "int8" else 0.0
    return max(_TIMES_MEASURED * moved, _ROUNDING_STEPS.get(kind.bits // 8, 256) * step, least)


def _check_vectors(model: Model, claim: Replay, from_ids: Tensor) -> None:
    with torch.no_grad():
        vectors = model.network.get_input_embeddings()(upload(claim.prompt, model.device))
    copied = vectors.float().cpu().numpy()
    from_vectors = generated_logits(model, replace(claim, prompt=copied))
    if not agree(
        from_vectors, from_ids, model, _SAME_IN_FP32 if model.precision == "fp32" else None
    ):
        raise ValueError("vectors give other logits than the tokens that they copy")
    # Gemma 4 takes only vectors that are some token's.
    batch_logits(model, [replace(claim, prompt=copied / 2)], [(0, target_positions(model, claim))])


def pads_on_the_left(model: Model) -> bool:
    """Whether `generate` gives a sequence the same logits beside a longer one as alone."""
    ids = np.random.default_rng(0).choice(model.vocabulary.known, 12).tolist()
    short, long = (sample_problem(model, state, ids[:2]) for state in (ids[:3], ids[3:]))
    logits: list[Tensor] = []
    batches = [short], [short, long]
    fault = _fault(lambda: logits.extend(write_batch(model, each)[1][:1] for each in batches))
    return not fault and agree(logits[1], logits[0], model)


@torch.enable_grad()
def _check_gradient(model: Model, forward: Forward) -> None:
    batch = sample_batch(model)
    vectors = model.network.get_input_embeddings()(upload(batch.ids[batch.slots], model.device))
    vectors = vectors.float().requires_grad_()
    torch.autograd.grad(forward(batch, vectors)[:, 0].sum(), vectors)


def _fault(check: Callable[[], object]) -> str | None:
    try:
        check()
    except Exception as error:  # An architecture's own code may raise anything.
        if is_out_of_memory(error):
            raise
        return gist(error)
    return None
