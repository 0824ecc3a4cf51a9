"""What a search is held to, whichever method runs it."""

from dataclasses import dataclass, field

from pipeline.settings.goal import GoalSettings
from pipeline.store.bookmarks import Depth


@dataclass(frozen=True)
class SearchConfig:
    lengths: tuple[int, ...]
    budget: int | None
    echo: bool
    seed: int
    typed_only: bool
    trace: bool = False
    overlap: bool = True
    goal: GoalSettings = field(default_factory=GoalSettings)

    @property
    def depth(self) -> Depth:
        return Depth(self.budget, self.lengths)

    def budget_with(self, added: int, spent: float, price: int = 1) -> float:
        """For a pair that still misses so many lengths that are new to the study. Each of those
        gets its even share of the budget, even if the others have used it all.
        """
        budget = self.depth.most_passes
        if not added:
            return budget
        share = budget * added / len(self.lengths)
        return max(budget, spent + share + self.closing_replays * price)

    @property
    def closing_replays(self) -> int:
        """Closing may replay one prompt for each length, and then some as text."""
        return len(self.lengths) + (len(self.lengths) if self.typed_only else 1)
