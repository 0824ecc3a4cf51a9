"""The settings that say what counts as reached."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import NonNegativeFloat, model_validator

from pipeline.core.records import GoalKind
from pipeline.core.settings import Settings, Text, setting


class GoalSettings(Settings):
    among: Text | None = setting(None, "The target need only beat the rival answers listed here.")
    any_of: Text | None = setting(None, "Any answer listed here counts, as the target does.")
    avoid: bool = setting(False, "Reached when the model does not write the target.")
    min_margin: NonNegativeFloat = setting(0.0, "Reached only with at least this margin.")

    @staticmethod
    def within(settings: Mapping[str, Any]) -> "GoalSettings":
        return GoalSettings(**{n: settings[n] for n in GoalSettings.model_fields if n in settings})

    @property
    def goal_kind(self) -> GoalKind:
        if self.answers_column:
            return "among" if self.among else "any_of"
        return "avoid" if self.avoid else "say"

    @property
    def answers_column(self) -> str | None:
        return self.among or self.any_of

    @property
    def goal_name(self) -> str:
        """As the column `goal` gives it."""
        name = " ".join(filter(None, (self.goal_kind, self.answers_column)))
        return f"{name}, min_margin {self.min_margin:g}" if self.min_margin else name

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        given = [
            f"--{n.replace('_', '-')}" for n in ("among", "any_of", "avoid") if getattr(self, n)
        ]
        if len(given) > 1:
            raise ValueError(
                f"{' and '.join(given)} are different goals, and a study has one. Keep one, and "
                "run the other with another --out"
            )
        return self
