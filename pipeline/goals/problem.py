"""A pair and its goal, as one model's tokens."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from pipeline.core.records import Floats, Ids
from pipeline.goals.goal import Goal
from pipeline.goals.say import Say

SAY = Say()


@dataclass(frozen=True)
class Problem:
    """A pair as one model sees it: `before + prompt + after` should produce `target`."""

    before: Ids
    after: Ids
    target: Ids
    # The state's own tokens. They stand within `before` or `after`, unless a chat template changes
    # its text or the tokenizer joins that text to the template's.
    state: Ids = ()
    decoder_prefix: Ids = ()  # what an encoder-decoder model's decoder starts from
    message: str | None = None  # the state's text as it was given, unless it has only ids
    goal: Goal = SAY
    others: tuple[Ids, ...] = ()  # the answers that the goal scores beside the target
    selected: Ids = field(default=(), compare=False, repr=False)  # by `Goal.selects`
    # What the model reads when it would otherwise read nothing: with no state and no prompt.
    unprompted: Ids = ()
    cells: tuple[tuple[str, str], ...] = ()  # its pair's, to frame a typed prompt with
    # For a goal with a `reference_column`: the input that has its text, and the logits after it.
    reference_input: "Problem | None" = None
    reference: Floats | None = field(default=None, compare=False, repr=False)
    sought: tuple[Ids, ...] = ()  # under a horizon, the answers, while a way is held as the target

    @property
    def answers(self) -> tuple[Ids, ...]:
        return self.target, *self.others

    @property
    def accepted(self) -> tuple[Ids, ...]:
        return self.goal.accepted(self.answers)

    @cached_property
    def passes(self) -> int:
        """The sequences that one prompt takes. Answers share one up to their last tokens."""
        return 1 if self.goal.horizon_places else len({answer[:-1] for answer in self.answers})

    @property
    def price(self) -> int:
        """The most that one prompt costs. Under a horizon it is written for, and then scored."""
        return self.passes + bool(self.goal.horizon_places)

    @property
    def steps(self) -> int:
        """How many tokens of the model's output may matter."""
        own = self.goal.horizon_places[-1] if self.goal.horizon_places and not self.sought else 0
        return own + max(map(len, self.answers))

    def holding(self, way: Ids) -> "Problem":
        return replace(self, target=way, others=(), sought=self.answers)

    @cached_property
    def extends(self) -> tuple[bool, ...]:
        """For each answer, whether another begins it."""
        every = set(self.answers)
        return tuple(any(a[:n] in every for n in range(1, len(a))) for a in self.answers)

    def saying(self, answer: Ids) -> "Problem":
        return self if answer is self.target else replace(self, target=answer)

    def without_prompt(self) -> "Problem":
        return self if self.before or self.after else replace(self, before=self.unprompted)

    @property
    def tail(self) -> Ids:
        """What follows the prompt in the one forward that scores every token of the target."""
        return self.after + self.decoder_prefix + self.target[:-1]

    @property
    def decoded(self) -> int:
        """How many of the tail's last tokens go to a separate decoder."""
        return len(self.decoder_prefix) + len(self.target) - 1 if self.decoder_prefix else 0

    def length(self, k: int) -> int:
        return len(self.before) + k + len(self.tail)

    def longest(self, k: int) -> int:
        """The `length` with the longest answer, at its last place."""
        return self.length(k) + self.steps - len(self.target)
