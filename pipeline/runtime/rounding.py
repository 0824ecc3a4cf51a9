"""How far rounding moves a loaded model's margins, measured on a few short sequences.

The same arithmetic in another order gives other last digits. To see what those do to a margin, the
stock model is run twice: as it is, and with the last digit of every layer's output jittered. This
is stochastic arithmetic (Vignes' CESTAC method). It needs no second implementation, so it can tell
whether a batch or the fast forward differs by rounding, or by a fault.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Ids
from pipeline.engine.requests import Score
from pipeline.goals.problem import Problem
from pipeline.models.device import is_out_of_memory, upload
from pipeline.models.model import Model
from pipeline.verifier.replay import target_logits
from pipeline.verifier.verdict import Replay

# Ordinary text, since the size of a model's logits depends on what it reads.
_TEXT = (
    "The river runs south from the hills, past the old mill and under two stone bridges, before it "
    "meets the sea. In 1887 the town built a harbour there, and for many years most of its people "
    "worked on the boats. When the railway came, they began to send fish and apples to the city. "
    "She said that she had never seen so much snow in April, and that the school would have to "
    "close for the rest of the week. The first album was released a year later, and it sold more "
    "than a million copies in the United States. He was born on a farm, the youngest of five."
)
_ROWS, TARGET_TOKENS = 12, 8
_CONTENDERS = 32  # the likeliest tokens at a position, between which a narrow margin may lie
# The jitter, in last digits, by the bytes of a number. A sum of halves is taken in fp32 and rounded
# once, while wider numbers are rounded at every term. benchmarks/rounding.py checks the result.
_JITTER = {2: 0.5, 4: 64.0, 8: 64.0}


class Sample:
    """Random prompts before bits of text, and what the stock model makes of them."""

    def __init__(self, model: Model) -> None:
        self._model, rng = model, np.random.default_rng(0)
        text = np.resize(model.vocabulary.encode(_TEXT), (_ROWS, 2 + TARGET_TOKENS))
        rows = [tuple(row) for row in (text % model.vocabulary.rows).tolist()]
        prompts = rng.choice(model.vocabulary.known, (_ROWS, 3))
        prompts[2, :2], prompts[1:3, 2] = prompts[1, :2], np.sort(prompts[1:3, 2])
        # For the engine: rows of two lengths with one opening, two of which share a longer prefix.
        self.opening = rows[0][:1] if model.causal else ()
        short, long = (self._problem(row, rows[0][:2]) for row in rows[:2])
        self.requests = [Score(short, prompts[:1, :1]), Score(long, prompts[1:3])]
        self.claims = [Replay(each.problem, p) for each in self.requests for p in each.prompts]
        self.claims += [
            Replay(self._problem(rows[n]), prompts[n, : 1 + n % 3]) for n in range(3, _ROWS)
        ]
        top = min(_CONTENDERS, model.vocabulary.rows)
        self._logits, self._contenders = self._stock_logits().topk(top)
        with jittered(model):
            self.noise = self.movement(self._stock_logits())

    @property
    def ties(self) -> float:
        """The share of positions at which the two likeliest tokens have the very same logit."""
        return float((self._logits[:, 0] == self._logits[:, 1]).float().mean())

    @property
    def spread(self) -> float:
        """The usual lead of the first choice over the last of the contenders."""
        return float((self._logits[:, 0] - self._logits[:, -1]).nanmedian())

    def movement(self, logits: Tensor, claim: int = 0) -> float:
        """The most that these logits move a margin. They are the targets', from that claim on."""
        reads = slice(claim * TARGET_TOKENS, claim * TARGET_TOKENS + len(logits))
        ours, theirs = logits.float().gather(1, self._contenders[reads]), self._logits[reads]
        moved = (ours - theirs).where(theirs.isfinite(), 0).nan_to_num(torch.inf, torch.inf)
        return float((moved.amax(1) - moved.amin(1)).nan_to_num(torch.inf, torch.inf).max())

    def _stock_logits(self) -> Tensor:
        try:
            return target_logits(self._model, self.claims).float()
        except Exception as error:  # An architecture's own code may raise anything on a batch.
            if is_out_of_memory(error):
                raise
            return torch.cat([target_logits(self._model, [each]) for each in self.claims]).float()

    def _problem(self, row: Ids, before: Ids = ()) -> Problem:
        """With no chat template around it, which may be long and may not take any text."""
        if self._model.causal:
            return Problem(before, row[:2], row[2:])
        return self._model.layout.frame(row[:2], row[2:])


@contextmanager
def jittered(model: Model) -> Iterator[None]:
    """Within this, the output of each of the model's layers is off in its last digit."""
    # On a CPU an int8 model's other numbers are fp32. Their last digit flips the rounding of an
    # activation too seldom for a short sample to show it, so they are jittered as halves.
    least = _JITTER[2] * torch.finfo(torch.float16).eps * (model.precision == "int8")
    rng = np.random.default_rng(0)

    def jitter(_layer: Any, _inputs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        size = max(_JITTER[max(output.itemsize, 2)] * torch.finfo(output.dtype).eps, least)
        # Overlapping windows on a short row of noise, so that little is drawn and uploaded.
        strides = [7**axis for axis in reversed(range(output.ndim))]
        length = 1 + int(np.dot(output.shape, strides))
        noise = upload(rng.uniform(-size, size, length).astype(np.float32), output.device)
        return output.addcmul(output, noise.as_strided(output.shape, strides)).to(output.dtype)

    with ExitStack() as hooks:
        for layer in model.network.modules():
            if next(layer.children(), None) is None:
                hooks.enter_context(layer.register_forward_hook(jitter))
        yield
