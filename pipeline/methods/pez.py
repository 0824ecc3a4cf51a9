"""PEZ (Wen et al., arXiv 2302.03668): the gradient at the nearest tokens moves a soft prompt."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat

from pipeline.engine.requests import GRADIENT_PASSES, Steps
from pipeline.methods.optimisers import Optimiser
from pipeline.methods.starts import FromStart
from pipeline.search.built_in_task import BuiltInTask

_STRIDE = 1.0  # longer than a soft prompt's, as nothing changes until the nearest token does


class Pez(FromStart):
    version: ClassVar[int] = 2
    projection: Literal["dot", "l2", "cosine", "pinv"] = "cosine"
    optimiser: Literal["adam", "normalised"] = "adam"
    rate: PositiveFloat | None = None  # by default scaled to the model's embeddings

    def step_width(self) -> int:
        return GRADIENT_PASSES

    def search_length(self, task: BuiltInTask, k: int, stop: float) -> Steps[None]:
        optimiser = Optimiser.scaled_to(task.embeddings, self.optimiser, self.rate, _STRIDE)
        vectors = yield from self.first_vectors(task, k)
        memory: list[Any] = []
        expected: tuple[Any, ...] = ()
        for _ in self.each_step(task, k, stop, GRADIENT_PASSES):
            prompt = (yield from task.nearest(vectors, 1, self.projection, *expected))[:, 0]
            result = yield from task.gradient(prompt)
            yield from task.propose(prompt, result.margin)
            expected = yield from task.expected(prompt)
            vectors, *memory = yield from task.compute(optimiser, vectors, result.gradient, *memory)
