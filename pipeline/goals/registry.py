"""Every goal, and the one that a study's settings choose."""

from collections.abc import Mapping
from itertools import combinations
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError, create_model, field_validator, model_validator

from pipeline.core.settings import Settings, explain
from pipeline.goals.among import Among
from pipeline.goals.any_of import AnyOf
from pipeline.goals.avoid import Avoid
from pipeline.goals.goal import Goal
from pipeline.goals.horizon import AT_A_HORIZON
from pipeline.goals.like import Like
from pipeline.goals.own import GoalSpec, Own
from pipeline.goals.sampling import SAMPLED
from pipeline.goals.say import Say

GOALS: tuple[type[Goal], ...] = (Say, Among, AnyOf, Avoid, *SAMPLED, *AT_A_HORIZON, Like, Own)

_FIELDS = {name: field for goal in GOALS for name, field in goal.model_fields.items()}
_OWN_FIELDS = [set(goal.model_fields) for goal in GOALS]

if TYPE_CHECKING:

    class _EveryGoalsFields(Settings):
        def __getattr__(self, name: str) -> Any: ...

else:
    _EveryGoalsFields = create_model(
        "EveryGoalsFields", __base__=Settings, **{n: (f.annotation, f) for n, f in _FIELDS.items()}
    )


def goal_in(settings: Mapping[str, Any]) -> Goal:
    """The first goal that has all of the goals' settings that are in use here.

    A user's goal is not imported, so this is safe on stored settings.
    """
    used = {n: settings[n] for n, f in _FIELDS.items() if settings.get(n, f.default) != f.default}
    for kind, own in zip(GOALS, _OWN_FIELDS, strict=True):
        if used.keys() <= own:
            return kind(**used)
    clash = next(
        (both for both in combinations(used, 2) if not any({*both} <= own for own in _OWN_FIELDS)),
        tuple(used),
    )
    flags = [f"--{name.removeprefix('own_').replace('_', '-')}" for name in clash]
    raise ValueError(
        f"{' and '.join(flags)} are different goals, and a study has one. Keep one, and run the "
        "other with another --out"
    )


class GoalSettings(_EveryGoalsFields):
    """The settings of all goals, as a study or a command takes them."""

    def __init__(self, /, **settings: Any) -> None:
        for given in map(settings.get, ("goal", "own_goal")):
            if isinstance(given, Goal):
                common = given.model_dump(include=set(Goal.model_fields), exclude_defaults=True)
                settings = common | settings
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise explain(error, type(self)) from None

    @property
    def goal(self) -> Goal:
        return goal_in(vars(self)).loaded(self.own_goal)

    @field_validator("own_goal", check_fields=False)
    @classmethod
    def _with_its_defaults(cls, spec: GoalSpec | None) -> GoalSpec | None:
        return spec.completed() if spec else None

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        goal_in(vars(self))
        return self
