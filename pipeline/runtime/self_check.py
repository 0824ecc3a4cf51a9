"""What a loaded model can be trusted with, found by running a few short sequences through it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError, gist
from pipeline.engine.kernels import gains_from_bf16
from pipeline.engine.packed import PackedForward
from pipeline.engine.padded import EncoderDecoderForward, Forward, PaddedForward
from pipeline.engine.sequences import Sequences
from pipeline.models.architectures import has_known_blocks, scales_with_batch
from pipeline.models.device import is_out_of_memory, upload
from pipeline.models.model import Model
from pipeline.runtime.rounding import Sample, jittered
from pipeline.store.footer import FAST
from pipeline.verifier.replay import generated_logits, target_logits, write_batch
from pipeline.verifier.verdict import Replay

_FAULT = 4  # A difference of more than so many times the jitter's is a fault, and not rounding.
_UNSEEN = 2  # A search's sequences may move so many times as far as the few that are compared here.
# Of the sample's positions. It parts gpt2 in fp16 from gpt2 in bf16: see benchmarks/rounding.py.
_MANY_TIES = 0.15
_MOST_SCREENING_BLUR = 0.1  # of the spread of the likeliest tokens' logits


class SelfCheck:
    """Raises `InputError` for a model that cannot run at all."""

    def __init__(self, model: Model, forward: Forward | None = None) -> None:
        self._model = model
        try:
            self._sample = sample = Sample(model)
            alone = [generated_logits(model, _shortened(each)) for each in sample.claims[:2]]
        except Exception as error:  # An architecture's own code may raise anything.
            if is_out_of_memory(error):
                raise
            message = f"{model.name} cannot generate text in {model.precision}: {gist(error)}."
            raise InputError(message) from None
        self.ties, self._alone = sample.ties, alone
        self._plain = (PaddedForward if model.causal else EncoderDecoderForward)(model.network)
        self._batch = Sequences(sample.requests).batch(slice(None))
        # How far any batch, of the engine or of the verifier, may be from the margin of `generate`.
        self.rounding = sample.noise
        self.warning: str | None = None  # why it is slower than its architecture would be
        self.batches = self._batches_as_alone()
        self.gradient_fault = _fault(self._check_backward)  # why it gives no gradient
        self.forward = forward or (self._fast_forward() if self.batches else self._plain)
        if forward and self.batches:
            self.rounding = max(self.rounding, _UNSEEN * self._movement(forward))

    @property
    def spoils_choices(self) -> bool:
        """A tie is not reached, so a model's own first choice may then seem to need a prompt."""
        return self.ties >= _MANY_TIES and self._model.precision not in ("fp32", "fp64")

    @property
    def forward_name(self) -> str:
        if not self.batches:
            return "one sequence at a time"
        return FAST if isinstance(self.forward, PackedForward) else "padded"

    @cached_property
    def screening(self) -> Forward:
        """A quicker forward for choosing among candidates, if there is one."""
        model = self._model
        embeddings = model.network.get_input_embeddings().weight
        gains = model.precision == "fp32" and gains_from_bf16(embeddings)
        if not gains or not isinstance(self.forward, PackedForward):
            return self.forward
        rough = PackedForward(model.network, bf16=True)
        is_close = self._movement(rough) <= _MOST_SCREENING_BLUR * self._sample.spread
        return rough if is_close else self.forward

    @cached_property
    def vectors_fault(self) -> str | None:
        """Why it cannot take a soft prompt."""
        return _fault(self._check_vectors)

    @cached_property
    def pads_on_the_left(self) -> bool:
        """Whether `generate` gives a sequence the same logits beside a longer one as alone."""
        claim = _shortened(self._sample.claims[0], 1)
        problem, (token,) = claim.problem, claim.prompt.tolist()
        short = replace(problem, before=(*problem.before, token))
        batch = [short, replace(short, before=short.before * 2)]
        return self.batches and not _fault(
            lambda: self._admit(self._sample.movement(write_batch(self._model, batch)[1][:1]), 0)
        )

    def _admit(self, movement: float, times: float = _UNSEEN) -> None:
        """Raises for a movement that is no rounding. Any other counts towards `rounding`."""
        if not movement <= _FAULT * self._sample.noise:
            raise ValueError("its logits differ")
        self.rounding = max(self.rounding, times * movement)

    def _batches_as_alone(self) -> bool:
        def check() -> None:
            target_logits(self._model, self._sample.claims[:2])
            self._admit(max(self._sample.movement(each, n) for n, each in enumerate(self._alone)))

        if not scales_with_batch(self._model.network.config) and not _fault(check):
            return True
        self.warning = (
            f"{self._model.name} runs one sequence at a time: a batch changes its logits."
        )
        return False

    def _fast_forward(self) -> Forward:
        """The packed forward leans on the inside of Transformers, which any release may change."""
        network, sample, made = self._model.network, self._sample, []

        def check() -> None:
            made.append(packed := PackedForward(network))
            cut = Sequences(sample.requests, opening=sample.opening).batch(slice(None))
            with torch.no_grad():
                movement = max(self._movement(packed), sample.movement(packed(cut, None)))
            if not self.gradient_fault:
                self._compare_gradients(packed)
            self._admit(movement)

        is_stock = type(network).__module__.startswith("transformers.")
        if is_stock and has_known_blocks(network.config):
            if not (fault := _fault(check)):
                return made[0]
            name = self._model.name
            self.warning = f"{name} takes the padded forward, as the fast one fails: {fault}."
        return self._plain

    @torch.no_grad()
    def _movement(self, forward: Forward) -> float:
        return self._sample.movement(forward(self._batch, None))

    def _compare_gradients(self, forward: Forward) -> None:
        with jittered(self._model):
            noise = (self._gradient(self._plain) - self._stock_gradient).norm()
        if (self._gradient(forward) - self._stock_gradient).norm() > _FAULT * noise:
            raise ValueError("its gradient differs")

    def _check_backward(self) -> None:
        """A layer with no backward cuts only the paths through it, and leaves a wrong gradient."""

        def watch(layer: Any, inputs: tuple[Any, ...], output: Any) -> None:
            given = inputs[0] if inputs else None
            if isinstance(given, Tensor) and isinstance(output, Tensor) and given.requires_grad:
                is_activation = output.is_floating_point() and output.ndim == given.ndim
                if (
                    is_activation
                    and output.shape[:-1] == given.shape[:-1]
                    and not output.requires_grad
                ):
                    raise ValueError(f"its layer {type(layer).__name__} has no backward")

        with ExitStack() as hooks:
            for layer in self._model.network.modules():
                hooks.enter_context(layer.register_forward_hook(watch))
            self._stock_gradient = self._gradient(self._plain)

    @torch.enable_grad()
    def _gradient(self, forward: Forward) -> Tensor:
        """Of the first token's log-probability at every read, by the prompts' embeddings."""
        rows = slice(None) if self.batches else slice(1)
        batch, model = Sequences(self._sample.requests).batch(rows), self._model
        vectors = model.network.get_input_embeddings()(upload(batch.ids[batch.slots], model.device))
        vectors = vectors.float().requires_grad_()
        total = forward(batch, vectors).float().log_softmax(1)[:, 0].sum()
        gradient: Tensor = torch.autograd.grad(total, vectors)[0]
        return gradient

    @torch.no_grad()
    def _check_vectors(self) -> None:
        model, claim = self._model, _shortened(self._sample.claims[1])
        vectors = model.network.get_input_embeddings()(upload(claim.prompt, model.device))
        copied = vectors.float().cpu().numpy()
        # Both are one sequence alone, so the arithmetic should be the very same.
        ours, theirs = generated_logits(model, replace(claim, prompt=copied)), self._alone[1]
        if (ours - theirs).nan_to_num(0, 0, 0).abs().max() > self._sample.noise / _FAULT:
            raise ValueError("vectors give other logits than the tokens that they copy")
        # Gemma 4 takes only vectors that are some token's.
        target_logits(model, [replace(claim, prompt=copied / 2)])


def _shortened(claim: Replay, tokens: int = 2) -> Replay:
    """`generate` takes a forward for each token of the target."""
    return Replay(claim.problem.saying(claim.problem.target[:tokens]), claim.prompt)


def _fault(check: Callable[[], object]) -> str | None:
    try:
        check()
    except Exception as error:  # An architecture's own code may raise anything.
        if is_out_of_memory(error):
            raise
        return gist(error)
    return None
