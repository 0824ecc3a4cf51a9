"""The names that the input's columns may have."""

import re
from collections.abc import Iterable, Sequence

from pipeline.errors import InputError, suggest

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


def find_roles(names: Iterable[str]) -> dict[str, str]:
    """The column that fills each role, for the roles that are filled."""
    columns = {normalise(name): name for name in reversed(list(names))}
    found = {}
    for role, accepted in ROLES.items():
        if matches := [columns[key] for key in map(normalise, accepted) if key in columns]:
            found[role] = matches[0]
    # Ids belong to the text column of the same name, if a file has several, such as `question`.
    for side in ("state", "target"):
        text, ids = found.get(side), found.get(f"{side}_ids")
        if (
            text
            and ids
            and normalise(ids).removesuffix("ids") in columns.keys() - {normalise(text)}
        ):
            del found[f"{side}_ids"]
    return found


def missing_sides(names: Iterable[str]) -> list[str]:
    roles = find_roles(names)
    return [side for side in ("state", "target") if not roles.keys() & {side, f"{side}_ids"}]


def check_header(names: Sequence[str], where: str) -> None:
    if missing := missing_sides(names):
        shown = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
        near = suggest(missing[0], names[:100])
        raise InputError(
            f"{where}: no column is named {missing[0]!r}; the names are {shown}. "
            f"{near + ' ' if near.startswith('Did') else ''}"
            "The file needs a header that names a state and a target column."
        )
    keys = [normalise(name) for name in names]
    for name in find_roles(names).values():
        if keys.count(normalise(name)) > 1:
            raise InputError(f"{where}: two columns are named {name!r}. Rename or remove one.")
