"""A user's goal, by its name and settings. Its code is imported only once the user has named it."""

import json
import shlex
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict

from pipeline.core.errors import InputError
from pipeline.core.settings import (
    Settings,
    Text,
    class_entry,
    named_entry,
    own_class,
    setting,
    validated,
)
from pipeline.goals.goal import Goal, ReplayedAnswer, ScoredAnswers, Tensor


class GoalSpec(Settings):
    """Further keys are the goal's settings."""

    model_config = ConfigDict(extra="allow")

    name: Text

    def build(self, **common: Any) -> Goal:
        kind, own = own_class(self.name, Goal), self.model_extra or {}
        if "name" in kind.model_fields or own.keys() & Goal.model_fields.keys():
            raise InputError(
                f"{self.name!r} has a setting `name`, `min_margin` or `max_perplexity`, which are "
                "the study's. Rename it, or give --min-margin or --max-perplexity."
            )
        goal: Goal = validated(kind, own | common)
        try:
            hash(goal)
        except TypeError:
            raise InputError(
                f"{self.name!r} has a setting that can be changed. Make a list a tuple."
            ) from None
        return goal

    def completed(self) -> "GoalSpec":
        """With its defaults written out, since another default makes another goal."""
        settings = self.build().model_dump(mode="json", exclude=set(Goal.model_fields))
        return GoalSpec(name=self.name, **dict(sorted(settings.items())))

    def __str__(self) -> str:
        settings = (self.model_extra or {}).items()
        return " ".join([self.name, *(f"{key}={json.dumps(value)}" for key, value in settings)])


def _entry(goal: Any) -> Any:
    """An instance stands for its class with its settings."""
    if not isinstance(goal, Goal):
        return class_entry(goal)
    settings = goal.model_dump(mode="json", exclude=set(Goal.model_fields))
    return class_entry({**settings, "name": type(goal)})


class Own(Goal):
    """Stands for a user's goal wherever its name is enough."""

    own_goal: Annotated[GoalSpec, BeforeValidator(_entry)] | None = setting(
        None, "Your own goal, as package.module:Class or '{name: package.module:Class, key: 1}'."
    )

    def model_post_init(self, _context: Any) -> None:
        self._own_name = str(self.own_goal)

    @property
    def flag(self) -> str:
        return f"--goal {shlex.quote(GoalSpec.model_validate(self.own_goal).name)}"

    def loaded(self, named: Any) -> Goal:
        """Results may come from anyone, so only the user's own word lets a module be imported."""
        spec = GoalSpec.model_validate(self.own_goal)
        if not named or spec.model_dump() | dict(named_entry(named)) != spec.model_dump():
            raise InputError(
                f"These results have the goal {spec}, whose code would be imported and run. If you "
                f"trust it, give {self.flag}."
            )
        goal = spec.build(**self.model_dump(include=set(Goal.model_fields)))
        goal._own_name = self._own_name
        return goal

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def check(self, answers: Sequence[ReplayedAnswer]) -> tuple[float, int | None]:
        raise NotImplementedError
