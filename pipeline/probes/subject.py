"""One text on one model, as a probe sees it."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pipeline.engine.embeddings import Embeddings
from pipeline.engine.requests import Request, Steps
from pipeline.models.model import Model

Row: TypeAlias = dict[str, Any]


@dataclass
class Subject:
    model: Model
    embeddings: Embeddings
    ids: list[int]  # the text's
    rng: np.random.Generator
    seconds: float = 0.0
    passes: float = 0.0  # through the engine

    def ask(self, request: Request) -> Steps[Any]:
        reply = yield request
        self.passes += reply.passes
        self.seconds += reply.seconds
        return reply.answer

    def check_fits(self, more: int = 0) -> None:
        """That the text does, with `more` tokens before it."""
        self.model.check_fits(self.model.layout.frame(self.ids, [0]), more)
