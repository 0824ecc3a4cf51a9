"""Runtimes that keep what they were asked, and count what went through the model."""

from dataclasses import replace

import torch

from pipeline.engine.requests import Gradient, Score
from pipeline.runtime.runtime import Runtime
from pipeline.runtime.self_check import SelfCheck


class Spy(Runtime):
    """Its log has each request to score or differentiate with its answer, vectors as arrays."""

    def __init__(self, model, forward=None):
        super().__init__(model, forward=forward)
        self.log = []
        services = self.scheduler._model_services
        for kind in (Score, Gradient):
            services[kind] = self._logged(services[kind])

    def asked(self, kind):
        return [(request, answer) for request, answer in self.log if isinstance(request, kind)]

    def _logged(self, service):
        def logged(requests):
            replies = service(requests)()
            for request, reply in zip(requests, replies, strict=True):
                self.log.append(
                    (_as_arrays(request, "prompt"), _as_arrays(reply.answer, "gradient"))
                )
            return lambda: replies

        return logged


def _as_arrays(record, name):
    value = getattr(record, name, None)
    return replace(record, **{name: value.numpy()}) if torch.is_tensor(value) else record


def _rows(inputs):
    return len(
        inputs.get("input_ids" if inputs.get("input_ids") is not None else "inputs_embeds", [0])
    )


class PassCounter(Runtime):
    """Counts sequences where they enter the engine's forward or the stock model."""

    def __init__(self, model, **options):
        self.passes, self.forwards = 0, 0
        self._inside = False
        forward, generate = SelfCheck(model).forward, model.network.generate

        def counted(batch, vectors):
            return self._count(
                len(batch.ids) * (3 if torch.is_grad_enabled() else 1), forward, batch, vectors
            )

        def stock(_module, _arguments, inputs):
            if not self._inside:
                self.passes += _rows(inputs)
                self.forwards += 1

        def writes(**inputs):
            return self._count(_rows(inputs), lambda: generate(**inputs))

        model.network.generate = writes
        model.network.register_forward_pre_hook(stock, with_kwargs=True)
        super().__init__(model, forward=counted, **options)
        # Checks of the model, which no pair pays for.
        self.checked.pads_on_the_left, self.checked.vectors_fault  # noqa: B018
        self.passes, self.forwards = 0, 0

    def _count(self, passes, function, *arguments):
        self.passes, self.forwards, self._inside = self.passes + passes, self.forwards + 1, True
        try:
            return function(*arguments)
        finally:
            self._inside = False
