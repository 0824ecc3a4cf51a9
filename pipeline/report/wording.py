"""Phrases that must be true of whatever a study asked."""

from pipeline.analysis.rows import Row, label_of
from pipeline.core.text import Numeral
from pipeline.store.arm import Arm
from pipeline.store.progress import ArmProgress

NOTHING = Numeral("\N{EN DASH}")
SPLITS = {"train": "training pair", "test": "held-out pair"}  # for a universal prompt
# Each bans all that those before it ban.
RESTRICTIONS = ("", "no echo", "no overlap")


class Estimate(Numeral):
    """A figure, which a table gives with its 95% interval."""

    interval = ""

    @classmethod
    def of(cls, row: Row, column: str, digits: int | None = None) -> "Estimate":
        """From the column and any _low and _high. It is a share, unless it has `digits`."""
        if row.get(column) is None:
            return cls(NOTHING)
        figure = cls(percent(row[column]) if digits is None else f"{row[column]:.{digits}f}")
        ends = [row[name] for name in (f"{column}_low", f"{column}_high") if name in row]
        texts = (f"{100 * end:.0f}" if digits is None else f"{end:.{digits}f}" for end in ends)
        figure.interval = (" to " if min(ends, default=0) < 0 else "\N{EN DASH}").join(texts)
        return figure


def restriction(arm: Arm) -> str:
    return RESTRICTIONS[2 - arm.echo - arm.overlap]


def prompt_noun(arm: Arm, size: str = "") -> str:
    """Such as "typed prompt of at most 8 tokens with no echo", where `size` follows "prompt"."""
    ban = f" with {restriction(arm)}" if restriction(arm) else ""
    return f"{'typed ' * arm.typed_only}prompt{size}{ban}"


def result(arm: Arm, curve: list[Row], noun: str = "pair") -> str:
    """A headline after its article: what a prompt does at the end of the arm's curve."""
    base, last = curve[0], curve[-1]
    prompt = prompt_noun(arm, f" of at most {counted(last['k'], 'token')}")
    if last["prompt_kind"] == "embeddings":
        prompt = f"soft prompt of at most {counted(last['k'], 'vector')}"
    baseline = f", against {1 - base['epsilon']:.1%} with no prompt" * (base["k"] == 0)
    return (
        f"{prompt} {arm.goal.achievement(label_of(last['model']))} for "
        f"{1 - last['epsilon']:.1%} of {counted(last['pairs'], noun)} (95% interval "
        f"{1 - last['epsilon_high']:.1%} to {1 - last['epsilon_low']:.1%}){baseline}."
    )


def k_axis(rows: list[Row]) -> tuple[str, str]:
    units = sorted({"vectors" if r["prompt_kind"] == "embeddings" else "tokens" for r in rows})
    return "k", f"k, {' or '.join(units)} allowed"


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
