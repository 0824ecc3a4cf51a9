"""Phrases that must be true of whatever a study asked."""

from collections.abc import Iterable
from itertools import groupby

from pipeline.analysis.rows import Row
from pipeline.core.text import Numeral
from pipeline.goals.registry import goal_in
from pipeline.store.manifest import Arm
from pipeline.store.progress import ArmProgress

EPSILON = "epsilon", "ε, share not reached"
K = "k", "k, tokens allowed"
NOTHING = Numeral("\N{EN DASH}")
UPPER_BOUND = "ε, the share of pairs not reached, is an upper bound: a better search may lower it."
EXACT = "Every pair is reached or proven unreachable, so ε, the share not reached, is exact."
# Each bans all that those before it ban.
RESTRICTIONS = ("", "no echo", "no overlap")


def achievement(arm: Arm, model: str) -> str:
    """What a prompt does when it reaches a pair."""
    return goal_in(arm.shared).achievement(model)


def restriction(arm: Arm) -> str:
    if arm.settings.get("overlap") is False:
        return "no overlap"
    return "no echo" if arm.settings.get("echo") is False else ""


def prompt_of(arm: Arm, row: Row) -> str:
    """Such as "prompt of at most 8 tokens with no echo"."""
    if row["prompt_kind"] == "embeddings":
        return f"soft prompt of at most {counted(row['k'], 'vector')}"
    kind = "typed prompt" if arm.shared.get("typed_only") else "prompt"
    ban = f" with {restriction(arm)}" if restriction(arm) else ""
    return f"{kind} of at most {counted(row['k'], 'token')}{ban}"


def k_axis(rows: list[Row]) -> tuple[str, str]:
    units = sorted({"vectors" if r["prompt_kind"] == "embeddings" else "tokens" for r in rows})
    return "k", f"k, {' or '.join(units)} allowed"


def share_reached(row: Row, noun: str = "pair") -> str:
    """Of a row of a curve."""
    return (
        f"{1 - row['epsilon']:.1%} of {counted(row['pairs'], noun)} (95% interval "
        f"{1 - row['epsilon_high']:.1%} to {1 - row['epsilon_low']:.1%}; {row['method']}, "
        f"{row['precision']})"
    )


def budget_of(progress: ArmProgress, unit: str) -> str:
    budget, most = progress.arm.budget, progress.most_given
    if budget is None:
        return "The search had no limit on its passes."
    more = "" if most == budget else f", and for some {f'up to {most:,}' if most else 'no limit'}"
    return f"The budget was {budget:,} passes {unit}{more}."


def budget_cell(*budgets: int | None) -> Numeral:
    """One budget, or the least and the most that were given."""
    return Numeral(
        " to ".join("no limit" if b is None else f"{b:,}" for b in dict.fromkeys(budgets))
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float | None) -> Numeral:
    return NOTHING if share is None else Numeral(f"{share:.1%}")


def ranges(numbers: Iterable[int]) -> str:
    """As `--lengths` takes them: 1-4, 6, 8."""
    words: list[str] = []
    for _, members in groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0]):
        run = [str(number) for _, number in members]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(words)
