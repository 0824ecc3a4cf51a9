"""The names that the input's columns may have."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.core.errors import InputError, suggest

_STATE = ("state", "question", "initial_state", "x0")
_TARGET = ("target", "answer", "target_label", "y")

# Each role with the names that it accepts, the preferred one first.
ROLES = {
    "pair_id": ("pair_id", "id"),
    "state": _STATE,
    "target": _TARGET,
    "state_ids": tuple(f"{name}_ids" for name in _STATE),
    "target_ids": tuple(f"{name}_ids" for name in _TARGET),
}


def normalise(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def matching_columns(names: Iterable[str], accepted: Iterable[str]) -> list[str]:
    """The accepted columns that a file has, as it spells them, the preferred one first."""
    columns = {normalise(name): name for name in reversed(list(names))}
    return [columns[key] for key in dict.fromkeys(map(normalise, accepted)) if key in columns]


def find_column(names: Iterable[str], accepted: Iterable[str]) -> str | None:
    return next(iter(matching_columns(names, accepted)), None)


def candidates(names: Iterable[str], named: Sequence[str] = ()) -> dict[str, list[str]]:
    """The columns that could fill each role, the preferred one first.

    One that a setting has `named` gives way to any other, unless it bears the role's own name.
    """
    names = list(names)
    taken = set(map(normalise, named)) - set(map(normalise, ROLES))
    free = [name for name in names if normalise(name) not in taken]
    found = {
        role: matching_columns(free, accepted) or matching_columns(names, accepted)
        for role, accepted in ROLES.items()
    }
    # Ids belong to the text column of the same name, if a file has several, such as `question`.
    for side in ("state", "target"):
        unused = set(matching_columns(names, ROLES[side])) - set(found[side][:1])
        of_unused = {f"{normalise(name)}ids" for name in unused}
        found[f"{side}_ids"] = [n for n in found[f"{side}_ids"] if normalise(n) not in of_unused]
    return found


def find_roles(names: Iterable[str]) -> dict[str, str]:
    """The column that fills each role, for the roles that are filled."""
    return {role: found[0] for role, found in candidates(names).items() if found}


@dataclass(frozen=True)
class Header:
    """The columns that a kind of file needs: for each, the names that will do, the usual first."""

    needs: tuple[tuple[str, ...], ...]
    row: str  # what one row is
    example: str  # of one, in JSON
    advice: str = ""  # for a file that lacks a column, in place of the usual
    named: tuple[str, ...] = ()  # further columns, which a study's settings name
    limited: bool = True  # whether the limit on a cell holds for all of these

    def missing(self, names: Iterable[str]) -> list[str]:
        given = set(map(normalise, names))
        return [need[0] for need in self._all_needs if given.isdisjoint(map(normalise, need))]

    def columns(self, names: Sequence[str]) -> list[str]:
        """Those of the names that meet the needs."""
        return [name for need in self._all_needs if (name := find_column(names, need))]

    @property
    def _all_needs(self) -> tuple[tuple[str, ...], ...]:
        return (*self.needs, *((name,) for name in self.named))

    def check(self, names: Sequence[str], where: str) -> None:
        if missing := self.missing(names):
            shown = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
            near = suggest(missing[0], names[:100])
            wanted = " and ".join(f"a {need[0]}" for need in self.needs)
            advice = self.advice or f"The file needs a header that names {wanted} column."
            if missing[0] in self.named:
                advice = "The study's goal or framing names it. Correct that, or add the column."
            raise InputError(
                f"{where}: no column is named {missing[0]!r}; the names are {shown}. "
                f"{near + ' ' if near.startswith('Did') else ''}{advice}"
            )
        keys = [normalise(name) for name in names]
        for name in [*find_roles(names).values(), *self.columns(names)]:
            if keys.count(normalise(name)) > 1:
                raise InputError(f"{where}: two columns are named {name!r}. Rename or remove one.")


PAIR_HEADER = Header(
    (ROLES["state"] + ROLES["state_ids"], ROLES["target"] + ROLES["target_ids"]),
    "pair",
    '{"state": "The sky is", "target": " blue"}',
)
