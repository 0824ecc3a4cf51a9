"""Cuts work into batches that fit in memory, whose size follows what the device can hold."""

import gc
import time
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from pipeline.core.errors import PairError, ShortageError
from pipeline.core.records import Tokens
from pipeline.models.device import free_bytes, is_contended, is_out_of_memory
from pipeline.models.model import Model

T = TypeVar("T")

# One position's logits count as this many tokens of a batch.
TOKENS_PER_READ = 4
# A CPU is fastest while activations stay in its cache; a GPU needs far more to be kept busy.
USUAL_BATCH_TOKENS = {"cpu": 2048, "cuda": 131072}

_PAUSES = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0)  # seconds, before each new try of one sequence
_FIRST_PATIENCE, _MOST_PATIENCE = 4, 256  # batches that must fit before the size is doubled
_SHARE_OF_FREE = 0.6
# Activations for each token, in widths of the model: of one block at its peak, and of what every
# block keeps for a backward.
_WIDTHS_FORWARD, _WIDTHS_KEPT = 32, 18
_BYTES_PER_LOGIT = 16  # in the model's type, in fp32, and the temporaries of a softmax


def tokens_that_fit(model: Model, free: int, *, backward: bool) -> int:
    """An estimate from the model's shape. A failed allocation corrects it."""
    config, embeddings = (
        model.network.config.get_text_config(),
        model.network.get_input_embeddings(),
    )
    rows, width = embeddings.weight.shape
    widths = _WIDTHS_FORWARD + backward * _WIDTHS_KEPT * getattr(config, "num_hidden_layers", 1)
    activations = widths * width * embeddings.weight.element_size()
    logits = (1 + backward) * rows * _BYTES_PER_LOGIT / TOKENS_PER_READ
    return max(int(_SHARE_OF_FREE * free / max(activations, logits)), 1)


class Batcher:
    """Halves the batch when an allocation fails, and doubles it again once batches have fitted."""

    batches_run: ClassVar[int] = 0  # in this process. It tells a slow worker from a stuck one.

    def __init__(self, model: Model, most_tokens: int, *, backward: bool = False) -> None:
        self.tokens = self._most_tokens = max(most_tokens, 1)
        self._device = model.device
        if self._device.type == "cuda":
            fitting = tokens_that_fit(model, free_bytes(self._device), backward=backward)
            self.tokens = min(self.tokens, fitting)
        self._fitted, self._patience = 0, _FIRST_PATIENCE
        self._just_grew = False
        self._heaviest = 0  # the weight of the heaviest row that has run
        self._run_heaviest: Callable[[], Any] | None = None
        self._too_heavy = np.inf

    def map(self, run: Callable[[slice], T], weights: Tokens) -> list[T]:
        """One result for each batch of rows. A row counts as much as its batch's heaviest."""
        results, start = [], 0
        while start < len(weights):
            following = np.maximum.accumulate(weights[start : start + self.tokens])
            sizes = following * np.arange(1, len(following) + 1)
            count = max(int(np.searchsorted(sizes, self.tokens, "right")), 1)
            attempt, weight = partial(run, slice(start, start + count)), int(following[count - 1])
            fitted = _unless_out_of_memory(attempt)
            if not fitted and count > 1:
                self._shrink(count * weight)
                continue
            results += fitted or [self._wait_out(attempt, weight)]
            if weight > self._heaviest:
                row = start + int(np.searchsorted(following, weight))
                self._heaviest, self._run_heaviest = weight, partial(run, slice(row, row + 1))
            start += count
            Batcher.batches_run += 1
            self._grow()
        return results

    def _shrink(self, failed: int) -> None:
        """Where growing fails again and again, the limit is real, and is tried ever less often."""
        self.tokens, self._fitted = max(failed // 2, 1), 0
        if self._just_grew:
            self._patience, self._just_grew = min(2 * self._patience, _MOST_PATIENCE), False

    def _grow(self) -> None:
        self._fitted += 1
        if self._fitted >= self._patience and self.tokens < self._most_tokens:
            if self._just_grew:
                self._patience = _FIRST_PATIENCE
            self.tokens, self._fitted = min(2 * self.tokens, self._most_tokens), 0
            self._just_grew = True

    def _wait_out(self, attempt: Callable[[], T], weight: int) -> T:
        """Tries one sequence again. It is blamed only if nothing else explains its failure."""
        for pause in _PAUSES[:1] if weight >= self._too_heavy else _PAUSES:
            time.sleep(pause)
            gc.collect()
            torch.cuda.empty_cache()
            if fitted := _unless_out_of_memory(attempt):
                return fitted[0]
        lighter_one_fits = (
            weight > self._heaviest
            and self._run_heaviest is not None
            and _unless_out_of_memory(self._run_heaviest)
        )
        if not lighter_one_fits or is_contended(self._device):
            raise ShortageError(
                f"Memory stayed too short for a single sequence for {sum(_PAUSES):.0f} s. Free "
                "some, or use a smaller precision."
            )
        if fitted := _unless_out_of_memory(attempt):  # The shortage may have only now passed.
            return fitted[0]
        self._too_heavy = min(self._too_heavy, weight)
        raise PairError("One sequence of this pair does not fit in memory.")


def _unless_out_of_memory(attempt: Callable[[], T]) -> list[T]:
    """The result, or nothing."""
    try:
        return [attempt()]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return []
