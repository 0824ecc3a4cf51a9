"""A scorer that keeps what it was asked, and what it answered."""

from pipeline.engine.scorer import Scorer


class Spy(Scorer):
    def __init__(self, model, forward=None):
        super().__init__(model, forward=forward)
        self.log = []

    def score(self, requests):
        return self._note(requests, super().score(requests))

    def differentiate(self, requests):
        return self._note(requests, super().differentiate(requests))

    def _note(self, requests, replies):
        self.log += zip(requests, (reply.answer for reply in replies), strict=True)
        return replies

    def asked(self, kind):
        return [(request, answer) for request, answer in self.log if isinstance(request, kind)]
