"""Every allowed prompt, shortest first. No other method can prove a pair unreachable."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveInt

from pipeline.core.errors import InputError
from pipeline.engine.requests import Steps
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.method import BuiltIn
from pipeline.search.prompts import SWEEP_CHUNK


class Exhaustive(BuiltIn):
    default_budget: ClassVar[int | None] = None
    prunes: ClassVar[bool] = False  # It has tried every shorter prompt.

    max_prompts: PositiveInt = 10_000_000

    def step_width(self) -> int:
        return SWEEP_CHUNK

    def most_passes(self, tokens: int, lengths: Sequence[int]) -> int:
        longest = max(lengths, default=0)
        prompts = sum(int(tokens**k) for k in range(1, longest + 1))
        if prompts > self.max_prompts:
            size = (
                f"{prompts:,}"
                if prompts < 10**15
                else f"about 10^{prompts.bit_length() * 0.301:.0f}"
            )
            raise InputError(
                f"exhaustive: {tokens:,} tokens make {size} prompts of up to {longest} tokens, "
                f"over the limit of {self.max_prompts:,}. Use shorter lengths, such as "
                "--lengths 1, or raise the method's max_prompts."
            )
        return prompts

    def shared_passes(self, tokens: int, lengths: Sequence[int]) -> int:
        return self.most_passes(tokens, lengths)

    def search(self, task: BuiltInTask) -> Steps[None]:
        yield from task.sweep(task.lengths[-1])
